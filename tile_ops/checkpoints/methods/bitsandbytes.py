"""NF4 as bitsandbytes stores it: one run of codes for the whole weight, cut into blocks that may span rows."""

from __future__ import annotations

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from tile_dsl import TileError, cdiv
from tile_ops.checkpoints.files import FETCH_AGAIN
from tile_ops.checkpoints.layers import Method, Parts, Place, check_names, check_size
from tile_ops.checkpoints.settings import Settings
from tile_ops.kernels.quant.codes import NF4_VALUES
from tile_ops.quant.formats import GROUP_UNIT, QuantizedWeight, check_tensor

_STATE = "weight.quant_state.bitsandbytes__nf4"
_NEEDED = ("weight", "weight.absmax", "weight.quant_map", _STATE)
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")

_KNOWN = (
    "quant_method load_in_4bit _load_in_4bit bnb_4bit_quant_type",
    # What the tensors show by themselves
    "bnb_4bit_use_double_quant bnb_4bit_quant_storage llm_int8_skip_modules",
    # How bitsandbytes would run the model
    "bnb_4bit_compute_dtype llm_int8_threshold llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight",
)
_KNOWN_IN_STATE = ("quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset")


class BitsAndBytes(Method):
    marks, names = _NEEDED[1:], _NEEDED + _NESTED

    def __init__(self, settings: Settings) -> None:
        settings.choice("load_in_8bit", [False], False)
        settings.check_keys(" ".join(_KNOWN).split())
        settings.choice("bnb_4bit_quant_type", ["nf4"], "fp4")

    def read(self, parts: Parts, place: Place) -> QuantizedWeight:
        check_names(parts, _NEEDED, self.names)
        state, (rows, columns) = _read_state(parts[_STATE]), place.shape
        check_size(tuple(state.values["shape"]), place)
        levels = parts["weight.quant_map"]
        if levels.shape != (16,) or not torch.allclose(levels, levels.new_tensor(NF4_VALUES)):
            raise TileError("`weight.quant_map` does not hold the levels of NF4", remedy=FETCH_AGAIN)

        # Where blocks span rows, groups of this size still lie each in one block and one row.
        block = _size(state, "blocksize")
        group_size = math.gcd(block, columns)
        if group_size % GROUP_UNIT:
            message = f"its blocks of {block} begin anywhere in its rows of {columns}"
            raise TileError(message, remedy=f"both must be multiples of {GROUP_UNIT}; keep this layer dense")
        scales = _scales(parts, state, cdiv(rows * columns, block))
        scales = scales.repeat_interleave(block // group_size)[: rows * columns // group_size].view(rows, -1)

        codes = parts["weight"].flatten().view(torch.uint8)  # FSDP wants them stored as floats
        check_tensor("weight", codes, (rows * columns // 2,), [torch.uint8])
        weight = QuantizedWeight("nf4", columns, group_size, (codes >> 4 | codes << 4).view(rows, -1), scales)
        weight.check_values()
        return weight


def _read_state(text: Tensor) -> Settings:
    check_tensor(_STATE, text, (None,), [torch.uint8])
    try:
        values = json.loads(bytes(text.tolist()))
    except ValueError:
        values = None
    if not isinstance(values, dict) or not isinstance(values.get("shape"), list):
        raise TileError(f"`{_STATE}` is no JSON object with a `shape`", remedy=FETCH_AGAIN)
    state = Settings(values, Path(_STATE))
    state.check_keys(_KNOWN_IN_STATE)
    state.choice("quant_type", ["nf4"])
    return state


def _size(state: Settings, key: str) -> int:
    size = state.values.get(key)
    if type(size) is not int or size < 1:
        raise state.mistake(key, "a positive integer")
    return size


def _scales(parts: Parts, state: Settings, count: int) -> Tensor:
    """Double quantisation is undone in float32, in the steps of bitsandbytes, which gives its very scales."""
    scales, is_nested = parts["weight.absmax"], "nested_blocksize" in state.values
    check_tensor("weight.absmax", scales, (count,), [torch.uint8 if is_nested else torch.float32])
    names = _NEEDED + _NESTED if is_nested else _NEEDED
    check_names(parts, names, names)
    if not is_nested:
        return scales
    state.choice("nested_dtype", ["float32"])
    block, offset = _size(state, "nested_blocksize"), state.values.get("nested_offset")
    if not isinstance(offset, (int, float)):
        raise state.mistake("nested_offset", "a number")
    for name, size in zip(_NESTED, (cdiv(count, block), 256), strict=True):
        check_tensor(name, parts[name], (size,), [torch.float32])
    outer, levels = (parts[name] for name in _NESTED)
    return levels[scales.int()] * outer.repeat_interleave(block)[:count] + offset
