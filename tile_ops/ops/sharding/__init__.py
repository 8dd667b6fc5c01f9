"""Gives DTensor the operators' sharding rules once it has been imported."""

from __future__ import annotations

import importlib
import warnings

from tile_ops.compat.imports import after_import


def register_when_needed() -> None:
    after_import("torch.distributed.tensor", _register)


def _register() -> None:
    try:
        importlib.import_module(f"{__name__}.rules")
    except (ImportError, AttributeError, TypeError) as error:
        # The rules need private names of torch. A change to those must not stop the import of DTensor itself.
        warnings.warn(f"tile_ops' operators cannot take DTensors with this version of torch: {error}", stacklevel=2)
