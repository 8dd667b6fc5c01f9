"""The config groups of compressed-tensors: what each says of its weights, and which layers it applies to."""

from __future__ import annotations

import re
from typing import NamedTuple

from tile_dsl import TileError
from tile_ops.checkpoints.files import SAME_CONFIG
from tile_ops.checkpoints.layers import Place
from tile_ops.checkpoints.settings import Settings
from tile_ops.quant.blocks import Block
from tile_ops.quant.formats import GROUP_UNIT

# Our format for each `format` of theirs, by the weights' `type` and `num_bits`.
_INTEGERS, _FP8 = {"int": {4: "int4", 8: "int8"}}, {"float": {8: "fp8"}}
_FORMATS = {
    "pack-quantized": _INTEGERS,
    "int-quantized": _INTEGERS,
    "float-quantized": _FP8,
    "naive-quantized": _INTEGERS | _FP8,
    "mxfp8-quantized": _FP8,
    "mxfp4-pack-quantized": {"float": {4: "mxfp4"}},
}
_OF_CONFIG = ("quant_method", "format", "config_groups", "ignore", "quantization_status", "sparsity_config")
_NOTES = ("version", "global_compression_ratio", "run_compressed", "dequantize", "use_optimized_inference")
_OF_WEIGHTS = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder")
_NOTES_ON_WEIGHTS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")


class Scheme(NamedTuple):
    format: str
    is_packed: bool
    has_exponents: bool
    block: Block
    is_symmetric: bool
    needs_order: bool


class Schemes:
    def __init__(self, settings: Settings) -> None:
        settings.check_keys(_OF_CONFIG + _NOTES)
        settings.choice("quantization_status", ["compressed", "frozen"], "compressed")  # older writers said frozen
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
        groups = settings.section("config_groups")
        if not groups.values:
            raise settings.mistake("config_groups", "a JSON object that says how the weights are quantised")
        self.ignored = _patterns(settings, "ignore")
        self.by_target: dict[str, Scheme | None] = {}
        for group in map(groups.section, groups.values):
            self.by_target |= dict.fromkeys(_patterns(group, "targets"), _scheme(group, settings))

    def of(self, place: Place) -> Scheme:
        """As in compressed-tensors, a name goes before a pattern, and that before a class.

        Writers have used both the names in the file and those in the model.
        """
        classes = {kind.__name__ for kind in type(place.module).__mro__} | {"Linear"}
        targets = sorted(self.by_target, key=lambda target: (target.startswith("re:"), target))
        names = [place.saved_name, place.name]
        names = [name for name in names if not any(_matches(each, name) or each in classes for each in self.ignored)]
        found = [target for name in names for target in targets if _matches(target, name)]
        found += [target for target in targets if names and target in classes]
        if not found or (scheme := self.by_target[found[0]]) is None:
            reason = "in the `targets` of no config group with weights" if names else "in the config's `ignore`"
            raise TileError(f"it is quantised, but it is {reason}", remedy=SAME_CONFIG)
        return scheme


def _matches(pattern: str, name: str) -> bool:
    return re.match(pattern[3:], name) is not None if pattern.startswith("re:") else pattern == name


def _patterns(settings: Settings, key: str) -> list[str]:
    patterns = settings.values.get(key) or []
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise settings.mistake(key, "a list of strings")
    for pattern in patterns:
        try:
            _matches(pattern, "")
        except re.error as error:
            raise settings.mistake(key, f"a list of valid patterns, but in {pattern!r}: {error}") from None
    return patterns


def _scheme(group: Settings, config: Settings) -> Scheme | None:
    """None for a group that quantises nothing."""
    weights = group.section("weights")
    if not weights.values:
        group.check_keys(["targets", "format"])
        return None
    packing = (group if group.values.get("format") else config).choice("format", list(_FORMATS))
    group.check_keys(["targets", "format", "weights", "input_activations"])
    # Inputs are left unrounded, which is close to rounding them to 8 bits but not to fewer.
    group.section("input_activations").choice("num_bits", [8, 16], 8)
    weights.check_keys(_OF_WEIGHTS + _NOTES_ON_WEIGHTS)
    by_bits = _FORMATS[packing][weights.choice("type", list(_FORMATS[packing]), "int")]
    format = by_bits[weights.choice("num_bits", list(by_bits), 8)]
    is_symmetric = weights.choice("symmetric", [True, False] if format.startswith("int") else [True], True)
    # "weight" and "static" changed only the order in which the columns were rounded.
    order = weights.choice("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    has_exponents = packing.startswith("mx")
    if has_exponents:
        weights.choice("group_size", [32])
    needs_order = order in (True, "group", "dynamic")
    return Scheme(format, "pack" in packing, has_exponents, _block(weights), is_symmetric, needs_order)


def _block(weights: Settings) -> Block:
    size = weights.values.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "block"], implied)
    if strategy == "block":
        return weights.block("block_structure")
    if strategy == "group":
        if type(size) is not int or size < 1 or size % GROUP_UNIT:
            raise weights.mistake("group_size", f"a multiple of {GROUP_UNIT}")
        return 1, size
    return 1 if strategy == "channel" else None, None
