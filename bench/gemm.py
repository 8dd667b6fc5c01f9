"""Matmuls against cuBLAS, Triton and TileLang, with the goal for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from bench import measuring
from bench.cases import OURS, Candidate, Case, Goal, Row, Section, label, least_speed, mean_speed, over, random_inputs
from bench.rivals import example_programs, shipped_operators, triton_matmul_relu

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
RIVALS = ("torch", "cublaslt", "triton", "tilelang")

_SHAPES = [*((size,) * 3 for size in (1024, 2048, 4096, 8192)), (2048, 14336, 4096), (2048, 4096, 14336)]
_SKINNY = [(m, n, 4096) for n in (4096, 14336) for m in (1, 16, 128)]
_ROTATED_BYTES = 300 * 2**20  # several times any L2 cache

# Rows, columns, stages and warps; and the arguments of `relu_gemm` after its tensors.
TRITON_CONFIGURATIONS = [(128, 256, 4, 8), (128, 256, 3, 8), (256, 128, 4, 8), (128, 128, 5, 4), (64, 128, 6, 4)]
_TILELANG_CONFIGURATIONS = [(128, 256, 64, 4, 256), (128, 128, 64, 3, 128)]


def sections(dtypes: Sequence[str]) -> list[Section]:
    matmuls = [matmul_relu_case(shape, dtype) for dtype in dtypes for shape in _SHAPES]
    skinny = [skinny_case(shape, dtype) for dtype in dtypes for shape in _SKINNY]
    training = [training_case((8192, 4096, 4096), dtype) for dtype in dtypes]
    return [
        Section("matmul_relu", matmuls, measuring.device_time, _matmul_relu_goals),
        Section("linear", skinny, measuring.device_time, _skinny_goals),
        Section("gelu", training, measuring.device_time, _speed_goal("torch", 1.0)),
        Section("relu_gemm", [example_case((4096,) * 3)], measuring.device_time, _speed_goal("tilelang", 1.25)),
        Section("first_call", [example_case((4096,) * 3)], measuring.first_call, _first_call_goals),
        Section("host", [host_case()], partial(measuring.wall_time, calls=200), _host_goals),
        Section("memory", memory_cases(), measuring.peak_memory, _memory_goals),
        Section("cpu", [cpu_case(1024)], partial(measuring.wall_time, calls=3), _speed_goal("torch", 0.6), "cpu"),
    ]


def _relu_matmul(a: torch.Tensor, b: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return torch.relu(a @ b)


def _gelu_layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight, bias))


def _our_gelu_layer(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
    return shipped_operators().linear(x, weight, bias, "gelu")


def _example(compiler: str, *tiles: int) -> Candidate:
    return Candidate(lambda a, b, *_: example_programs(compiler).relu_gemm(a, b, *tiles), _relu_matmul, compiles=True)


def _our_matmul_relu() -> Candidate:
    return Candidate(lambda a, b, *_: shipped_operators().matmul_relu(a, b), _relu_matmul, compiles=True)


def _triton(configuration: tuple[int, int, int, int]) -> Candidate:
    return Candidate(lambda a, b, _: triton_matmul_relu(a, b, configuration), _relu_matmul, compiles=True)


def _plain_matmul(a: torch.Tensor, b: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b)


def matmul_relu_case(shape: tuple[int, ...], dtype: str) -> Case:
    m, n, k = shape

    def inputs(device: str) -> list[torch.Tensor]:
        # cuBLASLt's fused ReLU is reached only with a bias.
        return [
            *random_inputs(DTYPES[dtype], (m, k), (k, n))(device),
            torch.zeros(n, dtype=DTYPES[dtype], device=device),
        ]

    candidates = {
        OURS: _our_matmul_relu(),
        "torch": Candidate(_plain_matmul, _plain_matmul),
        "cublaslt": Candidate(lambda a, b, zeros: torch._addmm_activation(zeros, a, b), _relu_matmul),
        **{f"triton/{label(tiles)}": _triton(tiles) for tiles in TRITON_CONFIGURATIONS},
    }
    if dtype == "fp16":  # the example's source says so
        candidates |= {f"tilelang/{label(tiles)}": _example("tilelang", *tiles) for tiles in _TILELANG_CONFIGURATIONS}
    return Case(label(shape, dtype), inputs, candidates, 2 * m * n * k)


def skinny_case(shape: tuple[int, ...], dtype: str, rotated_bytes: int = _ROTATED_BYTES) -> Case:
    """A call goes through enough weights to push each out of L2 before its next use."""
    m, n, k = shape
    copies = -(-rotated_bytes // (2 * n * k))

    def theirs(x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
        return [F.linear(x, weight) for weight in weights]

    def ours(x: torch.Tensor, *weights: torch.Tensor) -> list[torch.Tensor]:
        return [shipped_operators().linear(x, weight) for weight in weights]

    candidates = {OURS: Candidate(ours, theirs, compiles=True), "torch": Candidate(theirs, theirs)}
    return Case(
        label(shape, dtype), random_inputs(DTYPES[dtype], (m, k), *[(n, k)] * copies), candidates, repeats=copies
    )


def training_case(shape: tuple[int, ...], dtype: str) -> Case:
    m, n, k = shape

    def inputs(device: str) -> list[torch.Tensor]:
        x, weight, bias, gradient = random_inputs(DTYPES[dtype], (m, k), (n, k), (n,), (m, n), trained=3)(device)
        weight.detach().mul_(k**-0.5)  # keeps the pre-activation where GELU bends
        return [x, weight, bias, gradient]

    def step(layer: Callable[..., Any], *tensors: torch.Tensor) -> list[torch.Tensor]:
        *trained, gradient = tensors
        output = layer(*trained)
        return [output.detach(), *torch.autograd.grad(output, trained, gradient)]

    theirs = partial(step, _gelu_layer)
    ours = Candidate(partial(step, _our_gelu_layer), theirs, compiles=True)
    return Case(label(shape, dtype), inputs, {OURS: ours, "torch": Candidate(theirs, theirs)}, 6 * m * n * k)


def example_case(shape: tuple[int, ...]) -> Case:
    """`relu_gemm` as it is written, with its default tile."""
    m, n, k = shape
    candidates = {OURS: _example("tile_dsl"), "tilelang": _example("tilelang")}
    return Case(label(shape, "fp16"), random_inputs(torch.float16, (m, k), (k, n)), candidates, 2 * m * n * k)


def host_case() -> Case:
    """So small that the GPU keeps up. Every candidate is behind one Python call, as in a model's `forward`."""
    candidates = {
        "kernel": Candidate(lambda a, b: example_programs("tile_dsl").relu_gemm(a, b), _relu_matmul, compiles=True),
        "matmul_relu": Candidate(lambda a, b: shipped_operators().matmul_relu(a, b), _relu_matmul, compiles=True),
        "linear": Candidate(lambda a, b: shipped_operators().linear(a, b), F.linear, compiles=True),
        "torch": Candidate(lambda a, b: torch.mm(a, b), torch.mm),
        "tilelang": _example("tilelang"),
    }
    return Case("128x128x128 fp16", random_inputs(torch.float16, (128, 128), (128, 128)), candidates)


