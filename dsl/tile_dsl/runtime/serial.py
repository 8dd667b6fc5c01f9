"""Pickles that hold IR."""

from __future__ import annotations

import io
import pickle
from dataclasses import fields, is_dataclass
from typing import Any

from tile_dsl.ir.dtypes import BY_NAME, DType


def dumps(value: Any) -> bytes:
    """For `pickle.loads`. Nodes go by the names of their fields, so one that has since gained a default still loads."""
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    """Nodes remember hashes and analyses that hold only in this process, and dtypes compare by identity."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DType):
            return _dtype_named, (str(value),)
        if is_dataclass(type(value)) and type(value).__module__.startswith(
            ("tile_dsl.ir.", "tile_dsl.frontend.", "tile_dsl.jit.")
        ):
            return _node, (type(value), {item.name: getattr(value, item.name) for item in fields(value) if item.init})
        return NotImplemented


def _dtype_named(name: str) -> DType:
    return BY_NAME[name]


def _node(kind: type, values: dict[str, Any]) -> Any:
    return kind(**values)
