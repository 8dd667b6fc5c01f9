"""Defines `rotary`, the position embedding of Llama and GPT-NeoX."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from tile_ops.kernels.rotary import rotate_heads
from tile_ops.ops.compiling import Launch
from tile_ops.ops.layers.definition import Gradients, Rule, define, define_private
from tile_ops.ops.layers.rows import DTYPES, check_beside, check_input, example, refuse

Tensor = torch.Tensor


class _Rotary(Rule):
    name, schema = "rotary", "(Tensor x, Tensor cos, Tensor sin) -> Tensor"

    def fake(self, *given: Any) -> Any:
        _check(*given)
        return given[0].new_empty(given[0].shape)

    def run(self, *given: Any) -> Any:
        _check(*given)
        x, cos, sin = given
        return _rotate(x, cos, sin, False)

    def formula(self, *given: Any) -> Any:
        x, cos, sin = given
        low, high = x.float().chunk(2, -1)
        return (x.float() * cos.unsqueeze(-2) + torch.cat((-high, low), -1) * sin.unsqueeze(-2)).to(x.dtype)

    def forward(self, needs: Sequence[bool], *given: Any) -> tuple[Any, Sequence[Any], Gradients]:
        return self.op(*given), given if any(needs[1:]) else (None, *given[1:]), ()

    def backward(self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any) -> Gradients:
        if any(needs[1:]):
            return self.differentiable_backward(needs, given, kept, *gradients)
        return (_backward(*gradients, *given[1:]),)

    def differentiable_backward(
        self, needs: Sequence[bool], given: Sequence[Any], kept: Any, *gradients: Any
    ) -> Gradients:
        (x, cos, sin), gradient = given, gradients[0].float()
        low, high = (gradient * sin.unsqueeze(-2)).chunk(2, -1)
        found = [(gradient * cos.unsqueeze(-2) + torch.cat((high, -low), -1)).to(gradients[0].dtype)]
        if any(needs[1:]):
            low, high = x.chunk(2, -1)
            for table, factor in ((cos, x), (sin, torch.cat((-high, low), -1))):
                found.append((gradient * factor).sum(-2).sum_to_size(table.shape).to(table.dtype))
        return found


def _check(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_input("rotary", x)
    if x.dim() != 4 or x.shape[3] % 2 != 0:
        raise refuse("rotary", f"`x` has shape {tuple(x.shape)}", "pass (batch, length, heads, an even head size)")
    batch = () if cos.dim() < 3 else (1,) if cos.shape[0] == 1 else (x.shape[0],)
    for name, table in (("cos", cos), ("sin", sin)):
        check_beside("rotary", x, name, table, (*batch, x.shape[1], x.shape[3]), DTYPES)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = True) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    return _kernel(x.shape[3], x.dtype, cos.dtype, sin.dtype)(x, cos, sin, transposed)[0]


@cache
def _kernel(size: int, dtype: torch.dtype, *table_dtypes: torch.dtype) -> Launch:
    tables = [example(table_dtype, 1, 1, size) for table_dtype in table_dtypes]
    launch: Launch = rotate_heads.compile(example(dtype, 1, 1, 1, size), *tables, False).launch
    return launch


_backward = define_private(
    "_rotary_backward",
    "(Tensor gradient, Tensor cos, Tensor sin) -> Tensor",
    _rotate,
    lambda gradient, cos, sin: gradient.new_empty(gradient.shape),
)
rotary = define(_Rotary())
