"""Runs seeded formulas against plain Python: `python -m tests.formulas.fuzz --seeds 0:200 --target emulator`."""

import argparse
import math
import multiprocessing
import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch

from tests.formulas.fuzz import generate, groups, indices, lists, updates
from tests.formulas.fuzz.harness import check

THEMES = {
    "reductions": generate.generate,
    "updates": updates.generate,
    "indices": indices.generate,
    "lists": lists.generate,
    "groups": groups.generate,
}
# What the manual says is refused, and a generator does not steer round.
_STATED = ("only memory bounds their range", "Several iterations store", "but this needs", "negative Python constant")


def verdict(options, deadline, seed):
    if time.time() > deadline:
        return "not started"
    file = options.out / f"{options.theme}_{seed}.py"
    try:
        check(THEMES[options.theme](seed), file, "cuda" if options.target.startswith("cuda") else "cpu")
    except Exception as error:
        if any(words in str(error) for words in _STATED):
            return "declined"
        place = traceback.extract_tb(error.__traceback__)[-1]
        print(f"{file}: {type(error).__name__} in {place.name}: {' '.join(str(error).split())[:300]}", flush=True)
        return "failed"
    file.unlink()
    return "right"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.formulas.fuzz", description=__doc__)
    parser.add_argument("--target", default="cpu", help="cpu, emulator, cuda or triton")
    parser.add_argument("--theme", choices=THEMES, default="reductions")
    parser.add_argument("--seeds", default="0:100", help="seeds and ranges, as in 0:100,250")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no further seed after this long")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where failing formulas are saved")
    options = parser.parse_args()
    os.environ["TILE_TARGET"] = options.target
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    ends = [[int(end) for end in part.split(":")] for part in options.seeds.split(",")]
    seeds = [seed for part in ends for seed in (range(*part) if part[1:] else part)]
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        verdicts = list(pool.imap_unordered(partial(verdict, options, time.time() + options.seconds), seeds))
    print(", ".join(f"{verdicts.count(each)} {each}" for each in ("right", "failed", "declined", "not started")))
    sys.exit("failed" in verdicts)


if __name__ == "__main__":
    main()
