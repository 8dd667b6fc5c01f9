"""A layer of experts, dense or quantised, in one process or spread over several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.kernels.experts.gates import Gate
from tile_ops.nn.quant_experts import QuantStack, interleave_rows, weight_of
from tile_ops.ops.experts.mixture import check_choices, check_gate, mix_experts_op
from tile_ops.ops.experts.quantized import dequant_experts_op

Weight = Tensor | QuantStack


def run_experts(
    choices: tuple[Tensor, Tensor, Tensor], up: Weight, down: Weight, biases: tuple[Any, Any], gate: Gate
) -> Tensor:
    """`choices` are the tokens, their experts and their shares. `gate` describes the dense weight, and the bias."""
    if isinstance(up, QuantStack) and isinstance(down, QuantStack):
        if gate.layout == "concatenated":
            gate = gate._replace(layout="interleaved")
            biases = None if biases[0] is None else interleave_rows(biases[0], 1), biases[1]
        result: Tensor = dequant_experts_op(*choices, *up.stack(), *down.stack(), *biases, *gate)
    else:
        result = mix_experts_op(*choices, up, down, *biases, *gate)
    return result


class Experts(nn.Module):
    """MLPs, of which each token goes through those that its router chose. The parameters have transformers' names.

    With a process `group`, each rank holds its share of the experts, in order, and brings equally many tokens.
    """

    gate_up_proj: Any
    down_proj: Any

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        gate: str = "concatenated",
        alpha: float = 1.0,
        limit: float | None = None,
        offset: float = 0.0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.num_experts, self.group = num_experts, group
        self.gate = Gate(activation, gate, alpha, limit, offset)
        check_gate(self.gate)
        ranks, rank = (1, 0) if group is None else (dist.get_world_size(group), dist.get_rank(group))
        if num_experts < 1 or num_experts % ranks:
            raise TileError(f"`num_experts` is {num_experts}", remedy=f"use a positive multiple of {ranks}")
        count, width = num_experts // ranks, self.gate.parts * intermediate_size
        self.first_expert = rank * count
        for name, shape in (("gate_up_proj", (width, hidden_size)), ("down_proj", (hidden_size, intermediate_size))):
            weight = nn.Parameter(torch.empty(count, *shape, device=device, dtype=dtype))
            self.register_parameter(name, weight)
            self.register_parameter(f"{name}_bias", nn.Parameter(weight.new_empty(count, shape[0])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As each projection's `nn.Linear` would."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = max(weight_of(self, name.removesuffix("_bias")).shape[2], 1) ** -0.5
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        """For tokens (T, hidden_size), and their experts and shares (T, top_k). An index of no expert adds nothing."""
        if self.group is not None:
            check_choices(x, index, shares)
            x, index, shares = (_exchange(each, self.group, True) for each in (x, index, shares))
            index = index - self.first_expert
        biases = self.gate_up_proj_bias, self.down_proj_bias
        up, down = weight_of(self, "gate_up_proj"), weight_of(self, "down_proj")
        result = run_experts((x, index, shares), up, down, biases, self.gate)
        return result if self.group is None else _exchange(result, self.group, False)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.gate.activation!r}, gate={self.gate.layout!r}"


class _Exchange(torch.autograd.Function):
    """Gathers every rank's rows, or sums them and hands them back. Sizes are fixed, so the host need not wait."""

    @staticmethod
    def forward(context: Any, rows: Tensor, group: dist.ProcessGroup, gathers: bool) -> Tensor:
        context.group, context.gathers, ranks = group, gathers, dist.get_world_size(group)
        result = rows.new_empty(len(rows) * ranks if gathers else len(rows) // ranks, rows.shape[1])
        (dist.all_gather_into_tensor if gathers else dist.reduce_scatter_tensor)(result, rows.contiguous(), group=group)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _exchange(gradient, context.group, not context.gathers), None, None


_exchange: Callable[..., Tensor] = _Exchange.apply
