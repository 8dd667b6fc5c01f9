"""Runs seeded programs on one target and shrinks those that fail: `python -m tests.fuzz --seeds 0:200 --jobs 2`."""

import argparse
import math
import os
import queue
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .generate import THEMES, generate, program_for, theme_of
from .shrink import shrink
from .worker import Worker

FAILURES = ("wrong", "crashed", "hung", "refused", "accepted")


def kind_of(outcome):
    """What stays the same about a failure while its program shrinks."""
    line = outcome.detail.splitlines()[0]
    return outcome.verdict, "values" if line.endswith(" differ") else re.sub(r"\S*[\d/]\S*", "", line)[:40]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--target", default="emulator", help="cpu, emulator, cuda, triton, or such as auto:sm_100")
    parser.add_argument("--seeds", default="0:100", help="seeds and ranges, as in 0:100,250")
    parser.add_argument("--theme", choices=sorted(set(THEMES)), help="only those of the seeds that have this theme")
    parser.add_argument("--file", type=Path, help="run this saved program under each seed, in place of a generated one")
    parser.add_argument("--compile-only", action="store_true", help="for a card that is absent, such as hip:gfx942")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one program")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no further seed after this long")
    parser.add_argument("--first", action="store_true", help="start no further seed after one has failed")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of different kinds to shrink")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where failing programs are saved")
    options = parser.parse_args()
    ranges = [[int(end) for end in part.split(":")] for part in options.seeds.split(",")]
    options.seeds = [seed for ends in ranges for seed in (range(*ends) if len(ends) > 1 else ends)]
    options.seeds = [seed for seed in options.seeds if options.theme in (None, theme_of(seed))]
    return options


def main():
    options, started = parse_options(), time.monotonic()
    os.environ["TILE_TARGET"] = options.target  # which decides whether programs have warp roles
    given = options.file and options.file.read_text()
    idle = queue.SimpleQueue()
    for _ in range(options.jobs):
        idle.put(Worker(options.target, options.timeout, options.compile_only))

    def run(seed, source):
        worker = idle.get()
        try:
            return worker.run(seed, source)
        finally:
            idle.put(worker)

    def run_if_in_time(seed):
        if time.monotonic() - started >= options.seconds:
            return None
        outcome = run(seed, given)
        if options.first and outcome.verdict in FAILURES:
            options.seconds = 0
        return outcome

    def save(name, source):
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / name).write_text(source)
        return options.out / name

    def shrink_and_save(failure):
        kind, (seed, source) = failure
        small = shrink(source, lambda text: (new := run(seed, text)).verdict in FAILURES and kind_of(new) == kind)
        print(f"\n{save(f'{seed}_small.py', small)}:\n{small}{run(seed, small).detail}", flush=True)

    verdicts, features, failures = Counter(), Counter(), {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for seed, outcome in zip(options.seeds, pool.map(run_if_in_time, options.seeds), strict=True):
            if outcome is None:
                continue
            verdicts[outcome.verdict] += 1
            features.update(outcome.features)
            if outcome.verdict in FAILURES:
                source = given or (generate if options.compile_only else program_for)(seed)[0]
                print(f"{save(f'{seed}.py', source)}: {outcome.verdict}: {outcome.detail}", flush=True)
                failures.setdefault(kind_of(outcome), (seed, source))
        passed = "compiled" if options.compile_only else "right"
        print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in (passed, *FAILURES, "oversized")), end="")
        print(f" on {options.target}, in {time.monotonic() - started:.0f} s")
        print("using " + ", ".join(f"{feature}: {count}" for feature, count in features.most_common()), flush=True)
        list(pool.map(shrink_and_save, list(failures.items())[: options.shrink]))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
