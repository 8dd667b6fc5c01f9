"""Finds where in a model each quantised layer of a file belongs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN
from tile_ops.checkpoints.layers import Parts, Place, is_ours
from tile_ops.models.torch_nn.layers import only_multiplies


def find_places(skeleton: Any, layers: dict[str, Parts], folder: Path) -> list[Place]:
    """Of those that have one. Files keep the names that a model was published with, which transformers translates."""
    from transformers.pytorch_utils import Conv1D

    from tile_ops.compat.transformers_internals import loaded_keys

    places, keys = [], loaded_keys(skeleton, [f"{name}.weight" for name in layers])
    for saved_name, (renamed, is_converted) in zip(layers, keys, strict=True):
        if renamed is None:
            continue
        name = renamed.rpartition(".")[0]
        module = skeleton.get_submodule(name)
        is_linear = isinstance(module, nn.Linear) and (_only_multiplies(module) or is_ours(layers[saved_name]))
        if is_converted or not (is_linear or isinstance(module, Conv1D) or is_router(skeleton, name)):
            title = f"layer `{saved_name}` of `{folder}`"
            message = f"{title} is quantised, but transformers makes it `{renamed}`, not a plain linear layer"
            raise TileError(message, remedy="load the dense model, and quantise it with `accelerate`")
        rows, columns = module.weight.shape
        shape = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
        places.append(Place(saved_name, name, module, shape))
    return places


def is_router(skeleton: Any, name: str) -> bool:
    """Routers were linear layers before transformers 5, so many files hold them quantised."""
    module, parent = skeleton.get_submodule(name), skeleton.get_submodule(name.rpartition(".")[0])
    has_matrix = isinstance(getattr(module, "weight", None), Tensor) and module.weight.dim() == 2
    return has_matrix and hasattr(parent, "experts") and not _only_multiplies(module)


def _only_multiplies(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or only_multiplies(type(module))


def check_dense(skeleton: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """transformers would cast codes that have lost their scales, and take them for weights."""
    from tile_ops.compat.transformers_internals import loaded_keys

    coded = [key for key, tensor in tensors.items() if tensor.itemsize == 1 or not tensor.is_floating_point()]
    state = skeleton.state_dict()
    for key, (renamed, _) in zip(coded, loaded_keys(skeleton, coded), strict=True):
        if renamed is not None and state[renamed].is_floating_point():
            message = f"`{key}` of `{folder}` is {tensors[key].dtype}, but has no scales that the config describes"
            raise TileError(message, remedy=FETCH_AGAIN)
