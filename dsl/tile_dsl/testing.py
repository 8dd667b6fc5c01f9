"""Helpers for tests of kernels. The `requires_*` decorators and `main` need pytest."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tile_dsl.ir.errors import TileError
from tile_dsl.targets.selection import gpu_target
from tile_dsl.utils.tensor import torch_assert_close

__all__ = [
    "main",
    "requires_cdna",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_cuda_or_cdna",
    "requires_gfx950",
    "requires_llvm",
    "requires_metal",
    "requires_package",
    "requires_rocm",
    "set_random_seed",
    "torch_assert_close",
]

_COMPARISONS = ("ge", "gt", "eq", "le", "lt")


def set_random_seed(seed: int = 42) -> None:
    """Seeds the generators of Python, numpy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def main() -> None:
    """Runs pytest on the calling file, with the command line's arguments, and exits with its status."""
    sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def _requires(is_met: bool, what: str) -> Any:
    return importlib.import_module("pytest").mark.skipif(not is_met, reason=f"needs {what}")


def _has_nvidia_gpu() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def requires_cuda(test: Callable[..., Any]) -> Any:
    """Runs the test only with an NVIDIA GPU."""
    return _requires(_has_nvidia_gpu(), "an NVIDIA GPU")(test)


def requires_rocm(test: Callable[..., Any]) -> Any:
    """Runs the test only with an AMD GPU."""
    return _requires(torch.cuda.is_available() and bool(torch.version.hip), "an AMD GPU")(test)


def _amd_architecture() -> str:
    return gpu_target(0).architecture if torch.cuda.is_available() and torch.version.hip else ""


def requires_cdna(test: Callable[..., Any]) -> Any:
    """Runs the test only with an AMD GPU for data centres."""
    return _requires(_amd_architecture().startswith("gfx9"), "a CDNA GPU")(test)


def requires_gfx950(test: Callable[..., Any]) -> Any:
    """Runs the test only with that AMD GPU."""
    return _requires(_amd_architecture() == "gfx950", "a gfx950")(test)


def requires_cuda_or_cdna(test: Callable[..., Any]) -> Any:
    """Runs the test only with a GPU of one of those kinds."""
    return test if _has_nvidia_gpu() else requires_cdna(test)


def requires_llvm(test: Callable[..., Any]) -> Any:
    """Always runs the test: the CPU back end takes that target."""
    return test


def requires_metal(test: Callable[..., Any]) -> Any:
    """Never runs the test."""
    return _requires(False, "a back end for Metal")(test)


def requires_package(*packages: str) -> Any:
    """A decorator that runs a test only if these top-level packages are installed."""
    return _requires(all(importlib.util.find_spec(name) for name in packages), " and ".join(packages))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    """A decorator that runs a test only on an NVIDIA GPU whose compute version compares so with this one."""
    if mode not in _COMPARISONS:
        raise TileError(f"There is no `mode` {mode!r}.", remedy=f"Use one of {', '.join(_COMPARISONS)}.")
    wanted = major_version, minor_version
    is_met = _has_nvidia_gpu() and getattr(operator, mode)(torch.cuda.get_device_capability(), wanted)
    return _requires(is_met, f"an NVIDIA GPU of compute version {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
