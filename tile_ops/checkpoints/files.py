"""Finds and reads the files of a model's folder. Only JSON and safetensors are ever opened."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from tile_dsl import TileError

FETCH_AGAIN = "download or save the model again"
SAME_CONFIG = "use the config.json that was saved with these tensors"

_INDEX, _TENSORS = ".safetensors.index.json", ".safetensors"
_SHARD = re.compile(r"(.*)-\d+-of-\d+\.safetensors")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_LFS_POINTER = b"version https://git-lfs"


def checked_folder(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TileError(f"`path` is a {type(path).__name__}", remedy="pass the model's folder")
    folder = Path(path).expanduser()
    if not folder.is_dir():
        remedy = 'pass the folder that holds config.json, or a string that names a model on the hub, as "owner/name"'
        raise TileError(f"`path` is {str(path)!r}, which is not a folder", remedy=remedy)
    if not (folder / "config.json").is_file():
        inner = [str(file.parent) for depth in ("*", "snapshots/*") for file in folder.glob(f"{depth}/config.json")]
        remedy = f"pass {' or '.join(sorted(inner))}" if inner else "pass the folder that the model was saved to"
        raise TileError(f"`{folder}` holds no config.json", remedy=remedy)
    return folder


def read_json(file: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    if not os.path.lexists(file):
        return None
    try:
        content = json.loads(file.read_bytes())  # given bytes, it allows for UTF-16 and a byte order mark
    except (OSError, ValueError) as error:
        raise _unreadable(file, "JSON", error) from None
    if not isinstance(content, dict):
        raise TileError(f"`{file}` holds no JSON object", remedy=FETCH_AGAIN)
    return content


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """The files are mapped, so a tensor takes no memory until it is used."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    tensors: dict[str, torch.Tensor] = {}
    for file in _tensor_files(folder):
        try:
            found = load_file(file)
        except (OSError, SafetensorError) as error:
            raise _unreadable(file, "safetensors", error) from None
        if repeated := found.keys() & tensors.keys():
            raise TileError(f"`{file}` holds `{min(repeated)}`, and so does another shard", remedy=FETCH_AGAIN)
        tensors |= found
    return tensors


def _tensor_files(folder: Path) -> list[Path]:
    """AutoGPTQ names its files freely, so any name serves, as long as there is no doubt which is meant."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "adapter_model")))
    indexes = {name: _shards(folder / name) for name in names if name.endswith(_INDEX)}
    listed = {shard for shards in indexes.values() for shard in shards}
    loose = [name for name in names if name.endswith(_TENSORS) and name not in listed]
    choices = {name: [name] for name in loose if not _SHARD.fullmatch(name)}
    # Saving one file over several deletes the shards, but leaves their index.
    choices |= {name: shards for name, shards in indexes.items() if not choices or set(shards) & set(names)}
    choices = {name: files for name, files in choices.items() if name.startswith("model.")} or choices
    if len(choices) > 1:
        raise TileError(f"`{folder}` holds {' and '.join(choices)}", remedy="keep only the one that you mean")
    if not choices:
        if loose and (shard := _SHARD.fullmatch(loose[0])):
            raise TileError(f"`{folder / (shard[1] + _INDEX)}` is missing", remedy=FETCH_AGAIN)
        if pickles := [name for name in names if name.endswith(_PICKLES)]:
            message = f"`{folder}` holds no safetensors file, and {pickles[0]} is a pickle, which could run any code"
            raise TileError(message, remedy="if you trust it, convert it to safetensors")
        raise TileError(f"`{folder}` holds no safetensors file", remedy=FETCH_AGAIN)
    ((source, files),) = choices.items()
    for name in files:
        if name not in names:
            raise TileError(f"`{folder / source}` lists {name}, which is not in the folder", remedy=FETCH_AGAIN)
    return [folder / name for name in files]


def listed_shards(folder: Path) -> list[str]:
    """In the index that has transformers' name, if there is one."""
    index = folder / f"model{_INDEX}"
    return _shards(index) if index.exists() else []


def _shards(index: Path) -> list[str]:
    places = (read_json(index) or {}).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise TileError(f"`{index}` has no `weight_map` from tensors to files", remedy=FETCH_AGAIN)
    return sorted(set(places.values()))


def _unreadable(file: Path, kind: str, error: Exception) -> TileError:
    if not isinstance(error, OSError):
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return TileError(f"`{file}` is only a Git LFS pointer", remedy="run `git lfs pull` in the folder")
    return TileError(f"`{file}` cannot be read as {kind}: {error}", remedy=FETCH_AGAIN)
