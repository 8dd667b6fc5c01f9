"""Ties a graph that Dynamo is making to the Python state that its kernels read, which Dynamo does not see."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from types import CellType, ModuleType
from typing import Any, Protocol

import torch

from tile_dsl.library.fingerprints import tag_this_graph


class Reading(Protocol):
    @property
    def owner(self) -> Any: ...
    @property
    def key(self) -> Any: ...
    @property
    def value(self) -> Any: ...


def _translator() -> Any:
    """Dynamo's, if this thread is inside it."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(module.tls, "current_tx", None) if module else None


def is_making_graph() -> bool:
    return torch._guards.TracingContext.try_get() is not None and _translator() is not None


def guard(kernel: str, read: Callable[[], Any]) -> None:
    """Has the graph compiled again, and not from torch's disk cache, once what `read` gives has changed."""

    def add(builder: Any, _: Any) -> None:
        # Read again: tracing may since have changed it, and Dynamo insists that a new guard holds.
        reason = f"the Python state that the tile kernel `{kernel}` reads is unchanged"
        builder.add_python_lambda_leaf_guard_to_root(["unchanged()"], [reason], {"unchanged": read().compiled()})

    tag_this_graph(reading.value for reading in read())
    _install(add)


def _local(name: str) -> Any:
    """Dynamo's stand-in for a variable of the function that it is tracing."""
    return _translator().output.current_tx.symbolic_locals[name].realize()


def objects_in(name: str) -> list[Any]:
    """The object that a traced variable holds, to which the graph is then tied; or none, if it does not exist yet."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import UserDefinedObjectVariable, UserFunctionVariable

    variable = _local(name)
    is_function = type(variable) is UserFunctionVariable
    is_object = isinstance(variable, UserDefinedObjectVariable) and not isinstance(variable.value, tuple)
    if variable.source is not None and (is_function or is_object):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return [variable.fn if is_function else variable.value]
    return [variable.as_python_constant()] if variable.is_python_constant() else []


def signed_zero(name: str) -> float:
    """Of a traced variable that equals 0.0. Dynamo's own guards, and its symbols, take -0.0 for the same."""
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards

    def add(builder: Any, _: Any) -> None:
        for other in list(guards):
            if getattr(other.create_fn, "__name__", "") in ("CONSTANT_MATCH", "EQUALS_MATCH", "TYPE_MATCH"):
                value = builder.get(other)
                if type(value) is float and value == 0:
                    test = f"copysign(1, {builder.arg_ref(other)}) == {math.copysign(1, value)}"
                    builder.add_python_lambda_leaf_guard_to_root([test], [test], {"copysign": math.copysign})

    _install(add)
    variable = _local(name)
    return float(variable.sym_num.node.hint if hasattr(variable, "sym_num") else variable.as_python_constant())


def _install(add: Callable[[Any, Any], None]) -> None:
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    install_guard(GlobalStateSource().make_guard(add))


def has_pending_change(readings: Iterable[Reading], tensors: list[torch.Tensor]) -> bool:
    """Whether the function being compiled has changed any of this. Dynamo defers that until the graph has run."""
    output = _translator().output
    for argument in output.graphargs:
        is_read = any(argument.example is tensor for tensor in tensors)
        if is_read and argument.fake_tensor is not None and argument.fake_tensor._version:
            return True
    effects, changed = output.side_effects, dict[int, Any]()
    for item in effects.keepalive:
        variable = effects.id_to_variable.get(id(item))
        if variable is not None and variable.mutation_type is not None and effects.is_modified(variable):
            is_container = isinstance(item, dict | list | set | CellType)
            changed[id(item)] = None if is_container else effects.store_attr_mutations.get(variable)
            if type(variable).__name__ == "NewGlobalVariable":
                changed.setdefault(id(output.global_scope), set()).update(changed[id(item)])
            elif hasattr(item, "__dict__") and not isinstance(item, type):
                changed[id(vars(item))] = changed[id(item)]
    for reading in readings:
        for owner in _holders(reading.owner):
            names = changed.get(id(owner), ())
            if names is None or (reading.key in names if isinstance(reading.key, str) else names):
                return True
    return False


def _holders(owner: Any) -> tuple[Any, ...]:
    """Where a change could show in `owner`'s attributes."""
    if isinstance(owner, ModuleType):
        return owner, vars(owner)
    return owner, *(owner if isinstance(owner, type) else type(owner)).__mro__
