"""Ways to measure a case. Each checks a candidate's result before it is timed."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from bench import rivals
from bench.cases import OURS, Candidate, Case, Row, family
from bench.processes import Child, summary

Call = Callable[[], Any]

# The largest error allowed, as a share of the largest value.
_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5}


def as_tensors(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def check(result: Any, candidate: Candidate, inputs: Sequence[torch.Tensor]) -> None:
    widened = (x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs)
    expected = as_tensors(candidate.reference(*widened))
    dtypes = candidate.dtypes or [inputs[0].dtype] * len(expected)
    for actual, wanted, dtype in zip(as_tensors(result), expected, dtypes, strict=True):
        if actual.shape != wanted.shape or actual.dtype != dtype:
            raise AssertionError(f"wrong result: {actual.dtype} of shape {tuple(actual.shape)}")
        error = ((actual.detach().float() - wanted.detach()).abs().max() / wanted.detach().abs().max()).item()
        if not error <= (candidate.tolerance or _TOLERANCES[inputs[0].dtype]):
            raise AssertionError(f"wrong result: off by {error:.3g} of the largest value")


@contextmanager
def noting_failure(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.failures[name] = summary(error)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def interleave(samplers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Medians. A device slows as it heats, so rivals alternate."""
    samples = [{name: sample() for name, sample in samplers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in samplers}


@cache
def use_side_stream() -> None:
    """Graphs cannot be captured on the default stream; staying on one keeps libraries' workspaces warm."""
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


class Replay:
    """`count` calls, captured in a CUDA graph. `result` is the last one's."""

    def __init__(self, call: Call, count: int) -> None:
        self.count, self.graph = count, torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        try:
            for _ in range(count - 1):
                call()
            self.result = call()
        finally:
            self.graph.capture_end()

    def microseconds(self, pause: float = 0.03) -> float:
        """The untimed replay hides the graph's launch latency."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        time.sleep(pause)
        self.graph.replay()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / self.count


def device_time(case: Case, device: str, burst: float = 3000, rounds: int = 7) -> Iterator[Row]:
    """Time on the GPU, from replays of about `burst` microseconds of calls. What is checked is a replay's result."""
    use_side_stream()
    pause = burst * 1e-5
    inputs, row = case.inputs(device), Row(case.name, "us", case.flops)
    fastest: dict[str, tuple[float, str, Replay]] = {}
    for name, candidate in case.candidates.items():
        with noting_failure(row, name):
            call = partial(candidate.function, *inputs)
            call()
            torch.cuda.synchronize()
            replay = Replay(call, max(2, min(300, int(burst / Replay(call, 2).microseconds(0)))))
            for tensor in as_tensors(replay.result):
                tensor.fill_(float("nan") if tensor.is_floating_point() else -1)
            first = replay.microseconds(pause)
            check(replay.result, candidate, inputs)
            if family(name) not in fastest or first < fastest[family(name)][0]:
                fastest[family(name)] = first, name, replay
    times = interleave({rival: partial(replay.microseconds, pause) for rival, (*_, replay) in fastest.items()}, rounds)
    row.values = {rival: microseconds / case.repeats for rival, microseconds in times.items()}
    row.configurations = {rival: name.partition("/")[2] for rival, (_, name, _) in fastest.items() if name != rival}
    yield row


def warm_up(case: Case, device: str) -> None:
    """Does all that is slow the first time: compiling, building cuDNN's plans, and loading code."""
    use_side_stream()
    inputs = case.inputs(device)
    for candidate in case.candidates.values():
        check(candidate.function(*inputs), candidate, inputs)
    Replay(partial(torch.zeros, 1, device=device), 1)
    del inputs
    torch.cuda.empty_cache()


def wall_time(case: Case, device: str, calls: int) -> Iterator[Row]:
    """Time on the calling thread. For a GPU that is the host's share alone, as long as the queue does not fill."""
    inputs, row = case.inputs(device), Row(case.name, "us", case.flops)

    def sample(function: Callable[..., Any]) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function(*inputs)
        return (time.perf_counter() - start) * 1e6 / calls

    samplers: dict[str, Callable[[], float]] = {}
    for name, candidate in case.candidates.items():
        with noting_failure(row, name):
            check(candidate.function(*inputs), candidate, inputs)
            samplers[name] = partial(sample, candidate.function)
    row.values = interleave(samplers, rounds=21)
    yield row


def peak_mebibytes(call: Call) -> float:
    """The most that a call holds at once, with its results and without its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return float(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20


def peak_memory(case: Case, device: str) -> Iterator[Row]:
    """The most GPU memory that a call holds at once, beside the size of its result."""
    inputs, row = case.inputs(device), Row(case.name, "MiB")
    for name, candidate in case.candidates.items():
        with noting_failure(row, name):
            check(candidate.function(*inputs), candidate, inputs)
            row.values["output"] = candidate.function(*inputs).nbytes / 2**20
            row.values[name] = peak_mebibytes(partial(candidate.function, *inputs))
    yield row


def use_caches_in(folder: str) -> None:
    # The last keeps NVRTC from answering out of the driver's cache.
    os.environ.update(TILE_CACHE_DIR=folder, TILELANG_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")


def timed_call(case: Case, name: str, device: str) -> tuple[float, Any, Sequence[torch.Tensor]]:
    """The milliseconds, result and inputs of one call of an example program. Importing its compiler is not timed."""
    inputs = case.inputs(device)
    rivals.example_programs("tile_dsl" if name == OURS else name)
    synchronize(device)
    start = time.perf_counter()
    result = case.candidates[name].function(*inputs)
    synchronize(device)
    return (time.perf_counter() - start) * 1e3, result, inputs


def first_call(case: Case, device: str) -> Iterator[Row]:
    """The first call in a new process, with empty caches and then with what that call left."""

    def run(name: str, folder: str) -> Iterator[float]:
        use_caches_in(folder)
        milliseconds, result, inputs = timed_call(case, name, device)
        check(result, case.candidates[name], inputs)
        yield milliseconds

    cold, cached = Row(f"{case.name} cold", "ms"), Row(f"{case.name} cached", "ms")
    for name in case.candidates:
        with tempfile.TemporaryDirectory() as folder:
            for row in (cold, cached) if name == OURS else (cold,):
                with noting_failure(row, name):
                    (row.values[name],) = Child(partial(run, name, folder), seconds=40)
    yield from (cold, cached)
