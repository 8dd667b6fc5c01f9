"""The tensors of compressed-tensors, as llm-compressor writes them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from tile_dsl import TileError, cdiv
from tile_ops.checkpoints.files import FETCH_AGAIN, SAME_CONFIG
from tile_ops.checkpoints.layers import Method, Parts, Place, check_names, check_size, check_untransposed
from tile_ops.checkpoints.methods.schemes import Scheme, Schemes
from tile_ops.checkpoints.settings import Settings
from tile_ops.kernels.quant.codes import BITS
from tile_ops.quant.blocks import as_grid, float_scales, fp8_codes, read_blocks
from tile_ops.quant.checkpoints import word_fields
from tile_ops.quant.formats import QuantizedWeight, check_groups, check_tensor, code_bytes, pack_codes

_SCALES, _ZEROS, _ORDER, _SHAPE = "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
_OPTIONAL = (_ZEROS, _ORDER, _SHAPE, "input_scale", "input_zero_point")


class CompressedTensors(Method):
    marks, names = ("weight_packed", _SCALES), ("weight", "weight_packed", _SCALES, *_OPTIONAL)

    def __init__(self, settings: Settings) -> None:
        self.schemes = Schemes(settings)

    def read(self, parts: Parts, place: Place) -> QuantizedWeight:
        check_untransposed(place)
        scheme, shape = self.schemes.of(place), place.shape
        name = "weight_packed" if scheme.is_packed else "weight"
        check_names(parts, [name, _SCALES, *([] if scheme.is_symmetric else [_ZEROS])], [name, _SCALES, *_OPTIONAL])
        if _SHAPE in parts:
            check_size(tuple(parts[_SHAPE].flatten().tolist()), place)
        codes = _codes(name, parts[name], scheme, shape)
        scales = as_grid(_SCALES, parts[_SCALES], shape, scheme.block)
        if scheme.format == "mxfp4":
            check_tensor(_SCALES, scales, scales.shape, [torch.uint8])
        else:
            scales = float_scales(_SCALES, scales, scheme.has_exponents)
        weight = read_blocks(scheme.format, codes, shape[1], scheme.block, scales, _zeros(parts, scheme, shape))
        return replace(weight, g_idx=_order(parts, scheme, weight))


def _codes(name: str, stored: Tensor, scheme: Scheme, shape: tuple[int, int]) -> Tensor:
    (rows, columns), bits = shape, BITS[scheme.format]
    if scheme.format == "fp8":
        return fp8_codes(name, stored, shape)
    if not scheme.is_packed:
        check_tensor(name, stored, shape, [torch.int8])
        return pack_codes(_unsigned(name, stored, bits), bits)
    # Packed codes have the order and the offset of ours.
    dtype = torch.uint8 if scheme.format == "mxfp4" else torch.int32
    size = code_bytes(columns, scheme.format)
    check_tensor(name, stored, (rows, cdiv(size, dtype.itemsize)), [dtype])
    return stored.flatten().view(torch.uint8).view(rows, -1)[:, :size]


def _unsigned(name: str, values: Tensor, bits: int) -> Tensor:
    middle = 2 ** (bits - 1)
    for value in map(int, values.aminmax()):
        if not -middle <= value < middle:
            raise TileError(f"`{name}` holds {value}, but the config says {bits} bits", remedy=SAME_CONFIG)
    return values.view(torch.uint8).add(middle)  # it wraps round


def _zeros(parts: Parts, scheme: Scheme, shape: tuple[int, int]) -> Tensor | None:
    zeros, bits = parts.get(_ZEROS), BITS[scheme.format]
    if zeros is None or scheme.is_symmetric:
        if zeros is not None and zeros.float().any():
            raise TileError(f"`{_ZEROS}` is not 0, but the config says `symmetric`", remedy=SAME_CONFIG)
        return None
    # Newer writers pack them along the outputs, if each output has its own.
    if zeros.dtype == torch.int32 and scheme.block[0] == 1:
        check_tensor(_ZEROS, zeros, (cdiv(shape[0] * bits, 32), None), [torch.int32])
        return as_grid(_ZEROS, word_fields(zeros.T, bits)[:, : shape[0]].T, shape, scheme.block)
    check_tensor(_ZEROS, zeros, zeros.shape, [torch.int8])
    return _unsigned(_ZEROS, as_grid(_ZEROS, zeros, shape, scheme.block), bits)


def _order(parts: Parts, scheme: Scheme, weight: QuantizedWeight) -> Tensor | None:
    g_idx, groups = parts.get(_ORDER), weight.scales.shape[1]
    if g_idx is None or groups == 1 or bool((g_idx == -1).all()):  # -1 is what it holds before calibration
        if scheme.needs_order and groups > 1:
            raise TileError(f"`{_ORDER}` is missing, but the config sets `actorder`", remedy=FETCH_AGAIN)
        return None
    check_tensor(_ORDER, g_idx, (weight.in_features,), [torch.int32, torch.int64])
    check_groups(_ORDER, g_idx, groups)
    return g_idx.int()
