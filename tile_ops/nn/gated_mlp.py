"""The gated MLP of Llama and its kin, and the choice of operator for its projections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tile_ops.compat.patches import is_rebound, library_bindings
from tile_ops.compat.torch_internals import bias_of, is_called_plainly, stored_parameter
from tile_ops.nn.fallback import is_plain, is_plain_weight
from tile_ops.nn.linear import Linear
from tile_ops.nn.quant_linear import QuantLinear
from tile_ops.ops.gemm.arguments import TORCH_ACTIVATIONS
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.gate import NO_ADAPTERS, apply_gate_op, check_activation
from tile_ops.ops.layers.gated import gated_linear_op
from tile_ops.ops.layers.gated_merged import merged_gated_linear_op
from tile_ops.ops.layers.gated_quantized import NO_WEIGHT, dequant_gated_linear_op

# All that the `forward` of PEFT's LoRA layer names. One that names more, in a later release, may do more.
_LORA_NAMES = frozenset((
    "VARIANT_KWARG_KEYS", "_cast_input_dtype", "_check_forward_args", "_mixed_batch_forward", "active_adapters",
    "base_layer", "disable_adapters", "dtype", "forward", "keys", "lora_A", "lora_B", "lora_dropout", "lora_variant",
    "merged", "pop", "scaling", "to", "unmerge", "weight",
))  # fmt: skip
_TORCH_LINEAR = library_bindings(nn.Linear, "linear")


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, of which all but `down_proj` is one kernel.

    `gate_proj` and `up_proj` may be quantised, and have plain LoRA. While either has a hook or another adapter, or
    is any other module, each is called.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
    ) -> None:
        check_activation(activation)
        super().__init__()
        self.hidden_size, self.intermediate_size, self.activation = hidden_size, intermediate_size, activation
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)

    @property
    def fallback(self) -> str | None:
        """Why a call went to torch, if one did."""
        return next(filter(None, (getattr(child, "fallback", None) for child in self.children())), None)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if projections := read_projections((gate, up), x, _bare_weight):
            hidden = gate_with(projections, x, self.activation, True)
        else:
            hidden = TORCH_ACTIVATIONS[self.activation](gate(x)) * up(x)
        result: Tensor = self.down_proj(hidden)
        return result

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class Adapter(NamedTuple):
    """It adds `scaling * dropout(x) @ a.T @ b.T`."""

    dropout: nn.Module
    a: Tensor
    b: Tensor
    scaling: float


class Projection(NamedTuple):
    """All that calling a layer would use. `weight` is (out, in), or None if `base` is quantised."""

    base: Any
    weight: Tensor | None
    adapter: Adapter | None
    outputs: int


def read_projections(layers: Sequence[Any], x: Tensor | None, weight_of: Callable[[Any], Any]) -> list[Projection]:
    """Of a gate and an up projection, or of one layer that is both. Empty if they must be called.

    `weight_of` gives a dense layer's weight, or None. Without `x`, the answer is for an input in the layers' dtype.
    """
    if x is not None and not is_plain(x):
        return []
    found = []
    for layer in layers:
        base = layer.base_layer if _is_lora(layer) else layer
        is_quantized = getattr(type(base), "forward", None) is QuantLinear.forward
        weight = None if is_quantized else weight_of(base)
        if (weight is None and not is_quantized) or not is_called_plainly(base) or not _takes(x, weight):
            return []
        adapter = None
        if base is not layer:
            dtype = x.dtype if x is not None else base._dtype if weight is None else weight.dtype
            if (adapter := _adapter_of(layer, x, dtype)) is None:
                return []
        found.append(Projection(base, weight, adapter, base.out_features if weight is None else weight.shape[0]))
    fits = found[0].outputs == found[1].outputs if len(found) == 2 else found[0].outputs % 2 == 0
    return found if fits else []


def operator_for(projections: Sequence[Projection]) -> str:
    """The name of the one that applies the gate, when no gradient is needed."""
    gate, up = projections[0], projections[-1]
    if gate.weight is not None and up.weight is not None:
        return "gated_linear" if len(projections) == 2 else "merged_gated_linear"
    is_bare = gate.weight is None and up.weight is None and gate.adapter is None and up.adapter is None
    return "dequant_gated_linear" if is_bare else "apply_gate"


def gate_with(projections: Sequence[Projection], x: Tensor, activation: str, gate_first: bool) -> Any:
    """`activation(gate(x)) * up(x)`. `gate_first` is for a merged projection."""
    operator, gate, up = operator_for(projections), projections[0], projections[-1]
    if operator == "dequant_gated_linear" and not (torch.is_grad_enabled() and _is_trained(x, gate, up)):
        weights = *gate.base._operands(), *(NO_WEIGHT if len(projections) == 1 else up.base._operands())
        is_invariant = gate.base.batch_invariant or up.base.batch_invariant
        return dequant_gated_linear_op(x, activation, gate_first, is_invariant, *weights)
    adapters = _operands(gate.adapter, x)
    if operator == "merged_gated_linear":
        return merged_gated_linear_op(x, gate.weight, bias_of(gate.base), activation, gate_first, *adapters)
    if len(projections) == 1:
        return apply_gate_op(gate.base(x), None, activation, gate_first, *adapters, *NO_ADAPTERS[2:])
    adapters += _operands(up.adapter, x)
    if operator == "gated_linear":
        return gated_linear_op(x, gate.weight, up.weight, bias_of(gate.base), bias_of(up.base), activation, *adapters)
    return apply_gate_op(gate.base(x), up.base(x), activation, True, *adapters)


def _is_trained(x: Tensor, gate: Projection, up: Projection) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in (x, gate.base.bias, up.base.bias))


def _takes(x: Tensor | None, weight: Tensor | None) -> bool:
    return x is None or weight is None or is_plain_weight(weight)


def _bare_weight(layer: Any) -> Any:
    """None unless the layer's class only multiplies."""
    forward = getattr(type(layer), "forward", None)
    is_torchs = forward is nn.Linear.forward and not is_rebound(_TORCH_LINEAR)
    is_linear = is_torchs or (forward is Linear.forward and layer.activation == "none")
    return stored_parameter(layer, "weight") if is_linear else None


