"""Quantised layers against bfloat16, torch's int4 kernel and TileLang; FP8 matmuls against `torch._scaled_mm`."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from bench import measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section
from bench.rivals import example_programs, shipped_operators

Tensor = torch.Tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
RIVALS = ("dense", "torch", "tilelang")

_ROTATED_BYTES = 200 * 2**20  # several times any L2 cache
_GROUP = 128

# Format, M, N and K, and the least speed as a multiple of the dense layer's.
_INT4_GOALS = {
    **{("int4", m, 28672, 8192): least for m, least in ((1, 3.0), (16, 3.0), (64, 2.0), (256, 0.85), (4096, 0.85))},
    **{("int4", m, size, size): least for size, least in ((8192, 2.4), (4096, 1.5)) for m in (1, 16)},
}
_FORMAT_GOALS = {
    (format, 16, 28672, 8192): least for format, least in (("nf4", 2.2), ("mxfp4", 2.2), ("int8", 1.7), ("fp8", 1.7))
}
_SCALINGS = ("tensor", "tensor fast", "row", "row fast", "block")


def sections(dtypes: Sequence[str]) -> list[Section]:
    def layers(name: str, goals: dict[tuple[str, int, int, int], float]) -> Section:
        cases = [layer_case(*work, dtype) for dtype in dtypes for work in goals]
        bounds = {_label(*work, dtype): least for dtype in dtypes for work, least in goals.items()}
        return Section(name, cases, measuring.device_time, partial(_layer_goals, bounds))

    matmuls = [scaled_case(size, scaling) for size in (4096, 8192) for scaling in _SCALINGS]
    memory = [memory_case(m, 8192, 8192) for m in (1, 256)]
    return [
        layers("int4", _INT4_GOALS),
        layers("formats", _FORMAT_GOALS),
        Section("int4_gemm", [example_case(16, 8192, 8192)], measuring.device_time, _example_goals),
        Section("scaled_mm", matmuls, measuring.device_time, _scaled_goals),
        Section("memory", memory, _resident_and_peak, _memory_goals),
    ]


def _label(format: str, m: int, n: int, k: int, dtype: str) -> str:
    return f"{format} {m}x{n}x{k} {dtype}"


def _quantized(weight: Tensor, format: str) -> Any:
    layer = importlib.import_module("tile_ops.nn.quant_linear").QuantLinear
    return layer.from_weight(weight, None, format, _GROUP)


class _Weights:
    """One weight in each rival's form, with copies enough that a pass through them empties the L2 cache."""

    def __init__(self, format: str, n: int, k: int, dtype: torch.dtype, device: torch.device, copies: int) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self.layer = _quantized(torch.randn(n, k, dtype=dtype, device=device, generator=generator) / 16, format)
        self.dense, self.copies = self.layer.dequantize(), copies
        self.made: dict[str, list[Any]] = {}

    def of(self, rival: str) -> list[Any]:
        if rival not in self.made:
            first = {OURS: lambda: self.layer, "dense": lambda: self.dense, "torch": self._for_torch}[rival]()
            self.made[rival] = [first, *(copy.deepcopy(first) for _ in range(self.copies - 1))]
        return self.made[rival]

    def _for_torch(self) -> tuple[Tensor, Tensor]:
        """Its kernel takes the high nibble first, and computes (code - 8) * scale + offset."""
        state = self.layer.state_dict()
        codes, scales = state["codes"], state["scales"].float()
        pairs = torch.stack([scales, (8 - state["zeros"].float()) * scales], -1).transpose(0, 1)
        return torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8), pairs.to(self.dense.dtype).contiguous()


_weights = lru_cache(maxsize=1)(_Weights)


