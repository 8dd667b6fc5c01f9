"""Defines `qkv_linear`: three projections of one input, of which the first two may be rotated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from tile_dsl import custom_op
from tile_dsl.targets import Machine
from tile_ops.kernels.projections import projecting_gemm
from tile_ops.ops import tuning
from tile_ops.ops.compiling import Launch, compiled, kind, present
from tile_ops.ops.gemm.operators import linear_gradients, linear_op, matmul_op
from tile_ops.ops.gemm.problem import LINE_BYTES, VECTOR_BYTES, Problem, Storage
from tile_ops.ops.layers.launch import add_matmul
from tile_ops.ops.layers.rotary import rotary_backward, rotary_op
from tile_ops.ops.layers.rows import DTYPES, as_rows, check_beside, check_input, refuse
from tile_ops.ops.machine import machine_of
from tile_ops.ops.tiling import choose_joint

Tensor = torch.Tensor

_WEIGHTS, _BIASES = ("q_weight", "k_weight", "v_weight"), ("q_bias", "k_bias", "v_bias")
_SCHEMA = (
    "(Tensor x, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor? q_bias=None, Tensor? k_bias=None, "
    "Tensor? v_bias=None, Tensor? cos=None, Tensor? sin=None) -> (Tensor, Tensor, Tensor)"
)
_PAIRED = 16  # in heads that are a multiple of this, one thread holds both elements of each pair


def rotated(results: Sequence[Any], cos: Tensor | None, sin: Tensor | None, op: Any = rotary_op) -> list[Tensor]:
    """The queries and keys after `op`, and the values."""
    if cos is None:
        return list(results)
    turned = [
        op(each.unflatten(-1, (each.shape[-1] // cos.shape[-1], cos.shape[-1])), cos, sin) for each in results[:2]
    ]
    return [*(each.flatten(-2) for each in turned), results[2]]


def _apart(x: Tensor, *given: Any) -> list[Tensor]:
    return rotated([linear_op(x, *pair) for pair in zip(given[:3], given[3:6], strict=True)], *given[6:])


@custom_op(
    name="qkv_linear",
    schema=_SCHEMA,
    reference=_apart,
    autocast=dict.fromkeys(("x", *_WEIGHTS, *_BIASES), True),
    reserved=True,
    replay=True,
)
def qkv_linear_op(x: Tensor, *given: Any) -> tuple[Tensor, ...]:
    shapes, (cos, sin), weights = _check(x, *given), given[6:], given[:3]
    rows, tables = as_rows(x), [each if each is None else as_rows(each) for each in (cos, sin)]
    tensors, plan = (rows, *given[:6], *tables), None
    if all(each.is_contiguous() and each.numel() and each.data_ptr() % VECTOR_BYTES == 0 for each in (rows, *weights)):
        head, widths = 1 if cos is None else cos.shape[-1], tuple(map(len, weights))
        plan = _plan(rows.shape, widths, head, tuple(map(kind, tensors)), machine_of(x))
    results = plan[0](*present(*tensors), *plan[1]) if plan else _apart(x, *given)
    return tuple([result.resize_(shape) for result, shape in zip(results, shapes, strict=True)])


@lru_cache(maxsize=4096)
def _plan(
    shape: tuple[int, int], widths: tuple[int, ...], head: int, kinds: tuple[Any, ...], machine: Machine
) -> tuple[Launch, tuple[int, ...]] | None:
    """None where each projection is better off with a launch of its own."""
    size = kinds[0][1].itemsize
    storage = Storage(True, math.gcd(shape[1] * size, LINE_BYTES))
    if size != 2 or not storage.is_aligned or (head > 1 and head % _PAIRED):
        return None
    problem = Problem(
        1, shape[0], sum(widths), shape[1], size, storage, storage, False, head > 1, math.gcd(*widths[:2]), head
    )
    chosen = choose_joint(problem, widths, machine)
    if chosen is None:
        return None
    return compiled(projecting_gemm, kinds, 4, tile=chosen.tile, head=head), (chosen.workers, *problem.stream(chosen))


tuning.on_change(_plan.cache_clear)
qkv_linear_op.fake(lambda x, *given: [x.new_empty(shape) for shape in _check(x, *given)])


@qkv_linear_op.forward
def _forward(needs_grad: set[str], **given: Any) -> tuple[Any, dict[str, None]]:
    if needs_grad & {"cos", "sin"}:
        raise refuse("qkv_linear", "`cos` or `sin` requires a gradient", "leave them out, and call `rotary`")
    return qkv_linear_op(*given.values()), {} if needs_grad & set(_WEIGHTS) else {"x": None}


@qkv_linear_op.backward
def _gradients(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    needs_grad: set[str],
) -> dict[str, Tensor | None]:
    gradients, weights = rotated((grad_q, grad_k, grad_v), cos, sin, rotary_backward), (q_weight, k_weight, v_weight)
    found = {"x": _sum_of_matmuls(*gradients, *weights) if "x" in needs_grad else None}
    for gradient, weight, *names in zip(gradients, weights, _WEIGHTS, _BIASES, strict=True):
        needs = {role for role, name in zip(("weight", "bias"), names, strict=True) if name in needs_grad}
        found |= zip(names, linear_gradients(gradient, x, weight, "none", needs)[1:], strict=True)
    return found


@custom_op(
    schema="(Tensor a, Tensor b, Tensor c, Tensor a_weight, Tensor b_weight, Tensor c_weight) -> Tensor",
    reference=lambda *given: sum(map(matmul_op, given[:3], given[3:])),
    reserved=True,
    replay=True,
)
def _sum_of_matmuls(*given: Tensor) -> Tensor:
    """The later GEMMs add to the first one's result as they store."""
    total: Tensor = matmul_op(given[0], given[3])
    for gradient, weight in zip(given[1:3], given[4:], strict=True):
        add_matmul(as_rows(total), as_rows(gradient), weight)
    return total


_sum_of_matmuls.fake(lambda a, b, c, weight, *others: a.new_empty(*a.shape[:-1], weight.shape[1]))


def _check(x: Tensor, *given: Any) -> list[tuple[int, ...]]:
    """Gives the results' shapes."""
    op = "qkv_linear"
    check_input(op, x)
    widths = [weight.shape[0] if weight.dim() else 1 for weight in given[:3]]
    for width, weight, bias, *names in zip(widths, given[:3], given[3:6], _WEIGHTS, _BIASES, strict=True):
        check_beside(op, x, names[0], weight, (width, x.shape[-1]), (x.dtype,))
        check_beside(op, x, names[1], bias, (width,), (x.dtype,))
    check_tables(op, x, widths, *given[6:])
    return [(*x.shape[:-1], width) for width in widths]


def check_tables(op: str, x: Tensor, widths: Sequence[int], cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None and sin is None:
        return
    if cos is None or sin is None or x.dim() != 3 or cos.dim() == 0:
        raise refuse(
            op, f"`x` has shape {tuple(x.shape)}", "to rotate, pass (batch, length, features), `cos` and `sin`"
        )
    head = cos.shape[-1]
    if head == 0 or head % 2 or widths[0] % head or widths[1] % head:
        message = f"`cos` has shape {tuple(cos.shape)}, but the queries and keys are {widths[0]} and {widths[1]} wide"
        raise refuse(op, message, "pass tables as wide as a head, whose size is even")
    batch = () if cos.dim() < 3 else (1,) if cos.shape[0] == 1 else (x.shape[0],)
    for name, table in (("cos", cos), ("sin", sin)):
        check_beside(op, x, name, table, (*batch, x.shape[1], head), DTYPES)


qkv_linear = torch.ops.tile.qkv_linear
