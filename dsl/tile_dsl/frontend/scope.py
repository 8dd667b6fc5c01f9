"""The names of one call of a kernel or macro. Rewritten code reports every read and assignment here.

A body is traced once however often it runs, so a Python name cannot carry a value out of a run-time branch or from
one iteration of a device loop to the next. Such uses are refused; in the per-thread style, the trace starts again with
that name as a variable. Unrelated uses of one name are told apart by their web.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tile_dsl.frontend import control
from tile_dsl.frontend.arguments import Argument, Retrace
from tile_dsl.frontend.arms import ShortCircuiting
from tile_dsl.frontend.builder import Frame, changed_once, current
from tile_dsl.frontend.elements.formats import CodedParameter
from tile_dsl.frontend.loops import serial
from tile_dsl.frontend.scalar_types import Pointer, to_dtype
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.tensors import Element, Reference, Slice, Tensor
from tile_dsl.frontend.values import ScalarType, Value, is_literal
from tile_dsl.frontend.variables import VariableType, variable
from tile_dsl.frontend.watching import Watched, may_change
from tile_dsl.ir.dtypes import promote
from tile_dsl.ir.expr import Var, is_plain_constant

_USE_A_VARIABLE = "Make it mutable: `{} = T.alloc_var(dtype, init=...)` before {}."
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge},
    **{"Eq": operator.eq, "NotEq": operator.ne, "Is": operator.is_, "IsNot": operator.is_not},
    **{"In": lambda a, b: a in b, "NotIn": lambda a, b: a not in b},
}


@dataclass(frozen=True, eq=False)
class _Binding:
    value: Any
    frame: Frame
    web: int = 0
    is_carried: bool = False

    @property
    def is_valid(self) -> bool:
        return self.frame.is_open or not self.frame.is_control_flow


class Scope:
    def __init__(self, outer: Scope | None) -> None:
        """`outer` is that of the kernel or macro in which this macro was defined."""
        self.builder, self.outer = current("A macro"), outer
        self.entry, self.start = self.builder.frame, self.builder.made
        self.bindings: dict[str, _Binding] = {}
        self.carried = self.builder.carried if self.builder.macro_depth == 0 else None
        types = {key: VariableType.common(given) for key, given in (self.carried or {}).items()}
        self.variables = {key: variable(self.builder, key[0], kind) for key, kind in types.items()}

    def _carry(self, name: str, web: int, value: Any) -> None:
        """Starts the trace again, if `name` can become a variable that holds `value` and is not yet one."""
        if self.carried is not None and _is_scalar(value):
            given = self.carried.setdefault((name, web), set())
            before = VariableType.common(given) if given else None
            given.add(VariableType.of(value))
            if VariableType.common(given) != before:
                raise Retrace

    def _stored(self, name: str, web: int, value: Any) -> Reference:
        self._carry(name, web, value)
        (place := self.variables[name, web]).write(value)
        self.bindings[name] = _Binding(place, self.entry, web, is_carried=True)
        return place

    def begin(self) -> None:
        """Of an assignment. Only a variable that is made from now on can become what a name stands for."""
        self.start = self.builder.made

    def _is_new_variable(self, value: Any) -> bool:
        return isinstance(value, Reference) and self.builder.is_new(value.tensor.buffer, self.start)

    def _snapshot(self, value: Any) -> Any:
        return value if self._is_new_variable(value) else self.item(value)

    def copied(self, items: Any) -> Any:
        """A copy of a container holds the values that its variables have now."""
        if type(items) is dict:
            return {key: self._snapshot(item) for key, item in items.items()}
        return type(items)(map(self._snapshot, items)) if type(items) in (list, tuple) else items

    def item(self, value: Any) -> Any:
        return value.read() if isinstance(value, Reference) else value

    @property
    def traces_kernels(self) -> bool:
        return not self.builder.shapes_only or self.builder.open_launch is None

    def read(self, name: str, value: Any) -> Any:
        self._check_read(name)
        if may_change(value):
            self.watch(name, value)
            for arm in self.builder.arms[-1:]:
                arm.setdefault(id(value), Watched.of(name, value, here()))
        return self.item(value)

    def watch(self, name: str, value: Any) -> Any:
        """Sees that the loops and branches which were opened after `name` was bound leave `value` as it is."""
        binding, frame = self.bindings.get(name), self.builder.frame
        if frame.is_control_flow and frame is not (binding.frame if binding else None):
            if isinstance(value, Iterator):
                raise changed_once(f"The iterator `{name}`", frame, here())
            if id(value) not in frame.watched:
                frame.watched[id(value)] = Watched.of(name, value, here())
        return value

    def _check_read(self, name: str) -> None:
        binding = self.bindings.get(name)
        if binding is None:
            return self.outer._check_read(name) if self.outer else None
        if not binding.is_valid:
            self._carry(name, binding.web, binding.value)
            raise refuse(
                f"`{name}` was assigned in {binding.frame.describe()}, and has no value outside it.",
                _USE_A_VARIABLE.format(name, "that line") + " Or choose with `a if condition else b`.",
            )
        for frame in self.builder.frame.chain():
            if frame.depth <= binding.frame.depth:
                break
            if frame.kind != "branch":
                frame.outer_reads.add(binding)

    def parameter(self, name: str, value: Any) -> Any:
        if (name, 0) in self.variables:
            return self._stored(name, 0, value)
        is_unbound = isinstance(value, Reference | CodedParameter)
        return self._record(name, value if is_unbound else self._named(name, value))

    def declare(self, name: str, value: Any, annotation: Callable[[], Any]) -> Any:
        if not isinstance(value, Argument):
            return value
        kind = annotation()
        return value if kind is Pointer or isinstance(kind, Pointer) else self._record(name, value.declare(kind))

    def widened(self, value: Any, annotation: str) -> Any:
        """The value of `name: T.float32 = value`. An annotation never loses digits."""
        if not _is_scalar(value) or isinstance(value, Reference):
            return value
        own, wanted = VariableType.of(value).dtype, to_dtype(annotation)
        return ScalarType(wanted)(value) if own != wanted == promote(own, wanted) else value

    def assign(self, name: str, value: Any, web: int = 0) -> Any:
        """`name = value`: a store if `name` is a mutable variable, and otherwise a new binding."""
        old = self.bindings.get(name)
        is_variable = old is not None and isinstance(old.value, Reference) and old.frame.is_open and not old.is_carried
        if old is not None and is_variable and not self._is_new_variable(value) and (name, web) not in self.variables:
            old.value.write(value)
            return old.value
        return self.bind(name, value, web)

    def rebound(self, name: str, value: Any) -> Any:
        """By a plain function, to which `name` is nonlocal."""
        old = self.bindings.get(name)
        if old is None:
            return self.outer.rebound(name, value) if self.outer else value
        return self.assign(name, value) if isinstance(old.value, Reference) else value

    def assign_outer(self, name: str, old: Any, value: Any) -> Any:
        if not isinstance(old, Reference):
            raise refuse(
                f"`{name}` belongs to an enclosing scope, and is not a mutable variable.",
                "Return the new value, or make it with T.alloc_var.",
            )
        old.write(value)
        return old

    def bind(self, name: str, value: Any, web: int = 0) -> Any:
        if (name, web) in self.variables:
            return self._stored(name, web, value)
        old = self.bindings.get(name)
        if old is not None and not old.is_carried:
            if old.is_valid and old.value is value and old.web == web:
                return value
            is_shadowed = isinstance(old.value, Tensor | Argument) and isinstance(value, Value)  # nothing is carried
            is_shadowed |= self.builder.is_tilelang and self.builder.frame.kind == "branch"
            for frame in self.builder.frame.chain():
                if frame.is_control_flow and old in frame.outer_reads and not is_shadowed:
                    self._carry(name, old.web, old.value if _is_scalar(value) else None)
                    raise refuse(
                        f"`{name}` is read and then assigned in {frame.describe()}, but a plain name "
                        "cannot carry a value from one iteration to the next.",
                        _USE_A_VARIABLE.format(name, "the loop") + " Or give the new value another name.",
                    )
        return self._record(name, self._named(name, self._snapshot(value)), web)

    def _record(self, name: str, value: Any, web: int = 0) -> Any:
        self.bindings[name] = _Binding(value, self.builder.frame, web)
        return value

    def _named(self, name: str, value: Any) -> Any:
        builder = self.builder
        if isinstance(value, Reference) and builder.offer_name(value.tensor.buffer, name):
            return value
        if isinstance(value, Value):
            expr = value.use()
            if isinstance(expr, Var):
                builder.offer_name(expr, name)
            expr = builder.let(name, expr) if builder.can_bind else expr
            return value.bound_to(expr)
        if isinstance(value, Tensor):
            builder.offer_name(value.buffer, name)
        elif hasattr(type(value), "name_as"):
            value.name_as(builder, name)
        elif isinstance(value, list | tuple):
            for position, item in enumerate(value):
                tensor = item.tensor if isinstance(item, Reference) else item
                if isinstance(tensor, Tensor):
                    builder.offer_name(tensor.buffer, f"{name}_{position}")
        return value

    def unpack(self, value: Any, count: int, has_star: bool) -> tuple[Any, ...]:
        """Reads every item before any is assigned, so that `a, b = b, a` swaps."""
        items = (value,) if isinstance(value, Value) else tuple(value)
        if len(items) < count - 1 if has_star else len(items) != count:
            raise refuse(f"{count} names are given for {len(items)} values.", "Give one name for each value.")
        return tuple(map(self._snapshot, items))

    def target(self, container: Any, root: str | None) -> Any:
        """What to subscript in `container[key] = value`."""
        if isinstance(container, Tensor | Slice | Element | Argument):
            return container
        return _Container(self, container, root)

    def changed(self, container: Any, root: str | None) -> Any:
        """Checks a change to a Python object, which happens once however often the code around it runs."""
        binding = self.bindings.get(root or "")
        frame = self.builder.frame
        if frame.is_control_flow and frame is not (binding.frame if binding else None):
            raise changed_once(f"A Python {type(container).__name__}", frame, here())
        return container

    def method_owner(self, owner: Any, root: str | None) -> Any:
        return self.changed(owner, root) if isinstance(owner, list | dict | set) else owner

    def result(self, value: Any) -> Any:
        frame = self.builder.frame
        if frame is not self.entry:
            raise refuse(
                f"`return` cannot leave {frame.describe()}.",
                "Put the remaining code under an `if`, and return a variable made by T.alloc_var at the end.",
            )
        return value

    def range(self, function: Any, *bounds: Any) -> Any:
        """The `range(...)` of a `for` statement."""
        if function is builtins.range and self.builder.open_launch is not None:
            return serial(*bounds)
        return function(*bounds)

    def for_loop(self, iterable: Any) -> control.ForLoop:
        if isinstance(iterable, builtins.range):
            iterable = self.range(builtins.range, iterable.start, iterable.stop, iterable.step)
        return control.ForLoop(self.builder, iterable)

    def while_loop(self, is_endless: bool, *counters: str) -> control.WhileLoop:
        """Once its `counters` are variables, it is a device loop, which a run-time branch may leave."""

        def carry_counters() -> None:
            for name in (name for name in counters if name in self.bindings):
                self._carry(name, self.bindings[name].web, self.bindings[name].value)

        return control.WhileLoop(self.builder, is_endless, carry_counters)

    def branch(self, test: Any) -> control.Branch:
        return control.Branch(self.builder, test)

    def conditional(self, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return control.conditional(self.builder, test, if_true, if_false)

    def logical(self, op: str, left: Any, *others: Callable[[], Any]) -> Any:
        return control.logical(self.builder, op, left, *others)

    def short_circuit(self, function: Any, *arguments: Callable[[], Any]) -> Any:
        if isinstance(function, ShortCircuiting):
            return function.lazily(self.builder, arguments)
        return function(*(argument() for argument in arguments))

    def negated_index(self, index: Any) -> Any:
        """An index that is written with a leading minus, as in `X[-1 - i]`; or such a slice as `X[:-n]`."""
        if isinstance(index, slice):
            end = index.start if index.stop is None else index.stop
            if isinstance(end, Value) and not is_plain_constant(end.use()):
                remedy = "Add the size of the axis, as in `X[: N - n]`."
                raise refuse("Only a Python constant counts from the end.", remedy)
        expr = index.use() if isinstance(index, Value) else None
        if expr and expr.dtype.is_integer and not is_plain_constant(expr) and self.builder.ranges.bounds(expr)[1] < 0:
            raise refuse(
                "This index is always negative, and only a Python constant counts from the end.",
                "Add the size of the axis, as in `X[N - 1 - i]`.",
            )
        return index

    def logical_not(self, value: Any) -> Any:
        return control.logical_not(value)

    def compare(self, left: Any, *links: tuple[str, Callable[[], Any]]) -> Any:
        """`a < b < c`, which evaluates `b` once."""
        (op, operand), *rest = links
        right = operand()
        holds = _COMPARISONS[op](left, right)
        return self.logical("and", holds, lambda: self.compare(right, *rest)) if rest else holds

    def assertion(self, test: Any, message: Callable[[], Any]) -> None:
        control.assertion(self.builder, test, message)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Value) or is_literal(value)


class _Container:
    """A Python list or dict on the left of `=`. Assigning to an item that is a mutable variable stores to it."""

    def __init__(self, scope: Scope, items: Any, root: str | None) -> None:
        self.scope, self.items, self.root = scope, items, root

    def __getitem__(self, key: Any) -> Any:
        return self.items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        old = self.items.get(key) if isinstance(self.items, dict) else self.items[key]
        if isinstance(old, Reference):
            old.write(value)
        else:
            self.scope.changed(self.items, self.root)[key] = value
