"""Runs the kernels on real tensors. What depends only on shapes and strides is worked out once."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

import tile_dsl
from tile_dsl.library import target_override
from tile_dsl.targets import Machine
from tile_ops.kernels.activation_gradient import TILE_COLUMNS, TILE_ROWS, fused_activation_gradient
from tile_ops.kernels.activations import ACTIVATIONS
from tile_ops.kernels.gemm import fused_gemm
from tile_ops.ops import tiling, tuning
from tile_ops.ops.compiling import Launch, compiled, present
from tile_ops.ops.gemm.arguments import Shape, Signature, check, check_kind, result_shape
from tile_ops.ops.gemm.operands import UNIT, Axis, Matrices, Operand, Preparation, fold_batch, is_shared, operand
from tile_ops.ops.gemm.problem import LINE_BYTES, VECTOR_BYTES, Problem, Storage
from tile_ops.ops.machine import machine_for, machine_of

Tensor = torch.Tensor

_MOST_PLANS = 4096
_BLOCKS_PER_SM = 8  # of a memory-bound kernel


class _Plan(NamedTuple):
    """`launch` is None for an empty result. `shape` is None where the kernel's result has it already."""

    launch: Launch | None
    prepare_a: Preparation | None
    prepare_b: Preparation | None
    scalars: tuple[int, ...]
    shape: Shape | None


