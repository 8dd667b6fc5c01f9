"""How an op is differentiated: by a rule, by a reference function, or not at all. Never with silent zeros."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, overload

import torch

from tile_dsl.ir.errors import TileError
from tile_dsl.library.schema import location_of

F = TypeVar("F", bound=Callable[..., Any])

_STARRED = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class Hook:
    """A user's function, which asks for values by the names of its parameters."""

    def __init__(self, function: Callable[..., Any], materialize_grads: bool = True) -> None:
        if not callable(function):
            raise TileError(f"A gradient rule must be a function, not {function!r}.", None, "Put it on a `def`.")
        self.function, self.materialize_grads = function, materialize_grads
        parameters = list(inspect.signature(function).parameters.values())
        kinds = [parameter.kind for parameter in parameters]
        self._takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        self._star = (
            kinds.index(inspect.Parameter.VAR_POSITIONAL) if inspect.Parameter.VAR_POSITIONAL in kinds else None
        )
        self._parameters = [item for item in parameters if item.kind is not item.VAR_KEYWORD]
        self._asked: dict[int, tuple[set[str], set[str]]] = {}
        self.names = {parameter.name for parameter in parameters}

    def wanted(self, positional: int, available: dict[str, Any]) -> Set[str]:
        """Which values it names, after the arguments that it is given by position."""
        if positional not in self._asked:
            rest = self._parameters[positional if self._star is None else self._star + 1 :]
            self._asked[positional] = (
                {item.name for item in rest},
                {item.name for item in rest if item.default is item.empty},
            )
        names, required = self._asked[positional]
        if not required <= available.keys():
            raise TileError(
                f"The gradient rule asks for `{min(required - available.keys())}`, which the op does not have.",
                location_of(self.function),
                f"It takes {positional} gradients, and then any of: {', '.join(available)}.",
            )
        return set(available) if self._takes_all else names if len(names) == len(required) else names & available.keys()

    def __call__(self, positional: Sequence[Any], available: dict[str, Any], wanted: Set[str]) -> Any:
        return self.function(
            *positional, **(available if self._takes_all else {name: available[name] for name in wanted})
        )


@dataclass
class Gradient:
    """A kernel that a factory or an eager-style kernel made has that one's as its `parent`.

    `order` names the parameters as the user's function has them, with whether each is a tensor; it is empty if the
    op's operands say that. `derive` runs a call so that torch can differentiate it in every way, if the op has no
    rule and no reference.
    """

    reference: Callable[..., Any] | None = None
    saved: tuple[str, ...] = ()
    nondifferentiable: tuple[int | str, ...] = ()
    rule: Hook | None = None
    forward: Hook | None = None
    derive: Callable[[tuple[Any, ...]], Any] | None = None
    parent: Gradient | None = None
    order: tuple[tuple[str, bool], ...] = ()
    watchers: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_derived(self) -> bool:
        return self.derive is not None and self.rule is None and self.reference is None

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher()

    def child(self, order: tuple[tuple[str, bool], ...] = ()) -> Gradient:
        child = replace(self, rule=None, forward=None, derive=None, parent=self, order=order, watchers=[])
        self.watchers.append(child.changed)
        return child

    def hooks(self) -> tuple[Hook | None, Hook | None]:
        """The forward function and the rule that apply."""
        if self.parent is None:
            return self.forward, self.rule
        forward, rule = self.parent.hooks()
        return self.forward or forward, self.rule or rule

    def functions(self) -> list[Callable[..., Any]]:
        """All that a compiled backward pass may have traced."""
        functions = [hook.function for hook in self.hooks() if hook]
        return functions if self.reference is None else [*functions, self.reference]

    def __tile_sources__(self) -> tuple[Any, ...]:
        rule = self.hooks()[1]
        return self.functions(), self.saved, self.nondifferentiable, rule and rule.materialize_grads


class Differentiable:
    """The decorators that kernels, factories and custom ops have."""

    _gradient: Gradient

    @overload
    def backward(self, rule: F, *, materialize_grads: bool = True) -> F: ...
    @overload
    def backward(self, *, materialize_grads: bool = True) -> Callable[[F], F]: ...
    def backward(self, rule: Any = None, *, materialize_grads: bool = True) -> Any:
        """Registers `rule(*output_gradients, **wanted)`, which returns a gradient for each tensor parameter.

        By name it may ask for any parameter, for what was saved, for `output`, and for the set of names `needs_grad`.
        Without `materialize_grads`, an output that was not used has None for its gradient, not zeros.
        """
        if rule is None:
            return partial(self.backward, materialize_grads=materialize_grads)
        self._gradient.rule = Hook(rule, materialize_grads)
        self._gradient.changed()
        return rule

    def forward(self, function: F) -> F:
        """Registers what runs in place of the op when a gradient is needed.

        By name it may ask for any parameter and for `needs_grad`. It returns the op's result, and a dict of further
        values that the gradient rule may ask for; or None, to have the op run as usual.
        """
        if self._gradient.saved:
            remedy = "Drop `saved=`, and return those tensors in the function's dict."
            raise TileError("An op cannot have both `saved=` and a forward function.", location_of(function), remedy)
        self._gradient.forward = Hook(function)
        self._gradient.changed()
        return function


def _parameter_names(reference: Callable[..., Any]) -> list[str]:
    """What a `functools.partial` has bound is left as it is."""
    bound = reference.keywords if isinstance(reference, partial) else {}
    if inspect.isbuiltin(reference.func if isinstance(reference, partial) else reference):
        return []
    function = reference.forward if isinstance(reference, torch.nn.Module) else reference
    found = inspect.signature(function).parameters.values()
    return [item.name for item in found if item.name not in bound and item.kind not in _STARRED]


def _builtin_keywords(reference: Callable[..., Any]) -> set[str]:
    """Of one of torch's, by its operator's schemas."""
    function, bound = (reference.func, reference.keywords) if isinstance(reference, partial) else (reference, {})
    packet = getattr(torch.ops.aten, function.__name__, None) if inspect.isbuiltin(function) else None
    schemas = [getattr(packet, name)._schema for name in packet.overloads()] if packet else []
    return {item.name for schema in schemas for item in schema.arguments} - bound.keys()


def constants_for(reference: Callable[..., Any], order: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a reference names, beside the run-time parameters in `order`."""
    numbers = [name for name in _builtin_keywords(reference) if isinstance(values.get(name), int | float)]
    names = *_parameter_names(reference), *numbers
    return {name: values[name] for name in names if name in values and name not in order}


def call_reference(reference: Callable[..., Any], order: list[str], values: Mapping[str, Any]) -> Any:
    names, constants = _parameter_names(reference), constants_for(reference, order, values)
    has_keyword_only = getattr(getattr(reference, "__code__", None), "co_kwonlyargcount", 0) > 0
    if set(names) >= set(order) and (has_keyword_only or names[: len(order)] != order):
        return reference(**{name: values[name] for name in order}, **constants)
    return reference(*[values[name] for name in order], **constants)
