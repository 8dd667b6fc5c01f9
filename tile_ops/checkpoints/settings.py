"""Reads how a folder's layers are packed, from wherever its tool wrote that."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN, read_json
from tile_ops.checkpoints.keys import ROTATIONS, check_keys, exceptions, refuse_key
from tile_ops.checkpoints.marking import METHOD, VERSION

_FILES = ("quantization_config.json", "quantize_config.json", "quant_config.json")

# Each setting's names, in AutoGPTQ, GPTQModel, AutoAWQ and auto-round.
_SPELLINGS = {
    "quant_method": ("quant_method", "method"),
    "checkpoint_format": ("packing_format", "checkpoint_format", "format", "version"),
    "bits": ("bits", "w_bit", "wbits"),
    "group_size": ("group_size", "q_group_size"),
    "desc_act": ("desc_act",),
}
_KINDS = {"quant_method": str, "checkpoint_format": str, "bits": int, "group_size": int, "desc_act": bool}
_KIND_NAMES = {str: "a string", int: "an integer", bool: "true or false"}

# By method and format. A method's first format is its default.
_PACKINGS = {
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "awq": {"gemm": "awq"},
    "auto-round": {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    },
}


@dataclass(frozen=True)
class Settings:
    """Layers may differ in their bits and group size, so the tensors' shapes choose among those that are named."""

    packing: str
    bits: frozenset[int]
    group_sizes: frozenset[int]
    needs_order: bool
    borrows: bool  # whether its writer is known to store a zero of 0 so that it can be read back


def take_settings(config: dict[str, Any], file: Path) -> dict[str, Any]:
    """Removes them from a model's config, since transformers would hand the model to another package."""
    holders = [holder for holder in (config.get("text_config"), config) if isinstance(holder, dict)]
    for holder, key in ((holder, key) for holder in holders for key in ROTATIONS if holder.get(key)):
        raise refuse_key(file, key, holder[key])
    found = [settings for holder in holders if (settings := holder.pop("quantization_config", None)) is not None]
    settings = found[-1] if found else {}
    if not isinstance(settings, dict):
        raise TileError(f"`quantization_config` in `{file}` is not a JSON object", remedy=FETCH_AGAIN)
    method = settings.get("quant_method")
    if method == METHOD and settings.get("version") != VERSION:
        message = f"`{file}` is of version {settings.get('version')!r}, and this release reads version {VERSION}"
        raise TileError(message, remedy="load it with the release of tile-ops that wrote it")
    if method not in (None, METHOD) and str(method).lower() not in _PACKINGS:
        raise _unknown(file, "quant_method", method, _PACKINGS)
    return settings


def read_settings(folder: Path, in_config: dict[str, Any]) -> Settings:
    """Of a GPTQ or AWQ folder. Its files may complete each other, but not disagree."""
    sources = {folder / "config.json": in_config} | {folder / name: read_json(folder / name) or {} for name in _FILES}
    values, origins = _merged(sources)
    for name in ("bits", "group_size"):
        if name not in values:
            message = f"`{folder}` holds packed layers, but nothing gives their `{name}`"
            raise TileError(message, remedy=f"restore `quantization_config` in config.json, or {' or '.join(_FILES)}")
    # The oldest files name no method. Those of AutoAWQ have their own word for bits.
    method = values.get("quant_method", "awq" if any("w_bit" in each for each in sources.values()) else "gptq")
    if method not in _PACKINGS:
        raise _unknown(origins["quant_method"], "quant_method", method, _PACKINGS)
    packings = _PACKINGS[method]
    format = values.get("checkpoint_format", next(iter(packings)))
    if format not in packings:
        raise _unknown(origins["checkpoint_format"], f"the format of {method}", format, packings)

    for file, source in sources.items():
        check_keys(source, file, {key for keys in _SPELLINGS.values() for key in keys})

    layers = [layer for source in sources.values() for _, layer in exceptions(source)]
    bits, group_sizes = (
        frozenset(each[name] for each in (values, *layers) if isinstance(each.get(name), int))
        for name in ("bits", "group_size")
    )
    borrows = any(map(_is_from_gptqmodel, sources.values()))
    return Settings(packings[format], bits, group_sizes, values.get("desc_act", False), borrows)


def _is_from_gptqmodel(source: dict[str, Any]) -> bool:
    """Of version 0.9 or later, which is also how GPTQModel tells the asymmetric files that it can read."""
    writers = source["meta"].get("quantizer") if isinstance(source.get("meta"), dict) else None
    version = re.search(r"gptqmodel:(\d+)\.(\d+)", str(writers).lower())
    return version is not None and (int(version[1]), int(version[2])) >= (0, 9)


def _merged(sources: dict[Path, dict[str, Any]]) -> tuple[dict[str, Any], dict[str, Path]]:
    """Each setting's value, and a file that gives it."""
    values: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    for file, source in sources.items():
        for name, keys in _SPELLINGS.items():
            key = next((key for key in keys if source.get(key) is not None), "")
            if not key:
                continue
            if type(value := source[key]) is not _KINDS[name]:
                raise TileError(f"`{key}` is {value!r} in `{file}`", remedy=f"make it {_KIND_NAMES[_KINDS[name]]}")
            value = value.lower() if isinstance(value, str) else value
            if values.setdefault(name, value) != value:
                message = f"`{key}` is {value!r} in `{file}`, but {values[name]!r} in `{origins[name]}`"
                raise TileError(message, remedy="remove the file that belongs to another model")
            origins.setdefault(name, file)
    return values, origins


def _unknown(file: Path, name: str, value: Any, known: dict[str, Any]) -> TileError:
    remedy = f"use a copy of the model in which it is {' or '.join(known)}, or quantise the dense one with `accelerate`"
    return TileError(f"`{file}` gives {name} as {value!r}, which cannot be read", remedy=remedy)
