"""fla's gated delta rule in training, with its TileLang kernel on each compiler. It needs `fla-core==0.6.0`."""

from __future__ import annotations

import importlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.synchronize import Semaphore
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from bench import measuring
from bench.cases import OURS, Case, Row, Section, least_speed
from bench.model_uses import check
from bench.processes import Child

DTYPES = {"bf16": torch.bfloat16}
RIVALS = ("tilelang",)
LIMIT = 600  # seconds: fla tunes its Triton kernels
SHAPE = 4, 4096, 16, 128

_ROUNDS, _STEPS = 31, 10


def sections(dtypes: Sequence[str]) -> list[Section]:
    case = Case("forward and backward", lambda _: [], {})
    return [Section("gated_delta_rule", [case], _measure, lambda rows: [least_speed(rows, "tilelang", 1.0)])]


def _measure(case: Case, device: str) -> Iterator[Row]:
    """A process has only one meaning for `tilelang`, so each compiler gets its own. They take turns to be timed."""
    rows = [Row(name, "ms") for name in (case.name, "the same in a CUDA graph", "its TileLang kernel, on the GPU")]
    samplers: dict[str, Callable[[], float]] = {}
    results = []
    with ExitStack() as stack:
        for name in (*RIVALS, OURS):
            with measuring.noting_failure(rows[0], name):
                turn = multiprocessing.get_context("fork").Semaphore(0)
                child = Child(partial(_train, name, device, turn), LIMIT)
                stack.callback(child.stop)
                results.append(next(messages := iter(child)))
                for found, wanted in zip(results[-1], results[0], strict=True):
                    check(found, wanted)
                samplers[name] = partial(_in_turn, turn, messages)
        for row in rows:
            row.values = measuring.interleave(samplers, _ROUNDS)
            yield row


def _in_turn(turn: Semaphore, messages: Iterator[float]) -> float:
    turn.release()
    return next(messages)


def _train(name: str, device: str, turn: Semaphore) -> Iterator[Any]:
    """Gives some gradients, and then a time in each turn: `_ROUNDS` of them for each row."""
    importlib.import_module("tile_dsl.as_tilelang" if name == OURS else name)
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    kernels = importlib.import_module("fla.ops.common.backends.tilelang.chunk_bwd")
    measuring.use_side_stream()
    torch.manual_seed(0)
    q, k, v, pull = (torch.randn(SHAPE, device=device).to(DTYPES["bf16"]) for _ in range(4))
    decay, beta = (torch.randn(SHAPE[:3], device=device) for _ in range(2))
    given = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, F.logsigmoid(decay) / 8, beta.sigmoid().to(v.dtype)
    leaves = [each.requires_grad_() for each in given]

    def step() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(rule(*leaves[:3], g=leaves[3], beta=leaves[4])[0], leaves, pull)

    def sample() -> float:
        measuring.synchronize(device)
        start = time.perf_counter()
        for _ in range(_STEPS):
            step()
        measuring.synchronize(device)
        return (time.perf_counter() - start) * 1e3 / _STEPS

    with mock.patch.object(kernels, "chunk_bwd_dqkwg_tilelang", wraps=kernels.chunk_bwd_dqkwg_tilelang) as watched:
        gradients = [each[0, :256, 0].tolist() for each in step()]
    if not watched.called:
        raise AssertionError("fla ran no TileLang kernel: it needs an nvcc, and Hopper or FLA_TILELANG=1")
    given, named = watched.call_args
    with torch.no_grad():
        kernel = measuring.Replay(partial(kernels.chunk_bwd_dqkwg_tilelang, *given, **named), _STEPS)
    whole = measuring.Replay(step, 2)  # an eager step can wait for the host, which hides the kernels' own time
    yield gradients
    for timer in (sample, lambda: whole.microseconds() / 1e3, lambda: kernel.microseconds() / 1e3):
        for _ in range(_ROUNDS):
            turn.acquire(timeout=LIMIT)
            yield timer()
