"""Finds where in a model each quantised layer of a file belongs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN
from tile_ops.checkpoints.layers import Place


def find_places(skeleton: Any, saved_names: list[str], folder: Path) -> list[Place]:
    """Of those that have one. Files keep the names that a model was published with, which transformers translates."""
    from transformers.pytorch_utils import Conv1D

    from tile_ops.compat.transformers_internals import loaded_keys

    places, keys = [], loaded_keys(skeleton, [f"{name}.weight" for name in saved_names])
    for saved_name, (renamed, is_converted) in zip(saved_names, keys, strict=True):
        if renamed is None:
            continue
        name = renamed.rpartition(".")[0]
        module = skeleton.get_submodule(name)
        if is_converted or not isinstance(module, (nn.Linear, Conv1D)):
            title = f"layer `{saved_name}` of `{folder}`"
            message = f"{title} is quantised, but transformers makes it `{renamed}`, not a linear layer of its own"
            raise TileError(message, remedy="load the dense model, and quantise it with `accelerate`")
        rows, columns = module.weight.shape
        shape = (rows, columns) if isinstance(module, nn.Linear) else (columns, rows)
        places.append(Place(saved_name, name, module, shape))
    return places


def check_dense(skeleton: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """transformers would cast codes that have lost their scales, and take them for weights."""
    from tile_ops.compat.transformers_internals import loaded_keys

    coded = [key for key, tensor in tensors.items() if tensor.itemsize == 1 or not tensor.is_floating_point()]
    state = skeleton.state_dict()
    for key, (renamed, _) in zip(coded, loaded_keys(skeleton, coded), strict=True):
        if renamed is not None and state[renamed].is_floating_point():
            message = f"`{key}` of `{folder}` is {tensors[key].dtype}, but has no scales that the config describes"
            raise TileError(message, remedy=FETCH_AGAIN)
