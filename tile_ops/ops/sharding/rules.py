"""How each operator may be split along one axis of a device mesh. DTensor picks the way that moves the least data.

`tile_dsl.library.register_sharding` says what a rule takes and yields.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from tile_dsl.library import register_sharding
from tile_ops.ops.attention.arguments import Call, refuse

Way = tuple[Sequence[Placement], Sequence[Placement]]
Rule = Callable[..., Iterator[Way]]

_WHOLE, _SUM = Replicate(), Partial()
_BATCH, _HEADS = 0, 1


def _rule_for(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in names:
            register_sharding(getattr(torch.ops.tile, name).default, rule)
        return rule

    return register


def _along(tensor: Any, axis: int, otherwise: Placement = _WHOLE) -> Placement:
    """The split along an axis counted from the end, unless the tensor is broadcast along that."""
    has_axis = tensor is not None and tensor.ndim >= -axis and tensor.shape[axis] != 1
    return Shard(tensor.ndim + axis) if has_axis else otherwise


def _row_splits(tensor: Any) -> list[Placement]:
    return [Shard(axis) for axis in range(tensor.ndim - 1)]


@_rule_for("linear", "_linear_with_preactivation")
def _linear(x: Any, weight: Any, bias: Any, activation: str) -> Iterator[Way]:
    features = Shard(x.ndim - 1)
    yield from (([rows, rows], [rows]) for rows in _row_splits(x))
    yield [features, features], [_WHOLE, Shard(0), Shard(0)]
    if activation == "none":
        yield [_SUM, _SUM], [features, Shard(1), _SUM]


@_rule_for("matmul_relu")
def _matmul_of_whole_sums(a: Any, b: Any) -> Iterator[Way]:
    batch = max(a.ndim, b.ndim, 2) - 2
    for axis in range(batch):
        splits = [_along(operand, axis - batch - 2) for operand in (a, b)]
        if splits != [_WHOLE, _WHOLE]:
            yield [Shard(axis)], splits
    if a.ndim > 1:
        yield [Shard(batch)], [Shard(a.ndim - 2)]
    if b.ndim > 1:
        yield [Shard(batch + (a.ndim > 1))], [_WHOLE, Shard(b.ndim - 1)]


@_rule_for("matmul")
def _matmul(a: Any, b: Any) -> Iterator[Way]:
    yield from _matmul_of_whole_sums(a, b)
    yield [_SUM], [Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))]


@_rule_for("_activation_backward")
def _activation_backward(gradient: Any, kept: Any, activation: str, sum_rows: bool) -> Iterator[Way]:
    for axis in range(gradient.ndim):
        split, sums = Shard(axis), Shard(0) if axis == gradient.ndim - 1 else _SUM
        yield [_WHOLE if kept is None else split, sums if sum_rows else _WHOLE], [split, split]


def _attention_splits(call: Any) -> Iterator[tuple[int, list[Placement]]]:
    """Each axis that may be split, with the placements of the call's leading tensors."""
    if call.dropout > 0:
        remedy = "pass `.to_local()` of each, and seed the processes differently"
        raise refuse("dropout on DTensors would drop the same weights in every shard", remedy)
    if call.sinks is not None:
        raise refuse("`sinks` are not supported on DTensors", "pass `.to_local()` of each")
    heads, key_heads = call.query.shape[_HEADS], call.key.shape[_HEADS]
    keeps_groups = heads == key_heads or key_heads % call.query.mesh.size() == 0
    for axis, is_allowed in ((_BATCH, call.query_starts is None), (_HEADS, keeps_groups)):
        if is_allowed:
            yield axis, [*[Shard(axis)] * 3, _along(call.mask, axis - 4), _along(call.slopes, axis - 2)]


@_rule_for("attention", "_attention_with_remainder")
def _attention(*given: Any) -> Iterator[Way]:
    return (([Shard(axis)] * 3, arguments) for axis, arguments in _attention_splits(Call(*given)))


@_rule_for("_attention_backward")
def _attention_backward(*given: Any) -> Iterator[Way]:
    trains_mask, call = given[5], Call(*given[6:])
    for axis, arguments in _attention_splits(call):
        split = Shard(axis)
        for_mask = _WHOLE if not trains_mask else _SUM if arguments[3] == _WHOLE else split
        yield [split, split, split, for_mask], [*[split] * 5, _WHOLE, *arguments]


@_rule_for("rms_norm", "layer_norm", "softmax")
def _on_rows(x: Any, *others: Any) -> Iterator[Way]:
    return (([rows], [rows]) for rows in _row_splits(x))


@_rule_for("add_rms_norm", "add_layer_norm", "_softmax_backward")
def _on_pairs_of_rows(x: Any, *others: Any) -> Iterator[Way]:
    return (([rows, rows], [rows, rows]) for rows in _row_splits(x))


@_rule_for("_norm_backward")
def _norm_backward(gradient: Any, *others: Any) -> Iterator[Way]:
    sums = [_WHOLE if dtype is None else _SUM for dtype in others[-2:]]
    return (([rows, *sums], [rows] * 3) for rows in _row_splits(gradient))
