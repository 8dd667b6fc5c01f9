"""One projection of a layer's experts, quantised. It stands in for the dense (experts, out, in) parameter."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from tile_dsl import TileError
from tile_ops.nn.quant_linear import QuantLinear, checked_dtype
from tile_ops.ops.experts.launch import Stack, padded_rows
from tile_ops.ops.experts.quantized import dense_stack
from tile_ops.ops.quant import quantize
from tile_ops.quant.formats import FLOAT_DTYPES, QuantizedWeight, check_tensor, checked_group_size

VERSION = 1  # the first number of `sizes` in a state dict; the others are the experts, and the rows of each
# The child that holds each weight once it is quantised. Under the weight's own name, PEFT would take it for one of the
# layers that `target_modules` lists, and then fail, or drop the real layers of that name.
STACK_NAMES = {"gate_up_proj": "first_stack", "up_proj": "first_stack", "down_proj": "second_stack"}
_BY_ROW = "codes", "scales", "zeros"


class QuantStack(QuantLinear):
    """The weights lie one above another, each padded to whole tiles. Rows of gate and up alternate.

    The constructor makes a stack of zeros, to load a state dict into.
    """

    _sizes = SimpleNamespace(sizes=None)
    replaces: str | None = None  # the name of its parent's dense weight

    def __init__(
        self,
        experts: int,
        in_features: int,
        rows: int,
        format: str = "int4",
        group_size: int = 128,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features, experts * padded_rows(rows), False, format, group_size, device=device, dtype=dtype
        )
        self.experts, self.rows = experts, rows

    @classmethod
    def of(cls, weights: Iterable[QuantizedWeight], dtype: torch.dtype) -> QuantStack:
        """From each expert's weight. See `interleaved` for a gated projection."""
        parts = list(weights)
        whole = _joined(parts, lambda tensors: torch.cat([_padded(each) for each in tensors]))
        sizes = len(parts), whole.in_features, parts[0].out_features
        stack = cls(*sizes, whole.format, whole.group_size, device="meta", dtype=dtype)
        stack._hold(whole)
        return stack

    @classmethod
    def from_dense(cls, weight: Tensor, format: str, group_size: int = 128, concatenated: bool = False) -> QuantStack:
        """Rounds an (experts, out, in) weight to nearest. A `concatenated` gate and up are interleaved."""
        check_tensor("weight", weight, (None, None, None), FLOAT_DTYPES)
        group_size = checked_group_size(format, group_size)
        matrices = (interleave_rows(each) if concatenated else each for each in weight.detach())
        parts = [
            QuantizedWeight(format, weight.shape[2], group_size, *quantize(w, format, group_size)) for w in matrices
        ]
        if not weight.is_meta and not all(each.has_finite_scales() for each in parts):
            raise TileError("`weight` holds NaN or infinity", remedy="only finite weights can be quantised")
        return cls.of(parts, weight.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.experts, self.rows, self.in_features))

    def stack(self) -> Stack:
        held: Any = self._buffers
        return Stack(held["_codes"], held["_scales"], held["_zeros"], held["_shifts"], self._layout, self.rows)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """(experts, out, in), with the rows in the stack's order."""
        return dense_stack(self.stack(), checked_dtype(dtype or self._dtype))

    def forward(self, x: Tensor) -> NoReturn:
        raise TileError("a QuantStack is only a weight", remedy="call the experts that hold it")

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}, format={self.format!r}, group_size={self.group_size}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The placeholder is saved under the dense parameter's name too, to stop loaders that expect that."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}sizes"] = torch.tensor([VERSION, self.experts, self.rows], device="cpu")
        if key := self._dense_key(prefix):
            destination[key] = destination[f"{prefix}weight"].clone()

    def _dense_key(self, prefix: str) -> str | None:
        owner, dot, _ = prefix[:-1].rpartition(".")
        return f"{owner}{dot}{self.replaces}" if prefix and self.replaces else None

    def _fqn_modifiers(self) -> dict[str, str]:
        return {**super()._fqn_modifiers(), "sizes": "_sizes"}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}header" in state_dict and (saved := sizes_in(state_dict, prefix)) != (self.experts, self.rows):
            message = (
                f"`{prefix}sizes` says {saved[0]} experts of {saved[1]} rows, but the stack is {tuple(self.shape)}"
            )
            raise TileError(message, remedy="make the layer as the saved one was made")
        if f"{prefix}g_idx" in state_dict:
            raise TileError(f"`{prefix}g_idx` is given, but a stack has none", remedy="the checkpoint is damaged")
        if (key := self._dense_key(prefix)) in (unexpected := rest[3]) and f"{prefix}header" in state_dict:
            unexpected.remove(key)
        own = {key: value for key, value in state_dict.items() if key != f"{prefix}sizes"}
        super()._load_from_state_dict(own, prefix, *rest)


def stack_of(experts: Any, name: str) -> Any:
    """The stack in the place of the weight of that name, or None."""
    return experts._modules.get(STACK_NAMES[name])


def weight_of(experts: Any, name: str) -> Any:
    """The dense weight of that name, or the stack in its place."""
    stack = stack_of(experts, name)
    return getattr(experts, name) if stack is None else stack


def sizes_in(state: dict[str, Tensor], prefix: str) -> tuple[int, int]:
    """The experts of a saved stack, and the rows of each."""
    check_tensor(f"{prefix}sizes", state.get(f"{prefix}sizes"), (None,), [torch.int64])
    version, *sizes = state[f"{prefix}sizes"].tolist() or [None]
    if version != VERSION or len(sizes) != 2:
        message = f"`{prefix}sizes` is of version {version}, and this release reads version {VERSION}"
        raise TileError(message, remedy="load it with the release of tile-ops that wrote it")
    return sizes[0], sizes[1]


def interleaved(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    return _joined([gate, up], lambda tensors: torch.stack(tensors, 1).flatten(0, 1))


def interleave_rows(concatenated: Tensor, axis: int = 0) -> Tensor:
    return torch.unflatten(concatenated, axis, (2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, padded_rows(len(rows)) - len(rows)))


def _joined(weights: list[QuantizedWeight], join: Any) -> QuantizedWeight:
    if any(each.g_idx is not None for each in weights):
        raise TileError("experts' weights cannot be in activation order", remedy="quantise them without `desc_act`")
    kinds = {(w.format, w.in_features, w.group_size, w.out_features, w.scales.dtype, w.zeros is None) for w in weights}
    if len(kinds) != 1:
        raise TileError("the experts of one layer differ in format or shape", remedy="quantise all of them alike")
    names = [name for name in _BY_ROW if getattr(weights[0], name) is not None]
    return replace(weights[0], **{name: join([getattr(each, name) for each in weights]) for name in names})
