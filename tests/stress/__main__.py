"""Runs the shipped kernels, the examples and some fuzzed programs many times, while another process keeps the GPU busy.

Inputs are small integers, at sizes that fill the GPU. Every run must give the bits of the first. Where the arithmetic
is exact, the first must equal a reference: such a case is shown as "exact", and any other as "repeats".
"""

import argparse
import math
import re
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

from tile_dsl.runtime.precompilation import usable_cores

from .workers import Process, all_cases, keep_busy, serve


def parse_options(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names of cases")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no further case after this long")
    parser.add_argument("--seeds", default="0:48", help="the fuzzer's, as a range")
    parser.add_argument("--target", default="cuda", help="with no GPU: cpu or emulator, and --small")
    parser.add_argument("--small", action="store_true", help="sizes that a CPU can run")
    parser.add_argument("--compile-only", action="store_true", help="for a GPU that is absent, such as cuda:sm_90a")
    parser.add_argument("--jobs", type=int, default=min(max(usable_cores() - 1, 1), 15))
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one case, with its compiling")
    options = parser.parse_args(arguments)
    options.seeds = range(*map(int, options.seeds.split(":")))
    options.names = [name for name in all_cases(options.seeds) if re.search(options.only, name)]
    if not options.names or options.runs < 2:
        parser.error("no case matches --only" if not options.names else "it takes two runs to compare")
    if options.compile_only and not options.target.startswith("cuda:"):
        parser.error("--compile-only needs a target such as cuda:sm_90a")
    return options


def main(arguments=None):
    options, started = parse_options(arguments), time.monotonic()
    waiting, verdicts, failed, printing = deque(options.names), Counter(), [], threading.Lock()

    def work(_):
        process = None
        while time.monotonic() - started < options.seconds:
            try:
                name = waiting.popleft()
            except IndexError:
                break
            process = process or Process(serve, options)
            faults, note = process.ask(name, options.timeout)
            with printing:
                verdicts[verdict := "FAILED" if faults else "ok"] += 1
                print(f"{time.monotonic() - started:4.0f} s  {verdict:6}  {name} ({note})", *faults, sep="\n    ")
                sys.stdout.flush()
            if faults:
                failed.append(name)
                process = process.stop()
        if process:
            process.stop()

    rival = Process(keep_busy, options) if options.target.startswith("cuda") and not options.compile_only else None
    if rival:
        rival.connection.recv()
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(work, range(options.jobs)))
    if rival:
        failed += ["the process that keeps the GPU busy"] * (not rival.process.is_alive())
        rival.stop()
    runs = "compiled" if options.compile_only else f"{options.runs} runs each"
    print(f"{verdicts['ok']} ok, {len(failed)} failed, {len(waiting)} not started ({runs}, on {options.target})")
    print(*(f"failed: {name}" for name in failed), sep="\n", end="\n" * bool(failed))
    return int(bool(failed or waiting))


if __name__ == "__main__":
    sys.exit(main())
