"""What kernels and custom ops share: each is a callable object with an op behind it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.compat import dynamo
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.reads import Recording
from tile_dsl.library import namespace
from tile_dsl.library.fingerprints import guard_graph
from tile_dsl.library.gradients import Differentiable
from tile_dsl.library.operator import Operator, traced_call, traced_op
from tile_dsl.library.schema import tensors_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CHANGED_IN_GRAPH = (
    "This function changes Python state that a tile kernel reads. Change it before the compiled function is called, "
    "or pass the value to the kernel as an argument."
)


@dynamo.constant_under_compile
def _reads_pending_change(token: str, constants: str) -> bool:
    operator: Any = namespace.operators[token]
    reads = operator.implementation._reads(constants)
    return dynamo.has_pending_change(reads, reads.tensors)


def settle_changes(token: str, constants: str) -> None:
    """Under Dynamo, before an op that may trace when it runs."""
    if _reads_pending_change(token, constants):
        dynamo.graph_break(CHANGED_IN_GRAPH)


@dynamo.constant_under_compile
def default_of(token: str, name: str) -> Any:
    """Read from an attribute, a float default would be a run-time value to Dynamo."""
    operator: Any = namespace.operators[token]
    return operator.implementation._defaults[name]


def bind(
    op: str,
    names: Sequence[str],
    positional: Sequence[str],
    optional: Container[str],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """The arguments that were given, by name. Dynamo traces this."""
    given = {name: value for name, value in zip(positional, arguments, strict=False)}
    values = {**given, **keywords}
    problems = [f"`{name}` is missing" for name in names if name not in values and name not in optional]
    problems += [f"it has no parameter `{name}`" for name in keywords if name not in names]
    problems += [f"`{name}` is given twice" for name in keywords if name in given]
    problems += ["there are too many arguments"] if len(arguments) > len(positional) else []
    if problems:
        raise refuse(f"Cannot call `{op}`: {problems[0]}.", f"Its parameters are {', '.join(names)}.") from None
    return values


class CallableOp(Differentiable):
    """With its subclass, an `Implementation`."""

    _has_fake = _loops_under_vmap = True

    @property
    def op(self) -> Any:
        """The default overload in `torch.ops.tile`."""
        return traced_op(self._token).default if is_dynamo_compiling() else self._operator.define()

    def _adopt(self, operator: Operator) -> None:
        self._operator, self._gradient = operator, operator.gradient
        # Dynamo reads only these plain attributes.
        self._token, self._floats, self._saved_count = operator.token, operator.floats, len(operator.gradient.saved)

    def _call_op(self, arguments: Sequence[Any]) -> Any:
        """Through the dispatcher."""
        if is_dynamo_compiling():
            return traced_call(self._token, self._floats, arguments)
        return self._operator.call(arguments)

    def _visible(self, result: Any) -> Any:
        """What the caller gets of a result or a list of outputs: None, a tensor or a tuple, without the saved ones."""
        outputs = result if isinstance(result, (tuple, list)) else () if result is None else (result,)
        outputs = outputs[: len(outputs) - self._saved_count]
        return outputs[0] if len(outputs) == 1 else tuple(outputs) if len(outputs) else None

    def _guard_gradient(self, arguments: tuple[Any, ...]) -> None:
        """A compiled backward pass holds whatever the rule or the reference read when it was traced."""
        for function in self._gradient.functions():
            named = self._named(arguments).items()
            given = {name: value for name, value in named if not (isinstance(value, _SYMBOLIC) or tensors_in([value]))}
            guard_graph(self._operator.stem, Recording(function, given).checks)

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> CallableOp:
        return self
