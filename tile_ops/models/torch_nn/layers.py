"""Projections and norms."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from tile_ops.compat.patches import is_rebound
from tile_ops.compat.torch_internals import is_computed, stored_parameter
from tile_ops.models.forwards import read_forms
from tile_ops.models.patterns import ADD, CAST, Form, Match, has_form, require
from tile_ops.models.swapping import Known, Rewritten
from tile_ops.nn.fallback import reason_to_fall_back
from tile_ops.nn.norm import layer_norm_of, rms_norm_of
from tile_ops.ops.gemm.operators import linear_op
from tile_ops.ops.layers.norm import rms_norm_op

_ATTRIBUTE = Form((getattr,), "holder name")
_LINEAR = Form((F.linear,), "input weight bias")
_MATMUL = Form((operator.matmul, torch.matmul, "matmul"), "input other")


class Linear(Known):
    _tile_runs, _tile_calls = "tile.linear", ("linear",)

    def forward(self: Any, input: Tensor) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, input)
        weight = self.weight
        if reason := reason_to_fall_back(input, weight):
            self._tile_fallback = reason
            return F.linear(input, weight, self.bias)
        return linear_op(input, weight, self.bias, "none")


def only_multiplies(original: type) -> bool:
    """Whether the `forward` of this subclass of `nn.Linear` is that of its base, spelt otherwise."""
    forms = {(absent, present): form for absent, present, form in read_forms(original, _projection_form, "forward")}
    return forms in ({((), ()): "either"}, {(("bias",), ()): "bare", ((), ("bias",)): "biased"})


def _projection_form(result: Any, x: fx.Node) -> str:
    def is_own(node: Any, name: str) -> bool:
        return isinstance(node, fx.Node) and (node.op, node.target) == ("get_attr", name)

    if has_form(result, _LINEAR):
        given, weight, bias = Match().take(result, _LINEAR)
        require(given is x and is_own(weight, "weight") and is_own(bias, "bias"))
        return "either"
    product, bias = Match().take(result, ADD) if has_form(result, ADD) else (result, None)
    given, transposed = Match().take(product, _MATMUL)
    weight, name = Match().take(transposed, _ATTRIBUTE)
    require(
        given is x and is_own(weight, "weight") and name in ("T", "mT") and (result is product or is_own(bias, "bias"))
    )
    return "bare" if result is product else "biased"


class LayerNorm(Known, nn.LayerNorm):
    _tile_runs, _tile_calls = "tile.layer_norm", ("layer_norm",)

    def forward(self, input: Tensor) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, input)
        return layer_norm_of(self, input, "_tile_fallback")


class RMSNorm(Known, nn.RMSNorm):
    _tile_runs, _tile_calls = "tile.rms_norm", ("rms_norm",)

    def forward(self, x: Tensor) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, x)
        return rms_norm_of(self, x, "_tile_fallback")


class Conv1D(Known):
    """GPT-2's projection, whose weight is (in, out)."""

    _tile_runs = "tile.linear"

    def forward(self: Any, x: Tensor) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, x)
        weight = self.weight
        if reason := reason_to_fall_back(x, weight):
            self._tile_fallback = reason
            return torch.addmm(self.bias, x.view(-1, x.shape[-1]), weight).view(*x.shape[:-1], self.nf)
        return linear_op(x, weight.T, self.bias)


class NormForm(NamedTuple):
    eps: str  # the attribute's name
    adds_one: bool  # to the weight
    promotes: bool  # the weight's dtype counts towards the result's


def rms_norm_form(result: Any, x: fx.Node) -> NormForm:
    """The norm is taken in float32, and cast back to the input's dtype either before or after the weight."""
    match, promotes = Match(), not has_form(result, CAST)
    weight, normal, wide, eps = match.take_rms_norm(match.take_cast(result))
    require(_cast_of(wide) == (x, torch.float32) and has_form(normal, CAST) == promotes)
    require(_cast_of(normal if promotes else result)[1] is x)
    if adds_one := has_form(weight, ADD):
        one, weight = match.take(weight, ADD)
        weight, dtype = _cast_of(weight)
        require(one == 1 and dtype is torch.float32 and not promotes)
    require(all(isinstance(item, fx.Node) and item.op == "get_attr" for item in (weight, eps)))
    require(weight.target == "weight")
    return NormForm(eps.target, adds_one, promotes)


def _cast_of(node: Any) -> tuple[Any, Any]:
    """What is cast, and to which dtype or to the dtype of which tensor."""
    value, dtype = Match().take(node, CAST)
    if has_form(dtype, _ATTRIBUTE) and dtype.args[1] == "dtype":
        return value, dtype.args[0]
    return value, torch.float32 if node.target == "float" else dtype


class WrittenRMSNorm(Rewritten):
    """An RMS norm that its author wrote out, as Llama's is."""

    _tile_runs, _tile_pattern = "tile.rms_norm", staticmethod(rms_norm_form)

    def _tile_forward(self: Any, x: Tensor) -> Any:
        # A computed weight is left unread, since the original `forward` may have to read it.
        weight: Any = stored_parameter(self, "weight")
        if weight is None and not is_computed(self, "weight"):
            weight = self.weight
        if reason := reason_to_fall_back(x, weight) or _reason_not_to_scale(x, weight):
            self._tile_fallback = reason
            return self._tile_original.forward(self, x)
        eps, adds_one, promotes = self._tile_form
        result = rms_norm_op(x, 1.0 + weight.float() if adds_one else weight, getattr(self, eps))
        dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
        return result if result.dtype == dtype else result.to(dtype)


def _reason_not_to_scale(x: Tensor, weight: Tensor | None) -> str | None:
    if weight is None:
        return "the weight is computed"
    fits = weight.shape == x.shape[-1:] and weight.dtype != torch.float64
    return None if fits else "the weight is not a vector of at most 32 bits for the last axis"


def dense_weight(layer: Any) -> Tensor | None:
    """The (out, in) weight of an accelerated dense projection. None if it is computed, or the layer is patched."""
    if not isinstance(layer, (Linear, Conv1D)):
        return None
    kind: Any = type(layer)
    if is_rebound(kind._tile_bindings, kind.forward is not kind._tile_public):
        return None
    weight: Tensor | None = stored_parameter(layer, "weight")
    return weight.T if weight is not None and isinstance(layer, Conv1D) else weight
