"""Defines `mix_experts`: each token goes through the MLPs that its router chose, whose results are added by shares."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tile_dsl import custom_op
from tile_ops.kernels.experts.gates import LAYOUTS, NAMES, Gate
from tile_ops.ops.experts import launch, stepwise
from tile_ops.ops.experts.grouped import INDEX_DTYPES, check_rows, check_weights, leading_sizes
from tile_ops.ops.experts.launch import Routing, Rows
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.rows import DTYPES, check_beside, refuse

Tensor = torch.Tensor

GATE_SCHEMA = 'str activation="silu", str gate="concatenated", float alpha=1., float? limit=None, float offset=0.'
_PARAMETERS = (
    "Tensor x, Tensor index, Tensor shares, Tensor up_weight, Tensor down_weight, Tensor? up_bias=None, "
    f"Tensor? down_bias=None, {GATE_SCHEMA}"
)
_ROUTING = ", ".join(f"Tensor {name}" for name in Routing._fields)
_TRAINED = "x", "shares", "up_weight", "down_weight", "up_bias", "down_bias"


def _run(keep: bool, *given: Any) -> list[Tensor]:
    return launch.mix(launch.grouped_gemm, given[:3], given[3:7], Gate(*given[7:]), keep)


def _is_empty(index: Tensor, up_weight: Tensor, down_weight: Tensor) -> bool:
    return 0 in (*index.shape, *up_weight.shape, *down_weight.shape)


def _experts(*given: Any) -> Tensor:
    _check(*given)
    return _reference(*given) if _is_empty(given[1], *given[3:5]) else _run(False, *given)[0]


def _reference(*given: Any) -> Tensor:
    x, index, shares, up_weight, down_weight, up_bias, down_bias, *settings = given
    gate = partial(stepwise.apply_gate, Gate(*settings))
    return stepwise.mix(x, index, shares, ((up_weight, up_bias), (down_weight, down_bias)), gate)


mix_experts_op = custom_op(
    _experts,
    name="mix_experts",
    schema=f"({_PARAMETERS}) -> Tensor",
    reference=_reference,
    autocast=dict.fromkeys(("x", "up_weight", "down_weight"), True),
    reserved=True,
    replay=True,
)
mix_experts_op.fake(lambda x, *rest: x.new_empty(_check(x, *rest)))


@mix_experts_op.forward
def _forward(needs_grad: set[str], **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
    result, projected, *routed = _experts_saving(*arguments.values())
    return result, {"projected": projected, **dict(zip(Routing._fields, routed, strict=True))}


@custom_op(schema=f"({_PARAMETERS}) -> Tensor[]", reserved=True, replay=True)
def _experts_saving(*given: Any) -> list[Tensor]:
    _check(*given)
    if _is_empty(given[1], *given[3:5]):
        return [each.zero_() for each in _fake_saving(*given)]
    return _run(True, *given)


@_experts_saving.fake
def _fake_saving(x: Tensor, index: Tensor, shares: Tensor, up_weight: Tensor, *rest: Any) -> list[Tensor]:
    shape, (count, columns, _), slots = _check(x, index, shares, up_weight, *rest), up_weight.shape, index.numel()
    shapes = (count,), (launch.table_rows(slots, count) + 1, 3), (slots,), (slots,), (slots,)
    return [x.new_empty(shape), x.new_empty(slots, columns), *(x.new_empty(each, dtype=torch.int32) for each in shapes)]


@mix_experts_op.backward
def _gradients(
    gradient: Tensor,
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: str,
    alpha: float,
    limit: float | None,
    offset: float,
    projected: Tensor,
    ends: Tensor,
    tiles: Tensor,
    pairs: Tensor,
    tokens: Tensor,
    slots: Tensor,
    needs_grad: set[str],
) -> dict[str, Tensor]:
    """The second projection's results are not kept: a share's gradient comes from that projection's input instead."""
    wanted = [name in needs_grad for name in _TRAINED]
    saved = x, index, shares, up_weight, down_weight, projected, ends, tiles, pairs, tokens, slots
    results = _experts_backward(gradient, *saved, wanted, activation, gate, alpha, limit, offset)
    found = dict(zip((name for name in _TRAINED if name in needs_grad), results, strict=True))
    if "shares" in found and down_bias is not None:
        through_bias = linear_op(gradient, down_bias.to(gradient.dtype))
        is_own = (index >= 0) & (index < through_bias.shape[1])
        found["shares"] = found["shares"] + through_bias.gather(1, torch.where(is_own, index, 0).long()) * is_own
    return found


