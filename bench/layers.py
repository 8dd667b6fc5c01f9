"""The layers' operators against torch, eager and compiled; and those that work on rows against a plain copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from bench import measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, least_speed, over, random_inputs
from bench.rivals import shipped_operators

Tensor = torch.Tensor
Function = Callable[..., Any]

DTYPES = {"bf16": torch.bfloat16}
RIVALS = ("torch", "compiled", "copy")

_ROWS = (16384, 8192)
# Of a Llama with a billion parameters.
_BATCH, _LENGTH, _HEADS, _HEAD_SIZE, _INTERMEDIATE, _CLASSES = 4, 2048, 32, 64, 8192, 128256


def sections(dtypes: Sequence[str]) -> list[Section]:
    rows = [case for dtype in dtypes for case in row_cases(_ROWS, dtype)]
    sizes = _BATCH, _LENGTH, _HEADS, _HEAD_SIZE, _INTERMEDIATE, _CLASSES
    training = [case for dtype in dtypes for case in training_cases(sizes, dtype)]
    return [
        Section("rows", rows, measuring.device_time, _row_goals),
        Section("training", training, measuring.device_time, lambda rows: []),
    ]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-high, low), -1) * sin[:, None]


def _gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


@cache
def _compiled(function: Function) -> Function:
    compiled: Function = torch.compile(function, dynamic=False)
    return compiled


def _candidates(theirs: Function, call: Function = lambda function, *inputs: function(*inputs)) -> dict[str, Candidate]:
    """Our operator has the name of torch's function above. `call` takes either, and then a case's inputs."""
    name, reference = theirs.__name__.lstrip("_"), partial(call, theirs)
    return {
        OURS: Candidate(lambda *inputs: call(getattr(shipped_operators(), name), *inputs), reference, compiles=True),
        "torch": Candidate(reference, reference),
        "compiled": Candidate(lambda *inputs: call(_compiled(theirs), *inputs), reference, compiles=True),
    }


def _copy(x: Tensor, *_: Tensor) -> Tensor:
    return x.clone()


def row_cases(shape: tuple[int, int], dtype: str) -> list[Case]:
    functions: list[tuple[Function, int]] = [(_rms_norm, 1), (_layer_norm, 2), (_softmax, 0)]
    return [
        Case(
            f"{theirs.__name__.lstrip('_')} {label(shape, dtype)}",
            random_inputs(DTYPES[dtype], shape, *[shape[1:]] * vectors),
            {**_candidates(theirs), "copy": Candidate(_copy, _copy)},
        )
        for theirs, vectors in functions
    ]


def _both_passes(function: Function, *inputs: Tensor) -> list[Tensor]:
    """The last input is the result's gradient."""
    result = function(*inputs[:-1])
    return [result.detach(), *torch.autograd.grad(result, [item for item in inputs if item.requires_grad], inputs[-1])]


def _gradients_of_loss(function: Function, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    target = torch.arange(len(x), device=x.device) * 31 % len(weight)
    return torch.autograd.grad(function(x, weight, target), (x, weight))


def training_cases(sizes: Sequence[int], dtype: str) -> list[Case]:
    """Forward and backward, of each layer by itself."""
    batch, length, heads, head_size, intermediate, classes = sizes
    x, queries, table = (batch * length, heads * head_size), (batch, length, heads, head_size), (length, head_size)
    matrix = intermediate, x[1]

    def case(theirs: Function, call: Function, trained: int, *shapes: tuple[int, ...]) -> Case:
        def inputs(device: str) -> list[Tensor]:
            tensors = random_inputs(DTYPES[dtype], *shapes, trained=trained)(device)
            for weight in tensors[1:trained]:
                weight.detach().mul_(x[1] ** -0.5)  # keeps results near 1
            return tensors

        return Case(f"{theirs.__name__.lstrip('_')} {label(shapes[0], dtype)}", inputs, _candidates(theirs, call))

    return [
        case(_rms_norm, _both_passes, 2, x, x[1:], x),
        case(_rotary, _both_passes, 1, queries, table, table, queries),
        case(_gated_linear, _both_passes, 3, x, matrix, matrix, (x[0], intermediate)),
        # Half the tokens, since every graph of every rival holds its own logits.
        case(_linear_cross_entropy, _gradients_of_loss, 2, (x[0] // 2, x[1]), (classes, x[1])),
    ]


def _row_goals(rows: list[Row]) -> list[Goal]:
    share = Goal("least share of a copy's bandwidth", over(rows, min, "copy", OURS), ">=", 0.85)
    return [share, least_speed(rows, "compiled", 1.0)]
