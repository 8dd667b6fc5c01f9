"""Makes one quantised layer from its tensors in a file."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG
from tile_ops.checkpoints.settings import Settings
from tile_ops.quant.checkpoints import read_awq, read_gptq
from tile_ops.quant.formats import SAVED_NAMES, QuantizedWeight, check_tensor, group_count

_PACKED_NAMES = ("qweight", "qzeros", "scales", "g_idx")


def take_layers(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Moves the tensors of each quantised layer, but for its bias, to a dictionary under the layer's name."""
    layers = {}
    for key in list(tensors):
        layer, _, last = key.rpartition(".")
        if last in ("qweight", "qzeros", "header", "codes") and key in tensors:
            names = dict.fromkeys(SAVED_NAMES + _PACKED_NAMES)
            layers[layer] = {name: tensors.pop(f"{layer}.{name}") for name in names if f"{layer}.{name}" in tensors}
    return layers


def is_ours(parts: dict[str, Tensor]) -> bool:
    return "header" in parts or "codes" in parts


def read_layer(parts: dict[str, Tensor], shape: tuple[int, int], settings: Settings | None) -> QuantizedWeight:
    """`shape` is the (out, in) that the model's config gives it."""
    if is_ours(parts) or settings is None:
        _check_names(parts, (), SAVED_NAMES)
        weight = QuantizedWeight.from_state(parts, "")
    else:
        weight = _read_packed(parts, shape[1], settings)
    if (weight.out_features, weight.in_features) != shape:
        message = f"its weight is {weight.out_features} by {weight.in_features}, not {shape[0]} by {shape[1]}"
        raise TileError(message, remedy=SAME_CONFIG)
    return weight


def _read_packed(parts: dict[str, Tensor], in_features: int, settings: Settings) -> QuantizedWeight:
    is_awq = settings.packing == "awq"
    _check_names(parts, _PACKED_NAMES[:3], _PACKED_NAMES[:3] if is_awq else _PACKED_NAMES)
    qweight, qzeros, scales, g_idx = (parts.get(name) for name in _PACKED_NAMES)
    assert qweight is not None and qzeros is not None and scales is not None
    check_tensor("qweight", qweight, (None, None), [torch.int32])
    check_tensor("scales", scales, (None, None), [scales.dtype])

    # AWQ packs along the outputs, and GPTQ along the inputs.
    words, codes = (qweight.shape[1], scales.shape[1]) if is_awq else (qweight.shape[0], in_features)
    bits = next((bits for bits in settings.bits if words * 32 == codes * bits), None)
    if bits is None:
        said = f"{settings.packing} with {_either(settings.bits)} bits and {in_features} inputs"
        raise TileError(f"`qweight` has shape {tuple(qweight.shape)}, but the config says {said}", remedy=FETCH_AGAIN)
    sizes = [size for size in settings.group_sizes if size and group_count(in_features, size) == len(scales)]
    if not sizes:
        said = f"`group_size` {_either(settings.group_sizes)} and {in_features} inputs"
        raise TileError(f"`scales` has {len(scales)} groups, but the config says {said}", remedy=FETCH_AGAIN)
    group_size = sizes[0] if len(sizes) == 1 else None

    if is_awq:
        if bits != 4:
            raise TileError(f"`bits` is {bits}", remedy="only AWQ checkpoints of 4 bits can be read")
        return read_awq(qweight, qzeros, scales, group_size)
    if settings.needs_order and len(scales) > 1 and (g_idx is None or g_idx.numel() == 0):
        raise TileError("`g_idx` is missing, but the config sets `desc_act`", remedy=FETCH_AGAIN)
    version = 2 if settings.packing == "gptq_v2" else 1
    return read_gptq(qweight, qzeros, scales, g_idx, bits, version, group_size, settings.borrows)


def _check_names(parts: dict[str, Tensor], needed: Iterable[str], allowed: Iterable[str]) -> None:
    if missing := set(needed) - parts.keys():
        raise TileError(f"`{min(missing)}` is missing", remedy=FETCH_AGAIN)
    if extra := parts.keys() - set(allowed):
        raise TileError(f"`{min(extra)}` belongs to another format", remedy="do not mix the files of two checkpoints")


def _either(values: Iterable[int]) -> str:
    return " or ".join(map(str, sorted(values)))
