"""A formula needs no annotations. Those that it has are checked, and give sizes their names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tile_dsl.language as T
from tile_dsl.formulas.tracing.scopes import Scope
from tile_dsl.formulas.tracing.values import Term, View, recording, refuse
from tile_dsl.frontend.scalar_types import to_dtype


@dataclass(eq=False)
class _Unbound:
    """A T.const or T.dynamic that no annotation has given a value yet."""

    name: str
    is_constant: bool


class _Annotation(NamedTuple):
    shape: Any
    dtype: Any = "float32"


def _sizes(is_constant: bool, names: str, dtype: Any = None) -> Any:
    sizes = tuple(_Unbound(name, is_constant) for name in names.replace(",", " ").split())
    return sizes[0] if len(sizes) == 1 else sizes


def declare(view: View, annotation: Any, scope: Scope) -> None:
    if isinstance(annotation, type) or not hasattr(annotation, "shape"):
        return
    name, dtype = view.variable.name, to_dtype(annotation.dtype)
    wanted = tuple(annotation.shape) if isinstance(annotation.shape, tuple | list) else (annotation.shape,)
    if len(wanted) != view.ndim or dtype is not view.variable.dtype:
        message = f"Argument `{name}` is {view.dtype} of rank {view.ndim}, but must be {dtype} of rank {len(wanted)}."
        raise refuse(message, "Convert it, or change the annotation.")
    bound: dict[_Unbound, Any] = {}
    for axis, (size, actual) in enumerate(zip(wanted, view.shape, strict=True)):
        if isinstance(size, _Unbound) and size not in bound:
            bound[size] = actual.__index__() if size.is_constant else actual
            if isinstance(bound[size], Term):
                recording.get().names.setdefault(actual.node, size.name)
        elif isinstance(size := bound[size] if isinstance(size, _Unbound) else size, int | Term) and size != actual:
            raise refuse(f"Axis {axis} of `{name}` has {actual!r} elements, not {size!r}.", "Check its shape.")
    scope.names |= {
        key: bound[value] for key, value in scope.names.items() if isinstance(value, _Unbound) and value in bound
    }


MEANINGS: dict[Any, Callable[..., Any]] = {
    T.const: partial(_sizes, True),
    T.dynamic: partial(_sizes, False),
    T.Tensor: _Annotation,
    T.StridedTensor: lambda shape, strides, dtype="float32": _Annotation(shape, dtype),
}
