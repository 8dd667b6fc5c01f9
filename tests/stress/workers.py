"""Processes that run cases, so that a fault or a hang costs only one case; and one that keeps the GPU busy."""

import multiprocessing
import os
import time
import traceback
from functools import partial
from unittest import mock

import torch

from tile_dsl import compile_ahead
from tile_dsl.runtime.precompilation import precompiling
from tile_dsl.targets.selection import device_type, parse_target

from . import attention, formulas, operators, programs
from .fuzzed import fuzzed
from .trials import Bench, faults_of


def all_cases(seeds):
    """Those that take longest to compile come early."""
    return (
        programs.CASES
        | attention.CASES
        | operators.CASES
        | formulas.CASES
        | {f"fuzz {n}": partial(fuzzed, seed=n) for n in seeds}
    )


def stress(case, options):
    torch.manual_seed(0)
    bench = Bench(device_type(parse_target(options.target)), options.small)
    with bench.settings:
        trial = case(bench)
        with compile_ahead():
            trial.run()
        started = time.monotonic()
        faults = faults_of(trial, options.runs)
    return faults, f"{'exact' if trial.reference else 'repeats'}, {time.monotonic() - started:.1f} s"


def compile_only(case, options):
    """The emulator's target chooses the tiles that the GPU's would, and takes CPU tensors."""
    target, needs, bench = parse_target(options.target), [], Bench("cpu", options.small)
    with bench.settings:
        with mock.patch.dict(os.environ, TILE_TARGET="cpu"):
            trial = case(bench)
        with mock.patch.dict(os.environ, TILE_TARGET=f"emulator:{target.architecture}"), precompiling(needs.append):
            trial.run()
        for need in needs:
            need.compiler.compile(target, need.assumptions, target)
    return [], " ".join(dict.fromkeys(need.compiler.program.name for need in needs))


def serve(connection, options):
    os.environ["TILE_TARGET"] = options.target
    cases, judge = all_cases(options.seeds), compile_only if options.compile_only else stress
    while name := connection.recv():
        try:
            connection.send(judge(cases[name], options))
        except Exception:
            connection.send(([traceback.format_exc(limit=-6)], "raised"))
            return  # a fault on a GPU spoils the process's context
        torch.cuda.empty_cache()


def keep_busy(connection, _):
    """The GPU gives processes iterations, so each of this one's interrupts the kernels under test."""
    a, stream = torch.ones(4096, 4096, dtype=torch.float16, device="cuda"), torch.ones(1 << 26, device="cuda")
    (a @ a).sum().item()
    connection.send("busy")
    while not connection.poll():
        for _ in range(4):
            torch.mm(a, a)
            stream.neg_()
        torch.cuda.synchronize()


class Process:
    def __init__(self, function, options):
        os.environ["OMP_NUM_THREADS"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.connection, other = context.Pipe()
        self.process = context.Process(target=function, args=(other, options), daemon=True)
        self.process.start()
        other.close()

    def ask(self, name, timeout):
        """The case's faults, and a note. After a fault the process is of no further use."""
        self.connection.send(name)
        try:
            return self.connection.recv() if self.connection.poll(timeout) else ([f"no answer in {timeout} s"], "hung")
        except (EOFError, ConnectionError):
            self.process.join()
            return [f"the process ended with code {self.process.exitcode}"], "crashed"

    def stop(self):
        self.process.kill()
        self.process.join()
