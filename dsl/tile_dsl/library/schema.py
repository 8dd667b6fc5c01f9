"""The signature of an op."""

from __future__ import annotations

import collections.abc
import inspect
import json
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import Location, TileError

# What a kernel's operands accept, and how a message says that.
_ACCEPTED: dict[str, tuple[Any, str]] = {
    "Tensor": (torch.Tensor, "a tensor"),
    "Tensor?": (torch.Tensor | None, "a tensor"),
    "Tensor[]": (list | tuple, "a list of tensors"),
    "SymInt": (numbers.Integral | torch.SymInt, "an int"),
    "float": (numbers.Real | torch.SymInt | torch.SymFloat | torch.Tensor, "a number"),
    "bool": (int | torch.SymBool, "a bool"),
    "Scalar": (numbers.Real | torch.SymInt | torch.SymFloat | torch.SymBool | torch.Tensor, "a number"),
}
_SEQUENCES = (tuple, list)
_ANNOTATIONS: dict[Any, str] = {torch.Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_ANNOTATIONS |= {torch.dtype: "ScalarType", torch.device: "Device"}


def legal(name: str) -> str:
    """Schemas take ASCII identifiers only."""
    return re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", name)


def scalar_type(dtype: DType) -> str:
    """An integer is a SymInt, so that one compiled graph serves every value."""
    return "float" if dtype.is_float else "SymInt" if dtype.is_integer else "bool"


def location_of(function: Callable[..., Any]) -> Location | None:
    code = getattr(function, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def as_list(result: Any) -> list[Any]:
    """The outputs in what a function returned."""
    return [] if result is None else list(result) if isinstance(result, _SEQUENCES) else [result]


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those in lists and tuples too."""
    found = []
    for value in values:
        if isinstance(value, _SEQUENCES):
            found += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, _SEQUENCES) and tensors_in(value):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Operand:
    name: str
    type: str
    is_written: bool = False
    default: Any = ...  # older Pythons cannot make a dataclass whose default is inspect.Parameter.empty
    location: Location | None = None

    @property
    def is_list(self) -> bool:
        return self.type in ("Tensor[]", "Tensor?[]", "Tensor[]?")

    @property
    def is_tensor(self) -> bool:
        """Or a list of them."""
        return self.is_list or self.type in ("Tensor", "Tensor?")

    @property
    def is_float(self) -> bool:
        return self.type in ("float", "float?", "Scalar")

    def default_text(self) -> str | None:
        if self.default is None and self.type.endswith("?"):
            return "None"
        if type(self.default) in (int, float, bool) and not self.is_tensor and math.isfinite(self.default):
            return repr({"float": float, "SymInt": int, "bool": bool}.get(self.type, type(self.default))(self.default))
        return json.dumps(self.default) if type(self.default) is str and self.default.isascii() else None


CONSTANTS = Operand("constants", "str", default="")  # an eager-style kernel's last operand


@dataclass(frozen=True)
class Schema:
    """`results` has the outputs' names, empty where unknown, or is None for a list. `given` is a user's own text."""

    operands: tuple[Operand, ...]
    results: tuple[str, ...] | None
    given: str | None = None

    def text(self) -> str:
        if self.given is not None:
            return self.given
        parts: list[str] = []
        takes_defaults = True
        for position, operand in reversed(list(enumerate(self.operands))):
            kind = operand.type.replace("Tensor", f"Tensor(a{position}!)") if operand.is_written else operand.type
            label = operand.name
            if operand is not CONSTANTS and (label != legal(label) or label in ("self", CONSTANTS.name)):
                label = f"{legal(label)}_{position}"
            default = operand.default_text()
            takes_defaults &= default is not None
            parts.insert(0, f"{kind} {label}={default}" if takes_defaults else f"{kind} {label}")
        results = ["Tensor[]"] if self.results is None else ["Tensor" for _ in self.results]
        return f"({', '.join(parts)}) -> " + (results[0] if len(results) == 1 else f"({', '.join(results)})")

    def check(self, kernel: str, arguments: Sequence[Any]) -> None:
        """Of a kernel's run-time arguments."""
        for operand, value in zip(self.operands, arguments, strict=False):
            name, (accepted, wanted) = operand.name, _ACCEPTED[operand.type]
            if operand.is_list and isinstance(value, accepted):
                for at, item in enumerate(value):
                    if not isinstance(item, torch.Tensor):
                        name, value, (accepted, wanted) = f"{name}[{at}]", item, _ACCEPTED["Tensor"]
                        break
            if isinstance(value, accepted):
                continue
            remedy = "Check the order of the arguments."
            if value is None and operand.type == "Tensor" and self.operands[-1] is CONSTANTS:
                remedy = f"Use it only under `if {operand.name} is not None:` to make it optional."
            elif operand.type == "Scalar":
                remedy += (
                    " A parameter that is never indexed is a run-time scalar: annotate it with T.Tensor if it is a "
                    "tensor, or with its Python type if it is a constant."
                )
            given = "None" if value is None else f"a {'NumPy ' * isinstance(value, np.generic)}{type(value).__name__}"
            message = f"Argument `{name}` of `{kernel}` must be {wanted}, not {given}."
            raise TileError(message, operand.location, remedy)

    def pack(self, outputs: Sequence[Any]) -> Any:
        """A list of outputs as the op returns them."""
        if self.results is None:
            return list(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def inferred_schema(function: Callable[..., Any], written: Collection[str]) -> Schema:
    """From the function's annotations."""
    hints, location, operands = typing.get_type_hints(function), location_of(function), []
    for name, parameter in inspect.signature(function).parameters.items():
        kind = _annotated_type(hints.get(name))
        if kind is None or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            remedy = (
                "Annotate it as Tensor, int, float, bool, str, torch.dtype or torch.device, a list, or `... | None`."
            )
            raise TileError(f"An op cannot take the parameter `{parameter}`.", location, remedy)
        operands.append(Operand(name, kind, name in written, parameter.default, location))
    result: Any = hints.get("return")
    if typing.get_origin(result) is not tuple and _annotated_type(result) == "Tensor[]":
        return Schema(tuple(operands), None)
    results = typing.get_args(result) if typing.get_origin(result) is tuple else [result]
    if result is types.NoneType:
        results = []
    elif any(item is not torch.Tensor for item in results):
        remedy = "Annotate the result as Tensor, tuple[Tensor, Tensor] and so on, list[Tensor], or None."
        raise TileError(f"An op cannot return {result or 'a result with no annotation'}.", location, remedy)
    return Schema(tuple(operands), tuple("" for _ in results))


def _annotated_type(annotation: Any) -> str | None:
    origin, parts = typing.get_origin(annotation), set(typing.get_args(annotation))
    if origin in (typing.Union, types.UnionType):
        suffix = "?" if types.NoneType in parts else ""
        parts -= {types.NoneType, torch.Tensor} if float in parts else {types.NoneType}  # a float takes a tensor anyway
    elif origin in (list, tuple, collections.abc.Sequence):
        suffix, parts = "[]", parts - {...}
    else:
        return _ANNOTATIONS.get(annotation)
    inner = _annotated_type(parts.pop()) if len(parts) == 1 else None
    return inner and inner + suffix


def parsed_schema(text: str) -> Schema:
    """From the dispatcher's own notation, without a name: `(Tensor x, int n=1) -> Tensor`."""
    parsed = torch.parse_schema(f"op{text}")
    if any(item.kwarg_only for item in parsed.arguments):
        raise TileError(f"The schema {text!r} has keyword-only arguments.", remedy="Leave out the `*`.")
    operands = [
        Operand(
            item.name,
            _parsed_type(item.real_type),
            item.is_write,
            item.default_value if item.has_default_value() else ...,
        )
        for item in parsed.arguments
    ]
    is_list = [_parsed_type(item.real_type) for item in parsed.returns] == ["Tensor[]"]
    return Schema(tuple(operands), None if is_list else tuple(item.name for item in parsed.returns), text)


def _parsed_type(kind: Any) -> str:
    if suffix := {"OptionalType": "?", "ListType": "[]"}.get(kind.kind()):
        return _parsed_type(kind.getElementType()) + suffix
    return {"IntType": "SymInt", "SymIntType": "SymInt", "NumberType": "Scalar"}.get(kind.kind(), str(kind))
