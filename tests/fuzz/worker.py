"""Runs programs in a process of their own, so that a crash or a hang is counted like any other failure."""

import multiprocessing
import os
from dataclasses import replace

import torch

from tile_dsl.targets.selection import device_type, parse_target

from .generate import generate, program_for
from .harness import Outcome, check, check_compiles, parse


def serve(connection, target, compile_only):
    os.environ["TILE_TARGET"] = target
    device = "cpu" if compile_only else device_type(parse_target(target))
    torch.zeros(1, device=device)
    connection.send("ready")
    while True:
        try:
            seed, source = connection.recv()
        except EOFError:
            return
        source, expected = (source, None) if source else (generate if compile_only else program_for)(seed)
        outcome = check_compiles(source) if compile_only else check(source, device, seed, expected)
        connection.send(replace(outcome, features=(*outcome.features, *parse(source)[2].get("kinds", ()))))


class Worker:
    def __init__(self, target, timeout, compile_only=False):
        self.target, self.timeout, self.compile_only, self.process = target, timeout, compile_only, None

    def start(self):
        os.environ["OMP_NUM_THREADS"] = "1"  # for numpy and torch in the workers
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.connection, other = context.Pipe()
        self.process = context.Process(target=serve, args=(other, self.target, self.compile_only), daemon=True)
        self.process.start()
        other.close()
        self.connection.recv()

    def run(self, seed, source=None):
        if self.process is None:
            self.start()
        self.connection.send((seed, source))
        try:
            if self.connection.poll(self.timeout):
                outcome = self.connection.recv()
                # A fault on a GPU spoils the process's context.
                on_gpu = self.target.startswith(("auto", "cuda", "hip", "triton")) and not self.compile_only
                if outcome.verdict in ("right", "refused", "accepted", "oversized") or not on_gpu:
                    return outcome
            else:
                outcome = Outcome("hung", f"no answer in {self.timeout} s")
        except EOFError:
            self.process.join()
            outcome = Outcome("crashed", f"the worker ended with code {self.process.exitcode}")
        self.process.kill()
        self.process.join()
        self.process = None
        return outcome
