"""Finds where in a model each quantised layer of a file belongs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN
from tile_ops.checkpoints.layers import Parts, Place, is_ours
from tile_ops.models.torch_nn.layers import only_multiplies

_DENSE_SHARE = 0.1  # of the model: the most that linear layers with a `forward` of their own may be made dense


def find_regrouped(skeleton: Any, layers: dict[str, Parts]) -> dict[tuple[str, ...], list[Place]]:
    """The model's linear layers that are made by joining or cutting the file's, with the latter in their order."""
    from tile_ops.compat.transformers_internals import loadings

    saved_names = [name for name, parts in layers.items() if not is_ours(parts)]
    found = loadings(skeleton, [f"{name}.weight" for name in saved_names])
    modules = dict(skeleton.named_modules())
    groups: dict[tuple[str, ...], dict[Any, Any]] = {}
    for saved_name, loading in zip(saved_names, found, strict=True):
        keys, sources = loading.regrouped_rows() or ((), [])
        names = tuple(key.removesuffix(".weight") for key in keys)
        made: list[Any] = [modules.get(name) for name in names]
        if made and all(isinstance(each, nn.Linear) and _only_multiplies(each) for each in made):
            shape = sum(each.out_features for each in made) // len(sources), made[0].in_features
            group = groups.setdefault(names, dict.fromkeys(sources))
            group[loading.pattern] = Place(saved_name, names[0], made[0], shape)
    return {names: list(group.values()) for names, group in groups.items() if all(group.values())}


def find_places(skeleton: Any, layers: dict[str, Parts], folder: Path) -> list[tuple[Place, bool]]:
    """Of those that have one, and whether the module there only multiplies. If not, it needs a dense weight.

    Files keep the names that a model was published with, which transformers translates.
    """
    from transformers.pytorch_utils import Conv1D

    from tile_ops.compat.transformers_internals import loaded_keys

    places, keys = [], loaded_keys(skeleton, [f"{name}.weight" for name in layers])
    spare = _DENSE_SHARE * sum(parameter.numel() for parameter in skeleton.parameters())
    remedy = "load the dense model, and quantise it with `accelerate`"
    for saved_name, (renamed, is_converted) in zip(layers, keys, strict=True):
        if renamed is None:
            continue
        name, title = renamed.rpartition(".")[0], f"layer `{saved_name}` of `{folder}` is quantised"
        module, is_router = skeleton.get_submodule(name), _is_router(skeleton, name)
        if is_converted or not (is_router or isinstance(module, (nn.Linear, Conv1D))):
            raise TileError(f"{title}, but transformers makes it `{renamed}`, not a plain linear layer", remedy=remedy)
        is_plain = isinstance(module, Conv1D) or _only_multiplies(module) or is_ours(layers[saved_name])
        if not (is_plain or is_router):
            spare -= module.weight.numel()
            if spare < 0:
                cause = f"such layers are made dense only up to {_DENSE_SHARE:.0%} of the model"
                message = f"{title}, but a {type(module).__name__} is not a plain linear layer, and {cause}"
                raise TileError(message, remedy=remedy)
        rows, columns = module.weight.shape
        shape = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
        places.append((Place(saved_name, name, module, shape), is_plain and not is_router))
    return places


def _is_router(skeleton: Any, name: str) -> bool:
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