def _is_lora(layer: Any) -> bool:
    """By name, so that PEFT need not be imported."""
    kind = type(layer)
    return kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == "Linear"


def _is_patched(kind: Any) -> bool:
    """Whether the `forward` of PEFT's class is not the one that we know."""
    forward = kind.forward
    if type(forward) is not FunctionType or hasattr(forward, "__wrapped__"):
        return True
    return forward.__module__ != kind.__module__ or not _LORA_NAMES.issuperset(forward.__code__.co_names)


def _adapter_of(layer: Any, x: Tensor | None, dtype: torch.dtype) -> Adapter | None:
    """None unless one plain adapter is all that PEFT's layer would add."""
    if _is_patched(type(layer)) or not is_called_plainly(layer) or layer.disable_adapters or layer.merged:
        return None
    if len(layer.active_adapters) != 1:
        return None
    name = layer.active_adapters[0]
    if name not in layer.lora_A or name in getattr(layer, "lora_variant", (name,)):
        return None
    dropout, scaling, factors = layer.lora_dropout[name], layer.scaling[name], (layer.lora_A[name], layer.lora_B[name])
    is_pure = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.inplace)
    if not is_pure or not is_called_plainly(dropout) or not isinstance(scaling, (int, float)):
        return None
    a, b = weights = [_bare_weight(factor) for factor in factors]
    for factor, weight in zip(factors, weights, strict=True):
        if weight is None or factor.bias is not None or not is_called_plainly(factor) or not _takes(x, weight):
            return None
    # The adapter is multiplied in the input's dtype, as under autocast. In float16 its gradients could underflow.
    keeps_range = dtype == torch.bfloat16 and getattr(layer, "cast_input_dtype_enabled", True)
    may_narrow = a.dtype == torch.float32 and (keeps_range or _is_autocasting(a))
    return Adapter(dropout, a, b, scaling) if a.dtype == b.dtype and (a.dtype == dtype or may_narrow) else None


def _is_autocasting(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def _operands(adapter: Adapter | None, x: Tensor) -> tuple[Any, ...]:
    """The operators' `lora_x` and `lora_b`."""
    if adapter is None:
        return None, None
    dropout, a, b, scaling = adapter
    b = b if scaling == 1 else b * scaling
    if not _is_autocasting(x):
        a, b = a.to(x.dtype), b.to(x.dtype)
    return linear_op(dropout(x), a, None, "none"), b
