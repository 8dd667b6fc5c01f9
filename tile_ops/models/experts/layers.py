"""The experts that transformers' `ExpertsInterface` describes, and Llama 4's, which it does not."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tile_dsl import TileError
from tile_ops.compat.imports import after_import
from tile_ops.compat.patches import Bindings, library_bindings
from tile_ops.compat.torch_internals import is_called_plainly, is_computed, is_dtensor
from tile_ops.kernels.experts.gates import Gate
from tile_ops.models.experts.gates import activation_name, gate_of, plain_gate
from tile_ops.models.swapping import Known, Status, Swapped, own_class
from tile_ops.nn import Experts as OwnExperts
from tile_ops.nn import QuantStack
from tile_ops.nn.experts import run_experts
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.quant_experts import stack_of, weight_of
from tile_ops.ops.experts import stepwise
from tile_ops.ops.layers.rows import DTYPES

NAME = "tile"
_INTERFACE = "transformers.integrations.moe"
_LLAMA4 = "transformers.models.llama4.modeling_llama4"


def register_when_needed() -> None:
    after_import(_INTERFACE, lambda: sys.modules[_INTERFACE].ExpertsInterface.register(NAME, experts_forward))


def mixin_for(module: Any) -> type[Swapped] | None:
    forward, llama4 = own_class(module).forward, sys.modules.get(_LLAMA4)
    if getattr(forward, "__globals__", {}).get("__name__") == _INTERFACE:
        return Experts
    if llama4 is not None and forward is llama4.Llama4TextMoe.forward:
        return ScalingRouter if own_class(module.router).forward is llama4.Llama4Router.forward else None
    return DenseExperts if llama4 is not None and forward is llama4.Llama4TextExperts.forward else None


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _is_dense(module: Any) -> bool:
    """Also before it is accelerated."""
    return isinstance(module, DenseExperts) if isinstance(module, Swapped) else not hasattr(type(module), "_apply_gate")


def is_transposed(module: Any) -> bool:
    """Whether its dense weights are (experts, in, out)."""
    return not isinstance(module, OwnExperts) and (_is_dense(module) or bool(module.is_transposed))


def fused_gate(module: Any) -> Gate | None:
    """None if the module does anything between its projections that only torch can."""
    if isinstance(module, OwnExperts):
        return module.gate
    if _is_dense(module):
        activation = activation_name(module.act_fn)
        return None if activation is None else Gate(activation, "concatenated", *plain_gate())
    return gate_of(module)


def _norm_of(module: Any) -> Any:
    """What follows each expert, if anything does."""
    return module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None


def dense_weight(module: Any, name: str, weight: Any = None) -> Tensor:
    """(experts, out, in), with the rows in the module's own order. `weight` is the module's, if that has been read."""
    weight = weight_of(module, name) if weight is None else weight
    if not isinstance(weight, QuantStack):
        dense: Tensor = weight.mT if is_transposed(module) else weight
        return dense
    dense = weight.dequantize()
    is_reordered = name in vars(module).get("_tile_interleaved", ())
    return torch.cat([dense[:, 0::2], dense[:, 1::2]], 1) if is_reordered else dense


def _first_weight(module: Any, x: Tensor) -> tuple[Any, str | None]:
    """That weight, which is read once since it may be computed; and the reason to leave the call to torch, if any."""
    name, reason = weight_names(module)[0], reason_to_fall_back(x, None)
    if (stack := stack_of(module, name)) is not None:
        if reason:
            raise TileError(f"quantised experts cannot run, as {reason}", remedy="use float16, bfloat16 or float32")
        return stack, None
    if reason or (isinstance(module, Swapped) and module._tile_is_patched()):
        return None, reason or "it was patched"
    weight = getattr(module, name)
    if not isinstance(weight, Tensor) or weight.dtype not in DTYPES:
        return None, "the weights are not float16, bfloat16 or float32"
    is_sharded = is_dtensor(weight) or is_dtensor(x)
    return weight, "the operands are DTensors" if is_sharded else reason_to_fall_back(x, weight)


def _mix(module: Any, first: Any, x: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    names, gate, norm = weight_names(module), fused_gate(module), _norm_of(module)
    weights, is_quantized = (first, weight_of(module, names[1])), isinstance(first, QuantStack)
    up_bias, down_bias = [getattr(module, f"{n}_bias") if getattr(module, "has_bias", False) else None for n in names]

    def dense() -> list[Tensor]:
        return [dense_weight(module, name, weight) for name, weight in zip(names, weights, strict=True)]

    def in_steps(rows: Tensor, shares: Tensor) -> Tensor:
        up, down = dense()
        between = module._apply_gate if getattr(module, "has_gate", True) else module.act_fn
        return stepwise.mix(_cast_for(up, rows), index, shares, ((up, up_bias), (down, down_bias)), between, norm)

    def fused(gate: Gate, rows: Tensor, index: Tensor, shares: Tensor) -> Tensor:
        up, down = weights if is_quantized else dense()
        return run_experts((_cast_for(up, rows), index, shares), up, down, (up_bias, down_bias), gate)

    if gate is not None and norm is None:
        result = fused(gate, x, index, shares)
    elif gate is not None and is_quantized:
        # The norm needs each expert's own result, so each pair of a token and an expert goes in as a token.
        rows, is_own = x.repeat_interleave(index.shape[1], 0), (index >= 0) & (index < first.experts)
        rows = fused(gate, rows, index.reshape(-1, 1), rows.new_ones(rows.shape[0], 1))
        rows = norm(rows, (index * is_own).flatten())
        result = (rows.unflatten(0, index.shape) * torch.where(is_own, shares, 0)[..., None]).sum(1)
    elif is_quantized and torch.is_grad_enabled():  # or every layer's dense weights would wait for the backward pass
        result = checkpoint(in_steps, x, shares, use_reentrant=False)
    else:
        result = in_steps(x, shares)
    return result.to(x.dtype)


def _cast_for(weight: Any, x: Tensor) -> Tensor:
    return x.to(weight.dtype) if isinstance(weight, Tensor) and not torch.is_autocast_enabled(x.device.type) else x


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """What `set_experts_implementation("tile")` chooses."""
    first, reason = _first_weight(module, hidden_states)
    if reason:
        module._tile_fallback = reason
        return sys.modules[_INTERFACE].grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    return _mix(module, first, hidden_states, top_k_index, top_k_weights)


class Experts(Swapped):
    _tile_runs = "tile.mix_experts"

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        first, reason = _first_weight(self, hidden_states)
        if reason:
            self._tile_fallback = reason
            return self._tile_original.forward(self, hidden_states, top_k_index, top_k_weights)
        return _mix(self, first, hidden_states, top_k_index, top_k_weights)

    def _tile_status(self: Any) -> Status:
        gate, stack = fused_gate(self), stack_of(self, "down_proj")
        if stack is None:
            if gate is None or _norm_of(self) is not None:
                return Status(True, "tile.grouped_linear; torch applies the gate")
            return Status(True, self._tile_runs)
        if gate is None:
            return Status(True, f"tile.grouped_linear, {stack.format} made dense in each call; torch applies the gate")
        return Status(True, f"tile.dequant_experts, {stack.format}")


class DenseExperts(Experts):
    """Llama 4 gives each expert a copy of every token, times a score that is 0 unless the expert was chosen."""

    @classmethod
    def _tile_bind(cls, original: Any) -> Bindings:
        return library_bindings(original)

    def forward(self: Any, hidden_states: Tensor, index: Tensor | None = None) -> Any:  # type: ignore[override]
        first, reason = _first_weight(self, hidden_states)
        if reason:  # the block gives an index only if there is none
            self._tile_fallback = reason
            return self._tile_original.forward(self, hidden_states)
        rows = hidden_states.reshape(-1, self.hidden_size)
        if index is None:
            index = torch.arange(rows.shape[0], device=rows.device) // (rows.shape[0] // self.num_experts)
        return _mix(self, first, rows, index.reshape(-1, 1), rows.new_ones(rows.shape[0], 1))

    def _apply_gate(self: Any, projected: Tensor) -> Any:
        gate, up = projected.chunk(2, dim=-1)
        return up * self.act_fn(gate)


class ScalingRouter(Known):
    """Llama 4's block. It sends only the chosen copies, unless a hook could see that."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        experts, rows = self.experts, hidden_states.reshape(-1, self.hidden_dim)
        is_plain = isinstance(experts, DenseExperts) and is_called_plainly(experts) and is_called_plainly(self.router)
        is_plain = is_plain and not (self._tile_is_patched() or is_computed(experts, "gate_up_proj"))
        if not is_plain or fused_gate(experts) is None or _first_weight(experts, rows)[1]:
            return self._tile_original.forward(self, hidden_states)
        scores, logits = self.router(rows)
        chosen, index = scores.topk(self.router.top_k, dim=1)
        routed = self.experts(rows[:, None] * chosen[..., None], index)
        return self.shared_expert(rows) + routed.view(*index.shape, self.hidden_dim).sum(1), logits
