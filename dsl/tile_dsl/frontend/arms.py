"""Operands that are not always evaluated: the arms of a conditional, and what follows `and` or `or`.

Python traces each of them once, whichever is taken. Those that emit statements have them moved under a branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

from tile_dsl.analysis.effects import effects
from tile_dsl.frontend.builder import Builder, active
from tile_dsl.frontend.elements.vectors import Vector
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Element
from tile_dsl.frontend.values import Value, truth
from tile_dsl.frontend.variables import VariableType, variable
from tile_dsl.ir.errors import Location, ProgramError
from tile_dsl.ir.explicit import ExternalCall, WarpOperation
from tile_dsl.ir.stmt import Assert, Block, If, Print, Stmt
from tile_dsl.ir.visit import allocated, find_all, loads, walk

P = ParamSpec("P")
R = TypeVar("R")


def evaluated_if(builder: Builder, guard: Callable[[], Any], arm: Callable[[], Any], may_run_anyway: bool) -> Any:
    """The value of `arm`, whose statements run where `guard` holds. With `may_run_anyway`, harmless ones always do."""
    start = len(builder.frame.statements)
    value = arm() if may_run_anyway else _watched(builder, arm)
    emitted = tuple(builder.frame.statements[start:])
    if builder.open_launch is None or not emitted:
        # A later arm's statements would have its loads made before them.
        def guarded(each: Any) -> Any:
            reads = type(each) in (Value, Element) and loads(each.use())
            return Value(each.use(), truth(guard())) if reads else each

        return itemwise(guarded, value)
    shows = _has_side_effects(emitted)
    if exchanges := find_all(emitted, WarpOperation):
        if shows:
            message = f"Every lane must reach {exchanges[0].function}, but this arm also has side effects."
            raise refuse(message, "Assign the result of the warp operation to a name on a line above.")
        return value
    if may_run_anyway and not shows:
        return value
    end, carried = len(builder.frame.statements), []

    def declared(each: Value) -> Value:
        carried.append((variable(builder, "arm", VariableType.of(each)), each))
        return each

    _with_scalars(value, declared)
    declaration = builder.frame.statements[end:]
    for result, each in carried:
        result.write(each)
    body = tuple(stmt for stmt in builder.take_back(start) if stmt not in declaration)
    for stmt in (*declaration, If(truth(guard()), body)):
        builder.emit(stmt)
    results = (result.read() for result, _ in carried)
    return _with_scalars(value, lambda _: next(results))


def itemwise(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Arms may be tuples of one length."""
    if not isinstance(first, tuple) or any(type(each) is not type(first) or len(each) != len(first) for each in others):
        return function(first, *others)
    items = [itemwise(function, *each) for each in zip(first, *others, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else tuple(items)


def _with_scalars(value: Any, replaced: Callable[[Value], Any]) -> Any:
    def within(each: Any) -> Any:
        if isinstance(each, Vector):
            return Vector(map(replaced, each))
        return replaced(each) if isinstance(each, Value) else each

    return itemwise(within, value)


def _watched(builder: Builder, arm: Callable[[], Any]) -> Any:
    builder.arms.append({})
    value = arm()
    for watched in builder.arms.pop().values():
        if watched.has_changed:
            message = f"What `{watched.name}` holds is changed under a run-time condition, but Python runs both arms."
            raise ProgramError(message, watched.location, "Change it on a line of its own.")
    return value


def _has_side_effects(block: Block) -> bool:
    calls = (stmt for stmt in walk(block) if not isinstance(stmt, WarpOperation))
    changed = effects(block).changed - allocated(block)
    return bool(changed) or any(isinstance(stmt, Print | Assert | ExternalCall) for stmt in calls)


class ShortCircuiting(Generic[P, R]):
    """A function that needs each argument after the first only where `needs(*earlier arguments)` holds."""

    def __init__(self, needs: Callable[..., Any], function: Callable[P, R]) -> None:
        self._needs, self._function = needs, function
        functools.update_wrapper(self, function)

    def lazily(self, builder: Builder, arguments: Iterable[Callable[[], Any]]) -> R:
        """The call that rewritten code makes."""
        values: list[Any] = []
        for argument in arguments:
            guard = functools.partial(self._needs, *values)
            values.append(evaluated_if(builder, guard, argument, may_run_anyway=True) if values else argument())
        call: Callable[..., R] = self._function
        return call(*values)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Plain Python has already evaluated the arguments, side effects and all."""
        builder, first = active(), arguments[0] if arguments else next(iter(keywords.values()), None)
        if builder is not None and _has_side_effects(_emitted_by_arguments(builder, after=first)):
            raise refuse(
                f"The side effects in this argument of T.{self._function.__name__} would happen everywhere.",
                "Put @T.macro on the function that holds this line, and write `a if condition else b`.",
            )
        return self._function(*arguments, **keywords)


def short_circuiting(needs: Callable[..., Any]) -> Callable[[Callable[P, R]], ShortCircuiting[P, R]]:
    return lambda function: ShortCircuiting(needs, function)


def _emitted_by_arguments(builder: Builder, after: Any) -> Block:
    """The statements since the value `after` was made, as far as they come from within the user's current call."""
    latest = builder.frame.statements[after.position_in(builder.frame) if isinstance(after, Value) else 0 :]
    call = here() if latest else None
    found: list[Stmt] = []
    for stmt in reversed(latest):
        if call is None or not _is_within(stmt.location, call):
            break
        found.append(stmt)
    return tuple(reversed(found))


def _is_within(place: Location | None, call: Location) -> bool:
    while place is not None and (place.file, place.caller) != (call.file, call.caller):
        place = place.caller
    if place is None or (place.line, place.column) < (call.line, call.column):
        return False
    return place.offset < call.offset if call.offset else place != call
