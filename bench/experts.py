"""A layer of experts: training against torch's grouped matmul, and quantised decoding against a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from bench import measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, over
from bench.rivals import shipped_operators

Tensor = torch.Tensor
Sizes = tuple[int, int, int, int, int]  # tokens, hidden size, an expert's width, experts, and those of each token

DTYPES = {"bf16": torch.bfloat16}
RIVALS = ("torch", "compiled", "copy")
LIMIT = 150

_SMALL_EXPERTS, _MIXTRAL = (16384, 2048, 768, 128, 8), (8192, 4096, 14336, 8, 2)
_STEPS = 16  # of decoding in each call, with other experts, so that the cache holds none of them


def sections(dtypes: Sequence[str]) -> list[Section]:
    training = [training_case(sizes) for sizes in (_SMALL_EXPERTS, _MIXTRAL)]
    decoding = [decoding_case((tokens, *_SMALL_EXPERTS[1:]), name) for name in ("int4", "mxfp4") for tokens in (1, 16)]
    return [
        Section("training", training, partial(measuring.device_time, rounds=5), _training_goals),
        Section("memory", training[:1], _peak_memory, _memory_goals),
        Section("decoding", decoding, measuring.device_time, _decoding_goals),
    ]


def _choices(sizes: Sizes, *steps: int) -> tuple[Tensor, Tensor]:
    """Shares and experts, the same in every process."""
    scores = torch.rand(*steps, sizes[0], sizes[3], generator=torch.Generator().manual_seed(0))
    shares, index = scores.topk(sizes[4])
    return shares.softmax(-1), index


def _weights(sizes: Sizes, device: str) -> list[Tensor]:
    _, hidden, width, experts, _ = sizes
    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    generator = torch.Generator(device).manual_seed(0)
    drawn = (torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator) for shape in shapes)
    return [weight.mul_(weight.shape[2] ** -0.5) for weight in drawn]


def _gated(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, -1)
    return F.silu(gate) * up


def _looped(x: Tensor, index: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(up, down, strict=True)):
        tokens, places = torch.where(index == expert)
        results = F.linear(_gated(F.linear(x[tokens], first.float())), second.float())
        total = total.index_add(0, tokens, results * shares[tokens, places, None])
    return total


def _grouped_mm(x: Tensor, index: Tensor, shares: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The steps of transformers' "grouped_mm" experts."""
    experts, pairs = index.flatten().sort()
    ends = torch.histc(experts.int(), len(up), 0, len(up) - 1).cumsum(0, dtype=torch.int32)
    rows = F.grouped_mm(_gated(F.grouped_mm(x[pairs // index.shape[1]], up.mT, offs=ends)), down.mT, offs=ends)
    results = torch.empty_like(rows).index_copy_(0, pairs, rows).view(*index.shape, -1)
    return (results * shares[..., None]).sum(1).to(x.dtype)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_grouped_mm, dynamic=False)


def training_case(sizes: Sizes) -> Case:
    def inputs(device: str) -> list[Tensor]:
        shares, index = (each.to(device) for each in _choices(sizes))
        x, gradient = (torch.randn(sizes[:2], dtype=torch.bfloat16, device=device) for _ in range(2))
        x, shares, *weights = (each.requires_grad_() for each in (x, shares.bfloat16(), *_weights(sizes, device)))
        return [x, index, shares, *weights, gradient]

    def both_passes(function: Callable[..., Tensor], *given: Tensor) -> list[Tensor]:
        result = function(*given[:-1])
        return [
            result.detach(),
            *torch.autograd.grad(result, [each for each in given if each.requires_grad], given[-1]),
        ]

    functions = {
        OURS: lambda *given: shipped_operators().mix_experts(*given),
        "torch": _grouped_mm,
        "compiled": lambda *given: _compiled()(*given),
    }
    reference = partial(both_passes, _looped)
    candidates = {name: Candidate(partial(both_passes, f), reference, name != "torch") for name, f in functions.items()}
    tokens, hidden, width, experts, chosen = sizes
    return Case(label(sizes[:3], f"{chosen} of {experts}"), inputs, candidates, 18 * tokens * chosen * hidden * width)


def _peak_memory(case: Case, device: str) -> Iterator[Row]:
    """With the results and the gradients, and without the inputs."""
    inputs, row = case.inputs(device), Row(case.name, "MiB")
    for name, candidate in case.candidates.items():
        with measuring.noting_failure(row, name):
            measuring.check(candidate.function(*inputs), candidate, inputs)
            row.values[name] = measuring.peak_mebibytes(partial(candidate.function, *inputs))
    yield row


def decoding_case(sizes: Sizes, format: str) -> Case:
    @cache
    def layer(device: torch.device) -> Any:
        from tile_ops import accelerate, nn

        made = nn.Experts(sizes[3], *sizes[1:3], device="meta")
        made.gate_up_proj, made.down_proj = map(torch.nn.Parameter, _weights(sizes, str(device)))
        return accelerate(made, quantize=format)

    def inputs(device: str) -> list[Tensor]:
        shares, index = _choices(sizes, _STEPS)
        bits = 4 + (8 / 32 if format == "mxfp4" else 24 / 128)
        read = int(sum(len(step.unique()) for step in index) * 3 * sizes[1] * sizes[2] * bits / 8)
        x = torch.randn(_STEPS, *sizes[:2], dtype=torch.bfloat16, device=device)
        return [x, index.to(device), shares.to(device), torch.randn(read // 4, dtype=torch.bfloat16, device=device)]

    def ours(*given: Tensor) -> list[Tensor]:
        return [layer(given[0].device)(*step) for step in zip(*given[:3], strict=True)]

    def reference(*given: Tensor) -> list[Tensor]:
        up, down = (stack.dequantize() for stack in layer(given[0].device).children())
        up = torch.cat([up[:, 0::2], up[:, 1::2]], 1)
        x, index, shares = (each.flatten(0, 1) for each in given[:3])
        return list(_looped(x, index, shares, up, down).view(given[0].shape))

    def copy(*given: Tensor) -> Tensor:
        """It moves as many bytes as the chosen experts have."""
        return given[3].clone()

    candidates = {OURS: Candidate(ours, reference, compiles=True), "copy": Candidate(copy, copy)}
    return Case(f"{format}, {sizes[0]} tokens", inputs, candidates, repeats=_STEPS)


def _training_goals(rows: list[Row]) -> list[Goal]:
    bounds = {training_case(_SMALL_EXPERTS).name: 1.35, training_case(_MIXTRAL).name: 1.15}
    return [
        Goal(f"{row.case}: speed over compiled", row.ratio("compiled", OURS), ">=", bounds[row.case]) for row in rows
    ]


def _memory_goals(rows: list[Row]) -> list[Goal]:
    return [Goal("memory as a share of compiled", over(rows, max, OURS, "compiled"), "<=", 0.7)]


def _decoding_goals(rows: list[Row]) -> list[Goal]:
    return [Goal("least share of a copy's bandwidth", over(rows, min, "copy", OURS), ">=", 0.65)]