@tuning.searchable
def gemm(
    signature: Signature,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: str,
    keep_preactivation: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """The result, and after it the pre-activation if that is kept. With a `residual`, all three are matrices."""
    launch, prepare_a, prepare_b, scalars, shape = _plan(
        signature,
        a.shape,
        a.stride(),
        b.shape,
        b.stride(),
        a.dtype,
        a.device,
        bias is not None,
        None if residual is None else residual.dtype,
        activation,
        keep_preactivation,
        target_override(),
        a.data_ptr() % VECTOR_BYTES,
        b.data_ptr() % VECTOR_BYTES,
        a.dtype is torch.float32 and _allows_tf32(a),
    )
    if launch is None:
        return [a.new_empty(check(signature, a, b, bias, activation)) for _ in range(2 if keep_preactivation else 1)]
    left, right = prepare_a(a) if prepare_a else a, prepare_b(b) if prepare_b else b
    try:
        results = launch(left, right, *present(bias, residual), *scalars)
    except tile_dsl.TileError:
        # The launcher compares dtypes and devices at no cost, but it knows the arguments by the kernel's names.
        try:
            check(signature, a, b, bias, activation)
        except tile_dsl.TileError as named:
            raise named from None
        raise
    if shape is not None:
        for result in results:
            result.resize_(shape)  # not a view, which autograd would not let the caller change in place
    return results


def activation_backward(
    gradient: Tensor, kept: Tensor | None, activation: str, sum_rows: bool
) -> tuple[Tensor, Tensor]:
    """The gradient before the activation, and its sum over all axes but the last. One that is not wanted is empty."""
    pulls, columns = kept is not None, math.prod(gradient.shape[-1:])
    if gradient.numel() == 0:
        return gradient.new_empty(gradient.shape if pulls else 0), gradient.new_zeros(columns if sum_rows else 0)
    rows = gradient.reshape(-1, columns)
    launch, chunks = _pulling(rows.shape, rows.dtype, pulls, activation, sum_rows, machine_of(rows))
    results = launch(rows, chunks) if kept is None else launch(rows, kept.reshape(rows.shape), chunks)
    pulled = results[0].resize_(gradient.shape) if pulls else gradient.new_empty(0)
    return pulled, results[-1] if sum_rows else gradient.new_empty(0)


@lru_cache(maxsize=_MOST_PLANS)
def _pulling(
    shape: Shape, dtype: torch.dtype, pulls: bool, activation: str, sum_rows: bool, machine: Machine
) -> tuple[Launch, int]:
    rows, columns = tile_dsl.cdiv(shape[0], TILE_ROWS), tile_dsl.cdiv(shape[1], TILE_COLUMNS)
    kinds = (2, dtype), (2, dtype) if pulls else None
    launch = compiled(fused_activation_gradient, kinds, 1, activation=ACTIVATIONS[activation], sum_columns=sum_rows)
    return launch, min(rows, tile_dsl.cdiv(machine.sms * _BLOCKS_PER_SM, columns))


def _allows_tf32(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda or target_override()) and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _storage(operand: Operand, is_k_major: bool, offset: int, dtype: torch.dtype) -> Storage:
    return Storage(is_k_major, math.gcd(0 if operand.is_copy else offset, operand.pitch * dtype.itemsize, LINE_BYTES))


@lru_cache(maxsize=_MOST_PLANS)
def _plan(
    signature: Signature,
    a_shape: Shape,
    a_strides: Shape,
    b_shape: Shape,
    b_strides: Shape,
    dtype: torch.dtype,
    device: torch.device,
    has_bias: bool,
    residual_dtype: torch.dtype | None,
    activation: str,
    keep_preactivation: bool,
    target: bytes | None,  # only a key: the tiling depends on it
    a_offset: int,  # past an aligned address
    b_offset: int,
    allows_tf32: bool,
) -> _Plan:
    check_kind(signature, dtype, activation)
    shape = result_shape(signature, a_shape, b_shape)
    if 0 in shape:
        return _Plan(None, None, None, (), shape)
    a_axes, b_axes = tuple(map(Axis, a_shape, a_strides)), tuple(map(Axis, b_shape, b_strides))
    a = Matrices(a_axes[:-2], *(UNIT, *a_axes)[-2:])
    b = Matrices(
        b_axes[:-2], *(b_axes[::-1] if signature.is_linear else b_axes[-2:] if b_axes[1:] else (*b_axes, UNIT))
    )
    batch = shape[: max(len(a.batch), len(b.batch))]
    count = math.prod(batch)
    if is_shared(b) and math.prod(a_shape[:-2]) == count and (folded := fold_batch(a)):
        a, batch, count = folded, (), 1
    batched_b = not is_shared(b)
    left = operand(a_axes, a, batch, batched=count > 1 and not (batched_b and is_shared(a)))
    right = operand(b_axes, b, batch, batched=batched_b)

    m, n = a.rows.size, b.columns.size
    storages = _storage(left, not left.transposed, a_offset, dtype), _storage(right, right.transposed, b_offset, dtype)
    is_long = activation not in ("none", "relu") or residual_dtype is not None
    problem = Problem(count, m, n, a.columns.size, dtype.itemsize, *storages, allows_tf32, is_long)
    kind = dtype, left.batched, right.batched, left.transposed, right.transposed, activation, keep_preactivation
    machine = machine_for(device)
    packed_a, packed_b = tiling.repacked(problem, machine)
    left = left.repacked(packed_a.is_k_major != problem.a.is_k_major) if packed_a else left
    right = right.repacked(packed_b.is_k_major != problem.b.is_k_major) if packed_b else right
    problem = problem._replace(a=packed_a or problem.a, b=packed_b or problem.b)
    sizes = map(tuning.rounded, (count, m, n, problem.k))
    key = tuning.Key("matmul", device, (*sizes, *kind, *["tf32"] * (allows_tf32 and machine.has_producer)))
    chosen = tiling.choose(problem, machine, key)
    added = (1, dtype) if has_bias else None, residual_dtype and (2, residual_dtype)
    launch = compiled(
        fused_gemm,
        (*((3 if each.batched else 2, dtype) for each in (left, right)), *added),
        scalars=4,
        tile=chosen.tile,
        transposed=(left.transposed, right.transposed),
        activation=ACTIVATIONS[activation],
        keep_preactivation=keep_preactivation,
    )
    produced = (count, m, n) if count > 1 else (m, n)
    return _Plan(
        launch,
        left.prepare,
        right.prepare,
        (chosen.workers, *problem.stream(chosen)),
        None if shape == produced else shape,
    )


tuning.on_change(_plan.cache_clear)