def layer_case(format: str, m: int, n: int, k: int, dtype: str, rotated_bytes: int = _ROTATED_BYTES) -> Case:
    copies = -(-rotated_bytes // (n * k // 2))
    matmuls: dict[str, Callable[[Tensor, Any], Tensor]] = {OURS: lambda x, layer: layer(x), "dense": F.linear}
    if format == "int4" and dtype == "bf16" and m <= 64:  # it takes only bfloat16, and milliseconds beyond that size
        matmuls["torch"] = lambda x, packed: torch._weight_int4pack_mm(x, packed[0], _GROUP, packed[1])

    def weights(x: Tensor) -> _Weights:
        return _weights(format, n, k, DTYPES[dtype], x.device, copies)

    def rotate(rival: str, x: Tensor) -> list[Tensor]:
        return [matmuls[rival](x, weight) for weight in weights(x).of(rival)]

    def reference(x: Tensor) -> list[Tensor]:
        return [F.linear(x, weights(x).dense.float())] * copies

    return Case(
        _label(format, m, n, k, dtype),
        lambda device: [torch.randn(m, k, dtype=DTYPES[dtype], device=device)],
        {rival: Candidate(partial(rotate, rival), reference, compiles=rival == OURS) for rival in matmuls},
        repeats=copies,
    )


def example_case(m: int, n: int, k: int, rotated_bytes: int = _ROTATED_BYTES) -> Case:
    copies = -(-rotated_bytes // (n * k // 2))

    def inputs(device: str) -> list[Tensor]:
        codes = torch.randint(0, 256, (copies, n, k // 2), dtype=torch.uint8, device=device)
        scales = torch.rand(n, k // _GROUP, dtype=torch.float16, device=device) / 16
        return [torch.randn(m, k, dtype=torch.float16, device=device), codes, scales]

    def rotate(compiler: str, x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
        return [example_programs(compiler).int4_gemm(x, each, scales) for each in codes]

    def reference(x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
        levels = (torch.stack([each % 16, each // 16], -1).flatten(1).float() - 8 for each in codes)
        return [x @ (each * scales.repeat_interleave(_GROUP, 1)).T for each in levels]

    compilers = {OURS: "tile_dsl", "tilelang": "tilelang"}
    candidates = {name: Candidate(partial(rotate, each), reference, compiles=True) for name, each in compilers.items()}
    return Case(f"{m}x{n}x{k}", inputs, candidates, repeats=copies)


def scaled_case(size: int, scaling: str) -> Case:
    """Beside block scales stands torch's matmul with one scale for each tensor."""
    granularity, fast = scaling.split()[0], scaling.endswith("fast")
    blocks = size // _GROUP
    shapes = {"tensor": [(1, 1)] * 2, "row": [(size, 1), (1, size)], "block": [(size, blocks), (blocks, blocks)]}

    def inputs(device: str) -> list[Tensor]:
        """The first only says what dtype results have."""
        a, b = (torch.randn(size, size, device=device).to(torch.float8_e4m3fn) for _ in range(2))
        scales = [torch.rand(shape, device=device) + 0.5 for shape in shapes[granularity]]
        return [torch.empty(0, dtype=torch.bfloat16, device=device), a, b.T, *scales, torch.ones((), device=device)]

    def ours(_: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, one: Tensor) -> Any:
        return shipped_operators().scaled_mm(a, b, scale_a, scale_b, use_fast_accum=fast)

    def theirs(_: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, one: Tensor) -> Tensor:
        scales = (one, one) if granularity == "block" else (scale_a, scale_b)
        return torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16, use_fast_accum=fast)

    def scaled(matrix: Tensor, scale: Tensor) -> Tensor:
        return matrix * scale.repeat_interleave(size // scale.shape[0], 0).repeat_interleave(size // scale.shape[1], 1)

    def reference(_: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, one: Tensor) -> Tensor:
        return scaled(a, scale_a) @ scaled(b, scale_b)

    their_reference = (lambda _, a, b, *scales: a @ b) if granularity == "block" else reference
    candidates = {OURS: Candidate(ours, reference, compiles=True), "torch": Candidate(theirs, their_reference)}
    return Case(f"{size}x{size}x{size} {scaling}", inputs, candidates, 2 * size**3)


def memory_case(m: int, n: int, k: int) -> Case:
    def inputs(device: str) -> list[Tensor]:
        return [torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n)]

    def ours(x: Tensor, weight: Tensor) -> Any:
        return _quantized(weight, "int4")(x)

    return Case(_label("int4", m, n, k, "bf16"), inputs, {OURS: Candidate(ours, F.linear, compiles=True)})


def _resident_and_peak(case: Case, device: str) -> Iterator[Row]:
    """What a layer holds after a call, beside its state dict; and the most that a call adds, beside a dense weight."""

    def held(which: str = "current") -> float:
        return float(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]) / 2**20

    x, weight = case.inputs(device)
    before = held()
    layer = _quantized(weight, "int4")
    layer(x)
    resident = held() - before
    torch.cuda.reset_peak_memory_stats()
    layer(x)
    peak = held("peak") - before - resident
    packed = sum(tensor.nbytes for tensor in layer.state_dict().values()) / 2**20
    yield Row(f"{case.name} resident", "MiB", values={OURS: resident, "packed": packed})
    yield Row(f"{case.name} forward", "MiB", values={OURS: peak, "dense": weight.nbytes / 2**20})


def _layer_goals(bounds: dict[str, float], rows: list[Row]) -> list[Goal]:
    goals = [Goal(f"{row.case}, over dense", row.ratio("dense", OURS), ">=", bounds[row.case]) for row in rows]
    ratios = [ratio for row in rows if (ratio := row.ratio("torch", OURS))]
    return [*goals, Goal("least over torch's int4", min(ratios), ">=", 1.0)] if ratios else goals


def _example_goals(rows: list[Row]) -> list[Goal]:
    return [Goal(f"{row.case}, over tilelang", row.ratio("tilelang", OURS), ">=", 1.0) for row in rows]


def _scaled_goals(rows: list[Row]) -> list[Goal]:
    return [
        Goal(f"{row.case}, over torch", row.ratio("torch", OURS), ">=", 0.8 if "block" in row.case else 0.95)
        for row in rows
    ]


def _memory_goals(rows: list[Row]) -> list[Goal]:
    bounds = {"packed": 1.01, "dense": 0.25}
    return [
        Goal(f"{row.case}, as a share of {name}", row.ratio(OURS, name), "<=", bound)
        for row in rows
        for name, bound in bounds.items()
        if name in row.values
    ]
