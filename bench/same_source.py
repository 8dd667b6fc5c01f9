"""The examples on our compiler and on TileLang, from one source each: results, speed and cold compile times."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from bench import measuring, report
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, least_speed, mean_speed, over
from bench.processes import Child
from bench.rivals import example_programs

DTYPES = ("fp16",)  # each example's source fixes its own
RIVALS = ("tilelang",)

_COMPILERS = {OURS: "tile_dsl", "tilelang": "tilelang"}
_STEPS = ("scalar", "tiles", "pipeline", "wide tiles", "block order", "persistent")
_LADDER_SHAPE = (4096, 8192, 4096)
_EXPERT_SIZES = (2900, 310, 1500, 0, 777, 1024, 2222, 95, 1300, 640, 1111, 408, 1900, 37, 860, 1300)


def sections(dtypes: Sequence[str]) -> list[Section]:
    return [
        Section("examples", _examples(), measuring.device_time, _example_goals),
        Section("ladder", [_step(name) for name in _STEPS], measuring.device_time, _ladder_goals),
    ]


def _case(
    name: str, example: str, kernel: Callable[[Any], Any], sizes: tuple[Any, ...], *dtypes: torch.dtype, **options: Any
) -> Case:
    """`kernel` picks a function from the example's module, and `sizes` go to its `make_inputs`."""

    def run(compiler: str, *inputs: torch.Tensor) -> Any:
        return kernel(example_programs(compiler, example))(*inputs, **options)

    def reference(*inputs: torch.Tensor) -> Any:
        return example_programs("tile_dsl", example).reference(*inputs, **options)

    def inputs(device: str) -> Any:
        return example_programs("tile_dsl", example).make_inputs(*sizes, device)

    candidates = {
        label: Candidate(partial(run, compiler), reference, compiles=True, dtypes=dtypes)
        for label, compiler in _COMPILERS.items()
    }
    return Case(name, inputs, candidates)


def _sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def _step(name: str) -> Case:
    def kernel(module: Any) -> Any:
        return partial(module.STEPS[name], blocks=_sms()) if name == "persistent" else module.STEPS[name]

    m, n, k = _LADDER_SHAPE
    m = m // 32 if name == "scalar" else m  # it is that slow, and fills the GPU all the same
    return replace(_case(name, "gemm_ladder", kernel, (m, n, k)), flops=2 * m * n * k)


def _examples() -> list[Case]:
    def stream_k(module: Any) -> Any:
        return partial(module.stream_k_gemm, blocks=_sms())

    def with_roles(module: Any) -> Any:
        return module.gemm_with_roles(4096, 4096, 4096)

    lengths = [4096 - 8 * sequence for sequence in range(64)]
    return [
        replace(_step("persistent"), name="gemm", flops=0),
        _case("convolution", "convolution", lambda module: module.conv_silu, (128, 28, 28, 256, 256)),
        _case("grouped gemm", "grouped_gemm", lambda module: module.grouped_gemm, (_EXPERT_SIZES, 2048, 4096)),
        _case("mla decode", "mla_decode", lambda module: module.mla_decode, (lengths, 128)),
        _case("block-sparse", "block_sparse_attention", lambda m: m.block_sparse_attention, (16, 8192, 128, 16)),
        _case("linear attention", "linear_attention", lambda module: module.linear_attention, (128, 4096, 128)),
        _case("top-k", "top_k", lambda module: module.top_k, (131072, 128), torch.float32, torch.int32, k=8),
        _case("warp roles", "warp_roles", with_roles, (4096, 4096, 4096)),
        _case("stream-k", "stream_k", stream_k, (1024, 1280, 8192), torch.float32),
    ]


def compile_cold(chosen: list[Section], seconds: float) -> list[report.Result]:
    """Fills new caches for the races, and times that. Each first call has a process and a core of its own."""
    folder = tempfile.mkdtemp(prefix="tile-bench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    measuring.use_caches_in(folder)

    def first_call(case: Case, name: str, device: str) -> Iterator[float]:
        yield measuring.timed_call(case, name, device)[0]

    cases = {case.name: (case, section.device) for section in chosen for case in section.cases}
    if "persistent" in cases:
        cases.pop("gemm", None)  # the same kernel
    rows = {name: Row(name, "ms") for name in cases}
    start, cores = time.monotonic(), len(os.sched_getaffinity(0))
    for name in _COMPILERS:
        work = [(case, device) for case, device in cases.values() if name in case.candidates]
        for first in range(0, len(work), cores):
            batch = work[first : first + cores]
            children = {case.name: Child(partial(first_call, case, name, device), seconds) for case, device in batch}
            for case_name, child in children.items():
                with measuring.noting_failure(rows[case_name], name):
                    (rows[case_name].values[name],) = child
    found = list(rows.values())
    goal = Goal("greatest time over tilelang", over(found, max, OURS, "tilelang"), "<=", 1 / 3)
    return [report.Result("cold compile", found, [goal], time.monotonic() - start)] if found else []


def _ladder_goals(rows: list[Row]) -> list[Goal]:
    speeds = {row.case: row.flops / row.values[OURS] for row in rows if OURS in row.values}
    gains = [
        Goal(f"{step} over {before}", speeds[step] / speeds[before], ">=", 1.0)
        for before, step in pairwise(_STEPS)
        if before in speeds and step in speeds
    ]
    return [*gains, least_speed(rows, "tilelang", 0.9)]


def _example_goals(rows: list[Row]) -> list[Goal]:
    return [mean_speed(rows, "tilelang", 1.05), least_speed(rows, "tilelang", 0.9)]