def memory_cases() -> list[Case]:
    size = 4096
    square = (size, size)
    gelu = {OURS: Candidate(_our_gelu_layer, _gelu_layer, compiles=True), "torch": Candidate(_gelu_layer, _gelu_layer)}
    relu = {OURS: _our_matmul_relu(), "torch": Candidate(_relu_matmul, _relu_matmul)}
    return [
        Case("matmul_relu", random_inputs(torch.bfloat16, square, square), relu),
        Case("matmul_relu, gradient", random_inputs(torch.bfloat16, square, square, trained=2), relu),
        Case("gelu", random_inputs(torch.bfloat16, square, square, (size,)), gelu),
        Case("gelu, gradient", random_inputs(torch.bfloat16, square, square, (size,), trained=3), gelu),
        Case("gelu, 16 rows", random_inputs(torch.bfloat16, (16, size), square, (size,)), gelu),
    ]


def cpu_case(size: int) -> Case:
    ours = Candidate(lambda a, b: shipped_operators().matmul(a, b), torch.mm, compiles=True)
    inputs = random_inputs(torch.float32, (size, size), (size, size))
    return Case(label((size,) * 3, "fp32"), inputs, {OURS: ours, "torch": Candidate(torch.mm, torch.mm)}, 2 * size**3)


def _speed_goal(rival: str, bound: float) -> Callable[[list[Row]], list[Goal]]:
    return lambda rows: [least_speed(rows, rival, bound)]


def _matmul_relu_goals(rows: list[Row]) -> list[Goal]:
    return [least_speed(rows, "torch", 0.96), mean_speed(rows, "cublaslt", 1.0)]


def _skinny_goals(rows: list[Row]) -> list[Goal]:
    return [mean_speed(rows, "torch", 0.95)]


def _first_call_goals(rows: list[Row]) -> list[Goal]:
    ours = [row.values[OURS] for row in rows if OURS in row.values]
    return [
        Goal("cold time over tilelang", over(rows[:1], max, OURS, "tilelang"), "<=", 1 / 3),
        Goal("cached time over cold", ours[1] / ours[0] if len(ours) == 2 else None, "<=", 0.1),
    ]


def _host_goals(rows: list[Row]) -> list[Goal]:
    bounds = {"kernel": 1.0, "matmul_relu": 1.25, "linear": 1.25}
    return [Goal(f"{name} time over torch", over(rows, max, name, "torch"), "<=", bounds[name]) for name in bounds]


def _memory_goals(rows: list[Row]) -> list[Goal]:
    """Few rows may be split along K, with a workspace; that case is reported without a goal."""
    bounds = {"matmul_relu": 1.0, "matmul_relu, gradient": 1.0, "gelu": 1.0, "gelu, gradient": 2.0}
    ratios = {row.case: row.ratio(OURS, "output") for row in rows}
    return [Goal(f"{case}: peak over output", ratios.get(case), "<=", bound) for case, bound in bounds.items()]
