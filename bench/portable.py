"""The routes for other GPUs, timed on this one: generated Triton, and the CUDA back end held to sm_80."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from bench import measuring
from bench.attention import Shape, forward_case
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, random_inputs
from bench.gemm import TRITON_CONFIGURATIONS
from bench.rivals import shipped_operators, triton_matmul_relu

Tensor = torch.Tensor

DTYPES = {"fp16": torch.float16}
RIVALS = ("torch", "triton", "cudnn", "flash2")

_SIDE = 4096
_ATTENTIONS = [((4, heads, 4096, dim), causal) for heads, dim in ((48, 64), (16, 128)) for causal in (False, True)]
_ATTENTION_CONFIGURATIONS = [(128, 128, 3, 8), (64, 64, 3, 4), (64, 128, 2, 4)]  # rows, columns, stages, warps


def sections(dtypes: Sequence[str] = ()) -> list[Section]:
    through_triton = [matmul_case("triton"), *(attention_case("triton", *case) for case in _ATTENTIONS)]
    middle = [attention_case("cuda:sm_80", *case) for case in _ATTENTIONS]
    return [
        Section("triton", through_triton, measuring.device_time, _each_at_least(0.9, "triton")),
        Section("sm_80_gemm", [matmul_case("cuda:sm_80")], measuring.device_time, _each_at_least(0.6, "torch")),
        Section("sm_80_attention", middle, measuring.device_time, _each_at_least(0.95, "flash2")),
    ]


def _each_at_least(bound: float, rival: str) -> Callable[[list[Row]], list[Goal]]:
    return lambda rows: [Goal(f"{row.case}: speed over {rival}", row.ratio(rival, OURS), ">=", bound) for row in rows]


def on_target(target: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Tensor) -> Any:
        with mock.patch.dict(os.environ, TILE_TARGET=target):
            return function(*inputs)

    return call


def matmul_case(target: str) -> Case:
    def reference(a: Tensor, b: Tensor) -> Tensor:
        return torch.relu(a @ b)

    ours = on_target(target, lambda a, b: shipped_operators().matmul_relu(a, b))
    candidates = {OURS: Candidate(ours, reference, compiles=True), "torch": Candidate(torch.mm, torch.mm)}
    for tiles in TRITON_CONFIGURATIONS[:2] if target == "triton" else ():
        rival = partial(triton_matmul_relu, configuration=tiles)
        candidates[f"triton/{label(tiles)}"] = Candidate(rival, reference, compiles=True)
    inputs = random_inputs(torch.float16, (_SIDE, _SIDE), (_SIDE, _SIDE))
    return Case(label([_SIDE] * 3), inputs, candidates, 2 * _SIDE**3)


def attention_case(target: str, shape: Shape, causal: bool) -> Case:
    """The forward case of `bench.attention`, with one vendor's kernel, and beside Triton the hand-written one."""

    def by_hand(tiles: Shape, *inputs: Tensor) -> Any:
        return importlib.import_module("bench.portable_attention").attention(*inputs, causal, *tiles)

    case, rival = forward_case(shape, causal), "cudnn" if target == "triton" else "flash2"
    ours = case.candidates[OURS]
    candidates = {OURS: replace(ours, function=on_target(target, ours.function)), rival: case.candidates[rival]}
    legal = [tiles for tiles in _ATTENTION_CONFIGURATIONS if not causal or tiles[0] >= tiles[1]]
    for tiles in legal if target == "triton" else ():
        candidates[f"triton/{label(tiles)}"] = Candidate(partial(by_hand, tiles), ours.reference, compiles=True)
    return replace(case, candidates=candidates)
