"""The signature of an op."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import Location, TileError
from tile_dsl.library.namespace import legal

_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "Tensor?": torch.Tensor | None,
    "SymInt": numbers.Integral | torch.SymInt,
    "float": numbers.Real | torch.SymInt | torch.SymFloat,
    "bool": int | torch.SymBool,
    "Scalar": numbers.Real | torch.SymInt | torch.SymFloat | torch.SymBool,
}


def scalar_type(dtype: DType) -> str:
    """An integer is a SymInt, so that one compiled graph serves every value."""
    return "float" if dtype.is_float else "SymInt" if dtype.is_integer else "bool"


@dataclass(frozen=True)
class Operand:
    name: str
    type: str
    is_written: bool = False
    default: Any = ...  # older Pythons cannot make a dataclass whose default is inspect.Parameter.empty
    location: Location | None = None

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    def spelled_default(self) -> str | None:
        if self.default is None and self.type == "Tensor?":
            return "None"
        if type(self.default) in (int, float, bool) and not self.is_tensor and math.isfinite(self.default):
            return repr({"float": float, "SymInt": int, "bool": bool}.get(self.type, type(self.default))(self.default))
        return None


@dataclass(frozen=True)
class Schema:
    """`results` is None for a list of tensors. With `has_constants`, a string follows the operands."""

    operands: tuple[Operand, ...]
    results: int | None
    has_constants: bool = False

    def text(self, name: str) -> str:
        parts = ['str constants=""'] if self.has_constants else []
        takes_defaults = True
        for position, operand in reversed(list(enumerate(self.operands))):
            kind = operand.type.replace("Tensor", f"Tensor(a{position}!)") if operand.is_written else operand.type
            label = operand.name
            if label != legal(label) or label in ("self", "constants"):
                label = f"{legal(label)}_{position}"
            default = operand.spelled_default()
            takes_defaults &= default is not None
            parts.insert(0, f"{kind} {label}={default}" if takes_defaults else f"{kind} {label}")
        results = "Tensor[]" if self.results is None else ", ".join(["Tensor"] * self.results)
        return f"{name}({', '.join(parts)}) -> " + (results if self.results in (None, 1) else f"({results})")

    def complete(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that equal their defaults."""
        missing = len(self.operands) + self.has_constants - len(arguments)
        if not missing:
            return arguments
        return (
            *arguments,
            *(operand.default for operand in self.operands[len(arguments) :]),
            *[""] * self.has_constants,
        )

    def check(self, kernel: str, arguments: Sequence[Any]) -> None:
        for operand, value in zip(self.operands, arguments, strict=False):
            if not isinstance(value, _PYTHON_TYPES[operand.type]):
                wanted = {"SymInt": "an int", "bool": "a bool"}.get(operand.type, "a number")
                wanted = "a tensor" if operand.is_tensor else wanted
                given = "None" if value is None else f"a {type(value).__name__}"
                raise TileError(
                    f"Argument `{operand.name}` of `{kernel}` must be {wanted}, not {given}.",
                    operand.location,
                    f"Use it only under `if {operand.name} is not None:` to make it optional."
                    if value is None and operand.is_tensor and self.has_constants
                    else "Check the order of the arguments. A parameter that is never indexed is a run-time scalar: "
                    "annotate it with T.Tensor if it is a tensor, or with its Python type if it is a constant."
                    if operand.type == "Scalar"
                    else "Check the order of the arguments.",
                )

    def pack(self, outputs: list[torch.Tensor]) -> Any:
        """A list of outputs as the op returns them."""
        return outputs if self.results is None else outputs[0] if self.results == 1 else tuple(outputs) or None

    def unpack(self, result: Any) -> list[torch.Tensor]:
        return [result] if self.results == 1 else [] if result is None else list(result)
