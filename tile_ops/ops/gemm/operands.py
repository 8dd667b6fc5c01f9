"""Reads a tensor of any rank and strides as the matrix, or batch of matrices, that the kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tile_ops.kernels.repack import repack, repack_transposed
from tile_ops.ops.compiling import compiled
from tile_ops.ops.gemm.arguments import Shape

Preparation = Callable[[torch.Tensor], torch.Tensor]


class Axis(NamedTuple):
    size: int
    stride: int


class Matrices(NamedTuple):
    """A tensor's axes by their part in a matmul."""

    batch: tuple[Axis, ...]
    rows: Axis
    columns: Axis


class Operand(NamedTuple):
    """`prepare` gives the tensor to launch with: (rows, columns) or the transpose, after the batch if there is one."""

    prepare: Preparation | None
    batched: bool
    transposed: bool
    pitch: int  # every row starts a multiple of this many elements after the first; 0 if there is only one
    is_copy: bool = False

    def repacked(self, transposes: bool) -> Operand:
        """The same in scratch, where its rows are aligned."""
        prepare, batched = self.prepare, self.batched

        def in_scratch(tensor: torch.Tensor) -> torch.Tensor:
            tensor = prepare(tensor) if prepare else tensor
            packed = aligned_rows(tensor if batched else tensor[None], transposes)
            return packed[slice(None) if batched else 0, :, : tensor.shape[-1 - transposes]]

        return Operand(in_scratch, batched, self.transposed != transposes, 0, is_copy=True)


def aligned_rows(matrices: torch.Tensor, transposes: bool = False) -> torch.Tensor:
    """A copy of a batch of matrices, or of their transposes, whose rows are padded with zeros."""
    return compiled(repack_transposed if transposes else repack, ((3, matrices.dtype),), 0)(matrices)[0]


UNIT = Axis(1, 1)


def merge(axes: Sequence[Axis]) -> Axis | None:
    """The one axis that runs through all of `axes` in order, if there is one."""
    merged = UNIT
    for axis in reversed(axes):
        if merged.size == 1:
            merged = axis
        elif axis.size == 1 or axis.stride == merged.size * merged.stride:
            merged = Axis(axis.size * merged.size, merged.stride)
        else:
            return None
    return merged


def is_shared(matrices: Matrices) -> bool:
    """Whether the whole batch is one matrix."""
    return all(axis.size == 1 or axis.stride == 0 for axis in matrices.batch)


def fold_batch(matrices: Matrices) -> Matrices | None:
    """The batch as further rows of one matrix, if that needs no copy."""
    rows = merge((*matrices.batch, matrices.rows))
    if rows is None or _is_transposed(rows, matrices.columns) is None:
        return None
    return Matrices((), rows, matrices.columns)


def operand(given: Sequence[Axis], matrices: Matrices, batch: Shape, batched: bool) -> Operand:
    """Copies only if neither matrix axis has stride 1, or the broadcast batch is not evenly spaced."""
    rows, columns = matrices.rows, matrices.columns
    pairs = zip(batch, (UNIT,) * (len(batch) - len(matrices.batch)) + matrices.batch, strict=True) if batched else ()
    leading = [Axis(size, axis.stride if axis.size > 1 else 0) for size, axis in pairs]
    merged, transposed = merge(leading), _is_transposed(rows, columns)
    outer, inner = (columns, rows) if transposed else (rows, columns)

    if merged is None or transposed is None or (batched and merged.stride == 0):
        sizes, strides = zip(*leading, outer, inner, strict=True)
        shape = (math.prod(batch), outer.size, inner.size) if batched else (outer.size, inner.size)

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.as_strided(sizes, strides).contiguous().view(shape)

        return Operand(copied, batched, bool(transposed), inner.size * (math.prod(shape[:-1]) > 1), is_copy=True)

    axes = (merged, outer, Axis(inner.size, 1)) if batched else (outer, Axis(inner.size, 1))
    pitch = math.gcd(*(axis.stride for axis in axes[:-1] if axis.size > 1))
    if tuple(given) == axes:
        return Operand(None, batched, transposed, pitch)
    sizes, strides = zip(*axes, strict=True)
    return Operand(lambda tensor: tensor.as_strided(sizes, strides), batched, transposed, pitch)


def _is_transposed(rows: Axis, columns: Axis) -> bool | None:
    """Which way round the matrix has runs of adjacent elements; None if neither."""
    if any(axis.size == 0 or (axis.size > 1 and axis.stride == 0) for axis in (rows, columns)):
        return None
    if columns.size > 1 and columns.stride == 1:
        return False
    if rows.size > 1 and rows.stride == 1:
        return True
    return False if columns.size == 1 else True if rows.size == 1 else None
