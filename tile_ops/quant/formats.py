"""The canonical packing of a quantised weight, and its checks. docs/quantization.md describes it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from tile_dsl import TileError
from tile_ops.kernels.quant.codes import BITS, INTEGER_FORMATS

Tensor = torch.Tensor

FORMATS = ("int4", "int8", "nf4", "mxfp4", "fp8")  # saved files refer to these by position
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
GROUP_UNIT = 16
REQUIRED_NAMES = ("header", "weight", "codes", "scales")
SAVED_NAMES = (*REQUIRED_NAMES, "zeros", "g_idx")

_VERSION = 1
_HEADER_FIELDS = 7
_MXFP4_GROUP = 32
_PLACEHOLDER_SHAPE = (1, 1, 1)


def checked_group_size(format: str, group_size: int) -> int:
    """The group size that `format` really uses."""
    if format not in FORMATS:
        raise TileError(f"`format` is {format!r}", remedy=f"use one of {', '.join(map(repr, FORMATS))}")
    if not isinstance(group_size, int) or (group_size != -1 and (group_size <= 0 or group_size % GROUP_UNIT)):
        raise TileError(
            f"`group_size` is {group_size!r}", remedy=f"use a multiple of {GROUP_UNIT}, or -1 for one group"
        )
    return _MXFP4_GROUP if format == "mxfp4" else group_size


def group_count(in_features: int, group_size: int) -> int:
    return 1 if group_size == -1 else (in_features + group_size - 1) // group_size


def code_bytes(in_features: int, format: str) -> int:
    return (in_features * BITS[format] + 7) // 8


def check_shape(name: str, actual: tuple[int, ...], shape: tuple[int | None, ...]) -> None:
    """A size of None stands for any."""
    if len(actual) != len(shape) or any(a is not None and a != b for a, b in zip(shape, actual, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise TileError(f"`{name}` has shape {tuple(actual)}", remedy=f"its shape must be ({wanted})")


def check_tensor(
    name: str, tensor: Any, shape: tuple[int | None, ...], dtypes: Collection[torch.dtype], device: Any = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TileError(f"`{name}` is a {type(tensor).__name__}", remedy="pass a tensor")
    if tensor.dtype not in dtypes:
        raise TileError(f"`{name}` is {tensor.dtype}", remedy=f"it must be {' or '.join(map(str, dtypes))}")
    check_shape(name, tensor.shape, shape)
    if device is not None and tensor.device != device:
        raise TileError(f"`{name}` is on {tensor.device}", remedy=f"move it to {device}, where the others are")


@dataclass(frozen=True)
class QuantizedWeight:
    """Weight (n, k) is the level of code (n, k), less the zero, times the scale of row n and of column k's group.

    That group is `g_idx[k]`, or without one `k // group_size`. Without `zeros`, integer codes are centred.
    """

    format: str
    in_features: int
    group_size: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    g_idx: Tensor | None = None

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    def check_shapes(self, prefix: str = "") -> None:
        """`prefix` goes before the tensors' names in messages."""
        if checked_group_size(self.format, self.group_size) != self.group_size:
            raise TileError(f"`group_size` is {self.group_size}", remedy=f"mxfp4 has groups of {_MXFP4_GROUP}")
        check_tensor(f"{prefix}codes", self.codes, (None, code_bytes(self.in_features, self.format)), [torch.uint8])
        device, dtypes = self.codes.device, [torch.uint8] if self.format == "mxfp4" else FLOAT_DTYPES
        groups = group_count(self.in_features, self.group_size) if self.g_idx is None else None
        check_tensor(f"{prefix}scales", self.scales, (self.out_features, groups), dtypes, device)
        if self.zeros is not None:
            if self.format not in INTEGER_FORMATS:
                raise TileError(f"`{prefix}zeros` is given, but {self.format} has none", remedy="leave it out")
            check_tensor(f"{prefix}zeros", self.zeros, self.scales.shape, [torch.uint8], device)
        if self.g_idx is not None:
            check_tensor(f"{prefix}g_idx", self.g_idx, (self.in_features,), [torch.int32], device)

    def check_values(self, prefix: str = "") -> None:
        if self.codes.is_meta:
            return
        remedy = "the checkpoint is damaged, or is in another format"
        if not self.has_finite_scales():
            raise TileError(f"`{prefix}scales` holds NaN or infinity", remedy=remedy)
        if self.zeros is not None and int(self.zeros.max()) >= 2 ** BITS[self.format]:
            raise TileError(f"`{prefix}zeros` holds {int(self.zeros.max())}, which is no code", remedy=remedy)
        if self.g_idx is not None:
            check_groups(f"{prefix}g_idx", self.g_idx, self.scales.shape[1])

    def has_finite_scales(self) -> bool:
        return bool((self.scales != 255 if self.format == "mxfp4" else self.scales.isfinite()).all())

    def to(self, device: torch.device) -> QuantizedWeight:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def split(self, sizes: list[int]) -> list[QuantizedWeight]:
        """By rows. The parts share no memory, since safetensors would refuse to save them."""
        parts = []
        for end, size in zip(accumulate(sizes), sizes, strict=True):
            own: dict[str, Any] = {
                name: (tensor if name == "g_idx" else tensor[end - size : end]).clone()
                for name, tensor in self._tensors().items()
            }
            parts.append(replace(self, **own))
        return parts

    def with_zeros(self) -> QuantizedWeight:
        """Zeros that happen all to be centred are left out on reading."""
        if self.zeros is not None:
            return self
        return replace(self, zeros=torch.full_like(self.scales, 2 ** (BITS[self.format] - 1), dtype=torch.uint8))

    @staticmethod
    def concatenated(weights: list[QuantizedWeight]) -> QuantizedWeight:
        """One above another."""
        orders = [None if each.g_idx is None else each.g_idx.tolist() for each in weights]
        kinds = [(w.format, w.group_size, w.scales.dtype, order) for w, order in zip(weights, orders, strict=True)]
        if kinds.count(kinds[0]) != len(kinds):
            message = "it differs in format or activation order from a layer that the model joins to it"
            raise TileError(message, remedy="quantise them alike")
        if any(each.zeros is not None for each in weights):
            weights = [each.with_zeros() for each in weights]
        names = weights[0]._tensors().keys() - {"g_idx"}
        joined: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in weights]) for name in names}
        return replace(weights[0], **joined)

    def state(self) -> dict[str, Tensor]:
        """The header stays on the CPU, where it can be read even of a module on the meta device.

        `weight` is a placeholder that fits no dense layer. Loaders that would fill a missing weight with random
        values, as `from_pretrained` does, stop at one of the wrong shape.
        """
        sizes = self.out_features, self.in_features, self.group_size
        header = [_VERSION, FORMATS.index(self.format), *sizes, self.zeros is not None, self.g_idx is not None]
        return {
            "header": torch.tensor(header, dtype=torch.int64, device="cpu"),
            "weight": torch.zeros(_PLACEHOLDER_SHAPE, dtype=torch.uint8, device="cpu"),
            **self._tensors(),
        }

    @staticmethod
    def from_state(state: Mapping[str, Tensor], prefix: str) -> QuantizedWeight:
        def needed(name: str) -> Tensor:
            if prefix + name not in state:
                raise TileError(
                    f"`{prefix}{name}` is missing", remedy="load all of a quantised layer's tensors at once"
                )
            return state[prefix + name]

        if isinstance(dense := state.get(f"{prefix}weight"), Tensor) and dense.dim() == 2:
            remedy = "load it into the dense layer, and quantise that"
            raise TileError(f"`{prefix}weight` is a dense weight, but the layer is quantised", remedy=remedy)
        header = needed("header")
        check_tensor(f"{prefix}header", header, (None,), [torch.int64])
        fields = [] if header.is_meta else header.tolist()
        if fields and fields[0] != _VERSION:
            message = f"`{prefix}header` is of version {fields[0]}, and this release reads version {_VERSION}"
            raise TileError(message, remedy="load it with the release of tile-ops that wrote it")
        if len(fields) != _HEADER_FIELDS or not 0 <= fields[1] < len(FORMATS) or min(fields[2:4]) < 1:
            raise TileError(f"`{prefix}header` is {fields}", remedy="the checkpoint is damaged")
        _, number, out_features, in_features, group_size, *flags = fields
        optional = []
        for name, present in zip(("zeros", "g_idx"), flags, strict=True):
            if not present and prefix + name in state:
                message = f"`{prefix}{name}` is given, but `{prefix}header` says that there is none"
                raise TileError(message, remedy="do not mix the tensors of two checkpoints")
            optional.append(needed(name) if present else None)
        check_tensor(f"{prefix}weight", needed("weight"), _PLACEHOLDER_SHAPE, [torch.uint8])
        check_tensor(f"{prefix}codes", needed("codes"), (out_features, None), [torch.uint8])
        weight = QuantizedWeight(FORMATS[number], in_features, group_size, needed("codes"), needed("scales"), *optional)
        weight.check_shapes(prefix)
        weight.check_values(prefix)
        return weight

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def check_groups(name: str, g_idx: Tensor, groups: int) -> None:
    for value in map(int, g_idx.aminmax()):
        if not 0 <= value < groups:
            message = f"`{name}` holds {value}, but there are scales for groups 0 to {groups - 1}"
            raise TileError(message, remedy="when a layer is split along its inputs, keep all the scales and zeros")


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Bytes from one code to a byte, along the last axis, low nibble first."""
    if bits == 8:
        return codes.contiguous()
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
