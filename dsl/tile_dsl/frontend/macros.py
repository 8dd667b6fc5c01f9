"""Functions that are traced into their callers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tile_dsl.frontend import limits
from tile_dsl.frontend.builder import current
from tile_dsl.frontend.signature import Definition, last_name
from tile_dsl.frontend.source import beyond_limit, plain_function, refuse
from tile_dsl.frontend.tensors import Element, Reference, Tensor
from tile_dsl.frontend.values import Provisional, describe

REFERENCES = ("Ref", "Var")  # the annotations of a parameter that writes through


class Macro:
    """A function that is inlined where it is called. Scalars pass by value, unless annotated T.Ref; buffers alias."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._definition = Definition(plain_function(function, "@T.macro"))
        arguments = self._definition.arguments
        self._references = {
            name for name, argument in arguments.items() if last_name(argument.annotation) in REFERENCES
        }
        functools.update_wrapper(self, function)

    def __tile_sources__(self) -> tuple[Any]:
        return (self._definition.function,)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        name = self._definition.node.name
        builder = current(f"The macro `{name}`")
        try:
            bound = self._definition.signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise refuse(
                f"Cannot call `{name}`: {error}.", f"Its parameters are {self._definition.signature}."
            ) from None
        bound.apply_defaults()
        if builder.macro_depth >= limits.MACRO_DEPTH:
            raise beyond_limit(
                f"Macro calls are nested more than {limits.MACRO_DEPTH} deep.",
                "A macro is inlined, so its recursion must end on a constant.",
            )
        builder.count_step()
        builder.macro_depth += 1
        result = self._definition.traced(*(self._passed(*item) for item in bound.arguments.items()))
        builder.macro_depth -= 1
        return result

    def _passed(self, name: str, value: Any) -> Any:
        if name not in self._references:
            return value.read() if isinstance(value, Reference) else value
        if isinstance(value, Provisional) and value.variable is not None:
            return value.variable
        if isinstance(value, Element):
            return Reference(value.tensor, value.point)
        if isinstance(value, Tensor):
            return value
        raise refuse(
            f"The T.Ref parameter `{name}` cannot write to {describe(value)}.",
            "Pass a variable made by T.alloc_var, or an element such as `buffer[i]`.",
        )