@custom_op(
    schema="(Tensor gradient, Tensor x, Tensor index, Tensor shares, Tensor up_weight, Tensor down_weight, "
    f"Tensor projected, {_ROUTING}, bool[] wanted, {GATE_SCHEMA}) -> Tensor[]",
    reserved=True,
    replay=True,
)
def _experts_backward(*given: Any) -> list[Tensor]:
    """Those of `_TRAINED` that are wanted. Each temporary is dropped as soon as it has been used."""
    gradient, x, index, shares, up_weight, down_weight, projected = given[:7]
    if _is_empty(index, up_weight, down_weight):
        return [each.zero_() for each in _fake_backward(*given)]
    routed, wanted, gate = Routing(*given[7:12]), dict(zip(_TRAINED, given[12], strict=True)), Gate(*given[13:])
    count, tokens, ends = len(up_weight), routed.tokens, routed.ends
    rows = Rows(index.numel(), launch.height_for(index.numel(), count, x), routed.tiles)
    given_rows, given_tokens = launch.in_order(gradient, routed, rows.height)
    (unweighted,) = launch.grouped_gemm(given_rows, down_weight.mT, None, rows, given_tokens)
    inner, weighted, of_shares = launch.gate_gradient(unweighted, projected, shares, routed, gate)
    inner, found = inner.view(projected.shape), {"shares": of_shares.view(shares.shape)}
    del unweighted
    if wanted["down_weight"]:
        found["down_weight"] = launch.weight_gradient(down_weight, given_rows, weighted, given_tokens, None, ends)
    del weighted, given_rows
    if wanted["x"]:
        (by_slot,) = launch.grouped_gemm(inner, up_weight.mT, None, rows)
        found["x"] = launch.combine(by_slot, index, routed.slots, None, count)
        del by_slot
    if wanted["up_weight"]:
        x_rows, x_tokens = launch.in_order(x, routed, rows.height)
        found["up_weight"] = launch.weight_gradient(up_weight, inner, x_rows, None, x_tokens, ends)
    if wanted["up_bias"]:
        found["up_bias"] = launch.bias_gradient(inner, ends)
    if wanted["down_bias"]:
        found["down_bias"] = launch.bias_gradient(gradient, ends, tokens, routed.pairs, shares.reshape(-1))
    return [found[name] for name in _TRAINED if wanted[name]]


@_experts_backward.fake
def _fake_backward(*given: Any) -> list[Tensor]:
    _, x, _, shares, *weights = given[:6]
    found = [x.new_empty(x.shape), x.new_empty(shares.shape, dtype=torch.float32)]
    found += [
        each.new_empty(each.mT.shape).mT if launch.is_transposed(each) else each.new_empty(each.shape)
        for each in weights
    ]
    found += [each.new_empty(each.shape[:2], dtype=torch.float32) for each in weights]
    return [each for each, is_wanted in zip(found, given[12], strict=True) if is_wanted]


def check_gate(gate: Gate) -> None:
    for name, value, known in (("activation", gate.activation, NAMES), ("gate", gate.layout, LAYOUTS)):
        if value not in known:
            raise refuse("mix_experts", f"`{name}` is {value!r}", f"use one of {', '.join(map(repr, known))}")
    if gate.alpha != 1 and gate.activation != "silu":
        raise refuse("mix_experts", f"`alpha` is {gate.alpha}, but only 'silu' has one", "leave it out")
    if gate.offset and gate.layout == "none":
        raise refuse("mix_experts", f"`offset` is {gate.offset}, but there is no gate", "leave it out")
    if gate.limit is not None and not gate.limit > 0:
        raise refuse("mix_experts", f"`limit` is {gate.limit}", "pass a positive number, or None")


def check_choices(x: Tensor, index: Tensor, shares: Tensor) -> None:
    check_rows("mix_experts", x)
    shape = x.shape[0], index.shape[-1] if index.dim() else 1
    check_beside("mix_experts", x, "index", index, shape, INDEX_DTYPES[::-1])
    check_beside("mix_experts", x, "shares", shares, shape, DTYPES)


def _check(*given: Any) -> tuple[int, int]:
    """Gives the result's shape."""
    x, index, shares, up_weight, down_weight, up_bias, down_bias, *settings = given
    check_gate(gate := Gate(*settings))
    check_choices(x, index, shares)
    count, columns = leading_sizes("mix_experts", "up_weight", up_weight)
    if columns % gate.parts:
        raise refuse("mix_experts", f"`up_weight` has {columns} rows, which is odd", 'without a gate, pass gate="none"')
    features = leading_sizes("mix_experts", "down_weight", down_weight)[1]
    check_weights("mix_experts", x, "up_", up_weight, up_bias, (count, columns, x.shape[1]))
    check_weights("mix_experts", x, "down_", down_weight, down_bias, (count, features, columns // gate.parts))
    return x.shape[0], features


mix_experts = torch.ops.tile.mix_experts
