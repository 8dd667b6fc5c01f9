"""Shapes drawn from a seed, against cuBLAS and SDPA; and the kinds of matmul that a benchmark tends to leave out."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F

from bench import attention, measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, random_inputs
from bench.rivals import shipped_operators

Tensor = torch.Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
RIVALS = ("torch", "cudnn", "flash2")
LIMIT = 300

_MATMULS, _ATTENTIONS = 200, 50
_LAYOUTS = ("NT", "NN", "TN")  # a layer, and its two gradients
_WIDTH_STEPS = (1, 8, 8, 128)
_HEAD_SIZES = (32, 40, 64, 64, 72, 80, 96, 128, 128)
_SINGLES = (4096, 4096, 4096), (4096, 3072, 768)
_VOCABULARY = 4096, 50257, 768


def sections(dtypes: Sequence[str], seed: int = 0) -> list[Section]:
    def section(name: str, makers: Sequence[Callable[[], Case]], goals: Callable[[list[Row]], list[Goal]]) -> Section:
        """A case remembers results, so each use makes it afresh."""
        by_name = {make().name: make for make in makers}

        def afresh(case: Case) -> Case:
            made = by_name[case.name]()
            return replace(made, candidates={rival: made.candidates[rival] for rival in case.candidates})

        def measure(case: Case, device: str) -> Iterator[Row]:
            return measuring.device_time(afresh(case), device, burst=500, rounds=3)

        cases = [make() for make in makers]
        return Section(
            name, cases, measure, goals, prepare=lambda case, device: measuring.warm_up(afresh(case), device)
        )

    kinds, (m, n, k) = list(dtypes or DTYPES), _VOCABULARY
    matmuls = [
        partial(matmul_case, *each, kinds[number % len(kinds)]) for number, each in enumerate(draw_matmuls(seed))
    ]
    attentions = [partial(attention_case, stage, *each) for stage in _STAGES for each in draw_attentions(seed)]
    vocabulary = [
        partial(matmul_case, *each, "bf16") for each in zip(((m, n, k), (m, k, n), (n, k, m)), _LAYOUTS, strict=True)
    ]
    singles = [partial(single_case, *each) for each in product((True, False), _SINGLES, _LAYOUTS)]
    return [
        section("matmul", matmuls, _matmul_goals),
        section("attention", attentions, _attention_goals),
        section("vocabulary", [*vocabulary, partial(gradients_case, _VOCABULARY)], _vocabulary_goals),
        section("float32", singles, _single_goals),
    ]


def _log_uniform(generator: random.Random, low: int, high: int) -> int:
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def draw_matmuls(seed: int) -> Iterator[tuple[tuple[int, int, int], str]]:
    """Rows from 1 to 16k, and widths from 360 to 16k, rounded to a step that is drawn too."""
    generator = random.Random(seed)
    for _ in range(_MATMULS):
        step, rows = generator.choice(_WIDTH_STEPS), _log_uniform(generator, 1, 16384)
        n, k = (round(_log_uniform(generator, 360, 16384) / step) * step for _ in range(2))
        yield (rows, n, k), generator.choice(_LAYOUTS)


def draw_attentions(seed: int) -> Iterator[tuple[attention.Shape, bool]]:
    """Lengths from 64 to 4,096, in batches of 2k to 32k tokens."""
    generator = random.Random(seed)
    for _ in range(_ATTENTIONS):
        length, tokens = _log_uniform(generator, 64, 4096), _log_uniform(generator, 2048, 32768)
        length = round(length / 64) * 64 if generator.random() < 0.5 else length
        heads, dim = generator.choice((8, 12, 16, 32)), generator.choice(_HEAD_SIZES)
        yield (max(1, tokens // length), heads, length, dim), generator.random() < 0.5


_STAGES = {"forward": attention.forward_case, "backward": attention.backward_case}


def attention_case(stage: str, shape: attention.Shape, causal: bool) -> Case:
    case = _STAGES[stage](shape, causal)
    candidates = {name: candidate for name, candidate in case.candidates.items() if name in (OURS, *RIVALS)}
    return replace(case, name=f"{case.name} {stage}", candidates=candidates)


def matmul_case(shape: tuple[int, int, int], layout: str, dtype: str) -> Case:
    m, n, k = shape
    stored = (k, m) if layout[0] == "T" else (m, k), (n, k) if layout[1] == "T" else (k, n)

    def multiply(function: Callable[[Tensor, Tensor], Any], a: Tensor, b: Tensor) -> Any:
        return function(a.T if layout[0] == "T" else a, b.T if layout[1] == "T" else b)

    theirs, ours = partial(multiply, torch.mm), partial(multiply, lambda a, b: shipped_operators().matmul(a, b))
    is_aligned = all(rows == 1 or columns % 8 == 0 for rows, columns in (*stored, (m, n)))
    name = label(shape, f"{layout} {dtype}{'' if is_aligned else ' unaligned'}")
    inputs = random_inputs(DTYPES.get(dtype, torch.float32), *stored)
    return Case(name, inputs, {OURS: Candidate(ours, theirs), "torch": Candidate(theirs, theirs)}, 2 * m * n * k)


def single_case(tf32: bool, shape: tuple[int, int, int], layout: str) -> Case:
    def with_precision(precision: str, function: Callable[..., Any], *inputs: Tensor) -> Any:
        torch.set_float32_matmul_precision(precision)
        return function(*inputs)

    def changed(candidate: Candidate) -> Candidate:
        function = partial(with_precision, "high" if tf32 else "highest", candidate.function)
        return Candidate(function, partial(with_precision, "highest", candidate.reference), tolerance=2e-3 * tf32)

    case = matmul_case(shape, layout, "tf32" if tf32 else "fp32")
    return replace(case, candidates={name: changed(candidate) for name, candidate in case.candidates.items()})


def gradients_case(shape: tuple[int, int, int]) -> Case:
    """Both gradients of a layer, which repack the result's gradient once between them."""
    m, n, k = shape
    theirs, ours = attention.gradients(F.linear), attention.gradients(lambda x, w: shipped_operators().linear(x, w))

    def reference(x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient @ weight, gradient.T @ x

    inputs = random_inputs(torch.bfloat16, (m, k), (n, k), (m, n), trained=2)
    candidates = {OURS: Candidate(ours, reference), "torch": Candidate(theirs, reference)}
    return Case(label(shape, "both gradients"), inputs, candidates, 4 * m * n * k)


def _goal(description: str, rows: list[Row], fold: Callable[[list[float]], float], bound: float) -> Goal:
    """Over the best rival. It counts only if every row was measured."""
    ratios = [row.best_rival / row.values[OURS] for row in rows if row.best_rival and OURS in row.values]
    return Goal(description, fold(ratios) if rows and len(ratios) == len(rows) else None, ">=", bound)


def _matmul_goals(rows: list[Row]) -> list[Goal]:
    aligned = [row for row in rows if not row.case.endswith("unaligned")]
    return [
        _goal("mean speed over cuBLAS", rows, statistics.geometric_mean, 1.15),
        _goal(f"the same for the {len(aligned)} aligned ones", aligned, statistics.geometric_mean, 1.03),
        _goal("least speed over cuBLAS", rows, min, 0.85),
    ]


def _attention_goals(rows: list[Row]) -> list[Goal]:
    stages = {stage: [row for row in rows if row.case.endswith(stage)] for stage in _STAGES}
    means = [
        _goal(f"{stage}: mean speed over SDPA", own, statistics.geometric_mean, 1.08) for stage, own in stages.items()
    ]
    return [*means, *(_goal(f"{stage}: least speed over SDPA", own, min, 0.92) for stage, own in stages.items())]


def _vocabulary_goals(rows: list[Row]) -> list[Goal]:
    speeds = {row.case: row.flops / row.values[OURS] / 1e6 if OURS in row.values else None for row in rows}
    return [Goal(f"{case}: TFLOP/s", speed, ">=", 500) for case, speed in speeds.items()]


def _single_goals(rows: list[Row]) -> list[Goal]:
    kinds = {"tf32": 0.95, "fp32": 0.9}
    return [
        _goal(f"{kind}: least speed over cuBLAS", [row for row in rows if kind in row.case], min, bound)
        for kind, bound in kinds.items()
    ]
