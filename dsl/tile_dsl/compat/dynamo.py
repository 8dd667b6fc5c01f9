"""The private parts of torch.compile: guards on Python state that Dynamo does not see, symbolic floats, cache keys."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CellType, ModuleType
from typing import Any, Protocol, TypeVar

import torch
import torch.compiler.config
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import unset_fake_temporarily

F = TypeVar("F", bound=Callable[..., Any])

untraced: Any = _disable_dynamo  # a call of what it gives breaks the graph
with_real_tensors: Any = unset_fake_temporarily
tracing_context: Callable[[], Any] = torch._guards.TracingContext.try_get  # None unless a graph is being compiled


class Reading(Protocol):
    @property
    def owner(self) -> Any: ...
    @property
    def key(self) -> Any: ...


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def extend_cache_key_tag(extend: Callable[[str], str]) -> None:
    """On each reading, since a value that is set holds only in one thread, and only until the user sets their own."""
    tag = property(lambda config: extend(config.__getattr__("cache_key_tag")))
    type(torch.compiler.config).cache_key_tag = tag  # type: ignore[attr-defined]


def shorten_inductors_messages() -> None:
    """Before torch 2.13, Inductor prints all that led to each new op's operands, even if its log is off.

    Along a chain of custom ops, that text doubles with every residual connection, and a deep model never compiles.
    """
    if torch.__version__ < "2.13":
        from torch._inductor.exc import OperatorIssue

        def describe(target: Any, args: list[Any], kwargs: dict[str, Any]) -> str:
            return f"  target: {target}\n  args: {', '.join(type(each).__name__ for each in (*args, *kwargs.values()))}"

        OperatorIssue.operator_str = staticmethod(describe)  # type: ignore[method-assign]


def is_symbolic_float(value: Any) -> bool:
    """Code that Dynamo traces sees one as a plain float."""
    if torch.compiler.is_dynamo_compiling():
        return isinstance(value, float) and not torch.fx.experimental.symbolic_shapes.has_static_value(value)
    return isinstance(value, torch.SymFloat)


def example_of(value: torch.SymFloat) -> float | None:
    """Its value in the call that is being traced, without a guard on that. None if that depends on a tensor's data."""
    return None if value.node.hint is None else float(value.node.hint)


def specialise_shaping_floats(arguments: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Guards on each symbolic float that the shape of an output depends on."""
    sizes = [size for output in outputs if output is not None for size in output.shape]
    symbols = {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
    for value in arguments:
        if isinstance(value, torch.SymFloat) and value.node.expr.free_symbols & symbols:
            float(value)


def _translator() -> Any:
    """Dynamo's, if this thread is inside it."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return getattr(module.tls, "current_tx", None) if module else None


def is_making_graph() -> bool:
    return tracing_context() is not None and _translator() is not None


def guard(make_test: Callable[[], Callable[[], bool]], reason: str) -> None:
    """The graph is used only while a test holds. That is made once tracing has ended."""

    def add(builder: Any, _: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["unchanged()"], [reason], {"unchanged": make_test()})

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
    guards = tracing_context().guards_context.dynamo_guards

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
    from torch._dynamo.variables import NewGlobalVariable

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
            if isinstance(variable, NewGlobalVariable):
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
