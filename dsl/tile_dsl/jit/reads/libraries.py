"""The state that Python's own library, NumPy and torch keep. Their code is not followed, so it is listed here."""

from __future__ import annotations

import array
import collections.abc
import contextvars
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tile_dsl.compat.environment import ENVIRONMENT
from tile_dsl.library.fingerprints import is_library

# Whoever uses one of these may read any attribute of any object.
REFLECTION = {"getattr", "hasattr", "vars", "dir", "locals", "eval", "attrgetter", "methodcaller", "getmembers"}
REFLECTION |= {"asdict", "astuple", "replace"}

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

# Functions of torch with no arguments. The others that describe a GPU depend only on which one is current.
_SWITCHES = {"get_default_dtype", "get_default_device", "get_float32_matmul_precision", "get_num_threads"}
_SWITCHES |= {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"}
_SWITCHES |= {"are_deterministic_algorithms_enabled"}
_GPU_QUERIES = {"current_device", "get_device_capability", "get_device_name", "get_device_properties"}
_CONTAINERS = (collections.abc.Sequence, collections.abc.Set, collections.abc.MappingView)
_CONTAINERS_OF_MODULES = (torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)
_MAPPINGS = (collections.abc.Mapping, torch.nn.ModuleDict, torch.nn.ParameterDict)


def is_constant(module: Any) -> bool:
    """Whether it is a library's, with no attributes that are meant to be set."""
    name = str(vars(module).get("__name__"))
    return is_library(name) and not (name.startswith("torch.backends") or name.endswith(".config") or module is sys)


def state_behind(function: Any) -> Callable[[Any], Any] | None:
    """What reads the state that a library's function reports. It takes the function."""
    name, module = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    if module.startswith("torch") and name in _SWITCHES:
        return _called
    if module.startswith("torch") and name in _GPU_QUERIES and torch.cuda.device_count() > 1:
        return _current_gpu
    if module.startswith("torch") and name == "get_autocast_dtype":
        return _autocast_dtypes
    return _chosen_target if module.startswith(("tile_dsl.contrib", "tile_dsl.targets.selection")) else None


def reader_of(value: Any) -> Callable[[Any], Any] | None:
    """What reads all that a container holds, if a library's code does the holding."""
    if isinstance(value, np.ndarray):
        return _array
    if isinstance(value, bytearray | array.array | memoryview):
        return bytes
    if isinstance(value, contextvars.ContextVar):
        return _context_value
    if isinstance(value, weakref.ref):
        return _called
    owner = next((kind for kind in type(value).__mro__ if "__iter__" in vars(kind)), None)
    if isinstance(value, dict):
        return entries
    if owner is not None and is_library(str(owner.__module__)):
        return _items if isinstance(value, _MAPPINGS) else tuple if is_sequence(value) else None
    return None


def is_sequence(value: Any) -> bool:
    return isinstance(value, _CONTAINERS + _CONTAINERS_OF_MODULES)


def entries(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return (*mapping, *dict.values(mapping))


def generator_states() -> Any:
    """Of the generators behind `random` and `numpy.random`."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def is_global_generator(generator: Any) -> bool:
    return any(generator is getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))


def _items(mapping: Any) -> tuple[Any, ...]:
    return tuple(mapping.items())


def _array(values: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return values.shape, values.dtype.str, values.tolist() if values.dtype.kind == "O" else values.tobytes()


def _called(function: Callable[[], Any]) -> Any:
    return function()


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return variable


def _current_gpu(_: Any) -> int:
    return torch.cuda.current_device()


def _autocast_dtypes(_: Any) -> tuple[torch.dtype, ...]:
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def _chosen_target(_: Any) -> tuple[Any, ...]:
    return ENVIRONMENT.get(b"TILE_TARGET"), torch.cuda.is_initialized() and torch.cuda.current_device()  # type: ignore[no-untyped-call]
