"""Our tuner against TileLang's, on one source and from empty caches: the time of the search, and of its winner."""

from __future__ import annotations

import importlib
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from bench import measuring, rivals
from bench.cases import OURS, Candidate, Case, Goal, Row, Section
from bench.processes import Child

DTYPES = ("fp16",)
RIVALS = ("tilelang",)
LIMIT = 600

_COMPILERS = {OURS: "tile_dsl", "tilelang": "tilelang"}
_NAMES = ("tile_m", "tile_n", "tile_k", "stages", "threads")
_GRID = itertools.product((64, 128, 256), (64, 128, 256), (32, 64), (2, 3, 4), (128, 256))
# Without those whose accumulators need twice a thread's registers, and the two that need the most shared memory.
_CONFIGS = [dict(zip(_NAMES, each, strict=True)) for each in _GRID if each[0] * each[1] < 512 * each[4]][:100]

Config = dict[str, int]


def sections(dtypes: Sequence[str]) -> list[Section]:
    """The short one only tries the harness."""
    return [_section("full", _CONFIGS), _section("short", _CONFIGS[48:52])]


def _section(name: str, configs: list[Config]) -> Section:
    candidates = {
        label: Candidate(partial(_search, package, configs), torch.mm) for label, package in _COMPILERS.items()
    }
    return Section(name, [Case(f"{len(configs)} candidates", _inputs, candidates)], _measure, _goals)


def _source(package: str) -> Any:
    return rivals.example_programs(package, "tunable_gemm", Path(__file__).parent)


def _inputs(device: str) -> list[torch.Tensor]:
    size = _source("tile_dsl").SIZE
    return [torch.randn(size, size, dtype=torch.float16, device=device) for _ in range(2)]


def _search(package: str, configs: list[Config], device: str) -> Iterator[tuple[float, Config]]:
    """Each tuner has its default settings, and checks every result. Imports and the first context are not timed."""
    tuner = importlib.import_module(f"{package}.autotuner").AutoTuner.from_kernel(_source(package).gemm, configs)
    torch.mm(*_inputs(device))
    measuring.synchronize(device)
    start = time.perf_counter()
    result = tuner.set_compile_args(out_idx=[-1]).set_profile_args(ref_prog=torch.mm).run()
    yield time.perf_counter() - start, {name: result.config[name] for name in _NAMES}


@cache
def _kernel(package: str, *values: int) -> Any:
    return importlib.import_module(package).compile(_source(package).gemm(*values), out_idx=[-1])


def _run(package: str, config: Config, *inputs: torch.Tensor) -> Any:
    return _kernel(package, *config.values())(*inputs)


def _measure(case: Case, device: str) -> Iterator[Row]:
    searches, winners = Row(f"{case.name}: search, in s", "s or us"), dict[str, Config]()
    with tempfile.TemporaryDirectory() as folder:
        measuring.use_caches_in(folder)
        os.environ["TILE_TUNING_DIR"] = folder
        os.chdir(folder)  # TileLang leaves a log here
        for name, candidate in case.candidates.items():
            with measuring.noting_failure(searches, name):
                ((searches.values[name], winners[name]),) = Child(partial(candidate.function, device), LIMIT)
                searches.configurations[name] = str(winners[name])
        yield searches
        found = {name: Candidate(partial(_run, _COMPILERS[name], each), torch.mm) for name, each in winners.items()}
        yield from measuring.device_time(replace(case, name=f"{case.name}: winner, in us", candidates=found), device)


def _goals(rows: list[Row]) -> list[Goal]:
    search, winner, *_ = [*(row.ratio(OURS, "tilelang") for row in rows), None, None]
    return [
        Goal("search time over tilelang", search, "<=", 1 / 3),
        Goal("winner's time over tilelang", winner, "<=", 1),
    ]
