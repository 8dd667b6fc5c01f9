"""A linear layer whose weight stays quantised."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.nn.linear import Linear
from tile_ops.ops.quant import quantize
from tile_ops.ops.quant.matmul import dense_weight, dequant_matmul_op
from tile_ops.quant.checkpoints import read_awq, read_gptq
from tile_ops.quant.formats import (
    FLOAT_DTYPES,
    REQUIRED_NAMES,
    SAVED_NAMES,
    QuantizedWeight,
    check_tensor,
    checked_group_size,
    code_bytes,
    group_count,
)
from tile_ops.quant.tiles import Tiles, from_tiles, parse_layout, to_tiles


class QuantLinear(nn.Module):
    """`x @ W.T + bias`, for a frozen W in one of `tile_ops.quant.FORMATS`. The input and the bias get gradients.

    The constructor makes a layer of zeros, to load a state dict into. With `batch_invariant`, a row of the result has
    the same bits in any batch.
    """

    # The weight, repacked. All are integers, so casting the module leaves them alone.
    _codes: Tensor
    _scales: Tensor
    _zeros: Tensor | None
    _order: Tensor | None
    _shifts: Tensor | None
    _g_idx: Tensor | None
    bias: nn.Parameter | None
    _saved = SimpleNamespace(**dict.fromkeys(SAVED_NAMES))

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: str = "int4",
        group_size: int = 128,
        *,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 1:
                raise TileError(f"`{name}` is {size!r}", remedy="a quantised layer needs at least one")
        self._dtype = checked_dtype(dtype or torch.get_default_dtype())
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.batch_invariant = batch_invariant
        values = torch.zeros(out_features, dtype=self._dtype, device=device)
        self.register_parameter("bias", nn.Parameter(values) if bias else None)

        group_size = checked_group_size(format, group_size)
        codes = torch.empty((out_features, code_bytes(in_features, format)), dtype=torch.uint8, device="meta")
        groups = out_features, group_count(in_features, group_size)
        scales = codes.new_empty(groups, dtype=torch.uint8 if format == "mxfp4" else self._dtype)
        zeros = codes.new_empty(groups) if format == "int4" else None
        self._hold(QuantizedWeight(format, in_features, group_size, codes, scales, zeros))
        for name, tiles in list(self.named_buffers()):
            setattr(self, name, torch.zeros_like(tiles, device=values.device))

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, format: str = "int4", group_size: int = 128, *, batch_invariant: bool = False
    ) -> QuantLinear:
        """Rounds the weight to nearest, with a scale for each `group_size` inputs; -1 is one group, mxfp4 has 32."""
        if not isinstance(linear, nn.Linear):
            remedy = "pass an nn.Linear, or give its (out, in) weight to `from_weight`"
            raise TileError(f"`linear` is a {type(linear).__name__}", remedy=remedy)
        if isinstance(linear, Linear) and linear.activation != "none":
            remedy = "give its weight and bias to `from_weight`, and apply the activation after that layer"
            raise TileError(f"`linear` applies {linear.activation!r}, which a quantised layer cannot", remedy=remedy)
        layer = cls.from_weight(linear.weight, linear.bias, format, group_size, batch_invariant=batch_invariant)
        return layer.train(linear.training)

    @classmethod
    def from_weight(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        format: str = "int4",
        group_size: int = 128,
        *,
        batch_invariant: bool = False,
    ) -> QuantLinear:
        """As `from_linear`, from a dense (out, in) weight."""
        check_tensor("weight", weight, (None, None), FLOAT_DTYPES)
        group_size = checked_group_size(format, group_size)
        packed = QuantizedWeight(format, weight.shape[1], group_size, *quantize(weight.detach(), format, group_size))
        if not weight.is_meta and not packed.has_finite_scales():
            raise TileError("`weight` holds NaN or infinity", remedy="only finite weights can be quantised")
        return cls._of(packed, bias, weight.dtype, batch_invariant)

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        bits: int = 4,
        version: int = 1,
        group_size: int | None = None,
        batch_invariant: bool = False,
    ) -> QuantLinear:
        """From a GPTQ checkpoint's tensors. Version 1 stores each zero less one; `group_size` is inferred if None."""
        weight = read_gptq(qweight, qzeros, scales, g_idx, bits, version, group_size)
        return cls._of(weight, bias, scales.dtype, batch_invariant)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
        batch_invariant: bool = False,
    ) -> QuantLinear:
        """From the tensors of an AWQ checkpoint in its "gemm" layout."""
        return cls._of(read_awq(qweight, qzeros, scales, group_size), bias, scales.dtype, batch_invariant)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = dequant_matmul_op(x, *self._operands(), self.batch_invariant)
        return y

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense (out, in) weight, by default in the dtype that the layer was made in or last cast to."""
        weight: Tensor = dense_weight.default(*self._tiles(), self._layout, checked_dtype(dtype or self._dtype))
        return weight

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        invariant = ", batch_invariant=True" if self.batch_invariant else ""
        return f"{sizes}, format={self.format!r}, group_size={self.group_size}{invariant}"

    @classmethod
    def _of(cls, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, invariant: bool) -> QuantLinear:
        sizes = weight.in_features, weight.out_features
        layer = cls(*sizes, False, weight.format, batch_invariant=invariant, device="meta", dtype=dtype)
        if bias is not None:
            check_tensor("bias", bias, (weight.out_features,), FLOAT_DTYPES, weight.codes.device)
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=bias.requires_grad)
        layer._hold(weight)
        return layer

    def _operands(self) -> tuple[Any, ...]:
        """The weight and the bias, as the operators take them."""
        held = self._buffers  # each attribute would go through `Module.__getattr__`
        tiles = held["_codes"], held["_scales"], held["_zeros"], held["_order"], held["_shifts"]
        return *tiles, self._layout, self.bias

    def _tiles(self) -> Tiles:
        return Tiles(self._codes, self._scales, self._zeros, self._order, self._shifts)

    def _hold(self, weight: QuantizedWeight, in_place: bool = False) -> None:
        """In place, what has captured the tiles' addresses sees the new weight, as long as their shapes stay."""
        layout, tiles = to_tiles(weight)
        self._layout, self.group_size = layout.text(), weight.group_size
        g_idx = None if weight.g_idx is None else weight.g_idx.clone()
        for name, new in {**tiles._asdict(), "g_idx": g_idx}.items():
            old = self._buffers.get(f"_{name}") if in_place else None
            if old is not None and new is not None and old.shape == new.shape and not old.is_inference():
                old.copy_(new)
            else:
                self.register_buffer(f"_{name}", new, persistent=False)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A cast must reach no buffer, so an empty tensor shows which dtype was asked for."""

        def sparing_integers(tensor: Tensor) -> Any:
            result = fn(tensor)  # `Module.type` casts integers too
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._codes.device)).dtype
        return super()._apply(sparing_integers, recurse)  # type: ignore[no-untyped-call]

    def _fqn_modifiers(self) -> dict[str, str]:
        """torch.distributed.checkpoint looks each saved name up as an attribute. This tells it where."""
        return dict.fromkeys(SAVED_NAMES, "_saved")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = from_tiles(parse_layout(self._layout), self._tiles(), self.group_size, self._g_idx)
        destination.update({prefix + name: tensor for name, tensor in weight.state().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Everything is checked before anything changes. A state dict without the weight may still hold the bias."""
        names = [prefix + name for name in SAVED_NAMES]
        weight = self._checked_state(state_dict, prefix) if any(name in state_dict for name in names) else None
        if weight is None:
            missing_keys += [prefix + name for name in REQUIRED_NAMES]
        assigns = local_metadata.get("assign_to_params_buffers", False) or self._codes.is_meta
        if weight is not None:
            self._hold(weight if assigns else weight.to(self._codes.device), in_place=not assigns)
        rest = {name: tensor for name, tensor in state_dict.items() if name not in names}
        metadata = {**local_metadata, "assign_to_params_buffers": assigns}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _checked_state(self, state_dict: dict[str, Any], prefix: str) -> QuantizedWeight:
        weight = QuantizedWeight.from_state(state_dict, prefix)
        for name in ("format", "out_features", "in_features", "group_size"):
            saved, own = getattr(weight, name), getattr(self, name)
            if saved != own:
                message = f"`{prefix}header` says that `{name}` is {saved!r}, but the layer's is {own!r}"
                raise TileError(message, remedy=f"make the layer with {name}={saved!r}")
        known = {*SAVED_NAMES, *dict(self.named_parameters(recurse=False)), *self._buffers, *self._modules}
        for key in state_dict:
            if key.startswith(prefix) and key[len(prefix) :].partition(".")[0] not in known:
                remedy = "make the layer as the saved one was made"
                raise TileError(f"`{key}` has no place in this layer", remedy=remedy)
        if self.bias is not None:
            if f"{prefix}bias" not in state_dict:
                raise TileError(f"`{prefix}bias` is missing", remedy="make the layer with bias=False")
            check_tensor(f"{prefix}bias", state_dict[f"{prefix}bias"], (self.out_features,), FLOAT_DTYPES)
        return weight


def checked_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise TileError(f"`dtype` is {dtype}", remedy="use float16, bfloat16 or float32")
    return dtype
