"""One kernel's op: its registration with the dispatcher, and the test for calls that may go around it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch.autograd import forward_ad, profiler

from tile_dsl.ir.errors import TileError
from tile_dsl.library import namespace
from tile_dsl.library.fingerprints import fingerprint, tag_compile_caches
from tile_dsl.library.gradients import Differentiable, Gradient, record
from tile_dsl.library.schema import Schema

F = TypeVar("F", bound=Callable[..., Any])

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})

_function_modes = torch._C._is_torch_function_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transforms = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_serials = itertools.count()
_untagged: list[Operator] = []


def is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see every op."""
    return bool(
        _function_modes()
        or _dispatch_modes()
        or _transforms()
        or _jit_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_under_compile
def _defined_name(token: str) -> str:
    operator = namespace.operators[token]
    operator.define()
    assert operator.name is not None
    return operator.name


def traced_op(token: str) -> Any:
    """The op with that token, reached in a way that Dynamo can follow even if it is not defined yet."""
    return getattr(torch.ops.tile, _defined_name(token)).default


class Implementation(Protocol):
    """The arguments are the op's, with defaults filled in."""

    def _run(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]: ...

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]: ...

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Every value that a gradient rule may ask for, constants included."""

    def __tile_sources__(self) -> Iterable[Any]:
        """What `fingerprint` should look at."""


class Operator:
    """It is defined on first use, under the first of `names()` that is free.

    An operator takes over the name of an earlier one with the same `identity`.
    """

    def __init__(
        self,
        implementation: Implementation,
        schema: Schema,
        gradient: Gradient,
        stem: str,
        names: Callable[[], list[str]],
        identity: object = None,
    ) -> None:
        self.implementation, self.schema, self.gradient = implementation, schema, gradient
        self.stem, self.names, self.identity = stem, names, identity
        self.name: str | None = None
        self.token = f"kernel_{next(_serials)}"
        self._library: Any = None
        self._overload: Any = None
        self.was_traced = False
        self._tensors = [position for position, operand in enumerate(schema.operands) if operand.is_tensor]
        namespace.operators[self.token] = self

    def define(self) -> Any:
        """The op's default overload."""
        if self._overload is None:
            with namespace.lock:
                if self._overload is None:
                    self._register(namespace.claim(self, self.names()))
        return self._overload

    def _register(self, name: str) -> None:
        library = namespace.new_library()
        library.define(self.schema.text(name), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        library.impl(name, self._real, "CompositeExplicitAutograd")
        library.impl(name, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(f"{namespace.NAMESPACE}::{name}", self._fake, lib=library)
        self.name, self._library, self._overload = name, library, getattr(torch.ops.tile, name).default
        self.gradient.watchers.append(self.invalidate)
        _untagged.append(self)

    def undefine(self) -> None:
        assert self.name is not None
        name, overload = self.name, self._overload
        self.invalidate()
        self._library._destroy()
        vars(torch.ops.tile).pop(name, None)
        self.name = self._library = self._overload = None

        # The dispatcher has freed what these handles point to, and the user may still hold them.
        def successor(*arguments: Any, **keywords: Any) -> Any:
            return getattr(torch.ops.tile, name)(*arguments, **keywords)

        overload._op = overload.overloadpacket._op = successor

    def invalidate(self) -> None:
        """Compiled graphs hold the shapes and the gradient that they traced, and have no guard on either."""
        _untagged.append(self)
        if self.was_traced:
            self.was_traced = False
            torch.compiler.reset()

    def _real(self, *arguments: Any) -> Any:
        return self.schema.pack(self.implementation._run(self.schema.complete(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        # Tracing comes before the look-up in the disk cache. Ops that only a cached backward calls are never traced.
        if torch._guards.TracingContext.try_get() is not None:
            self.was_traced = True
            for operator in {self, *_untagged}:
                if operator.name is not None:
                    tag_compile_caches(operator.name, fingerprint(operator.implementation))
            _untagged.clear()
        return self.schema.pack(self.implementation._fake(self.schema.complete(arguments)))

    def _autograd(self, keys: torch._C.DispatchKeySet, *arguments: Any) -> Any:
        arguments = self.schema.complete(arguments)
        if forward_ad._current_level >= 0:
            self._refuse_tangents(arguments)

        def run(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return run(*arguments)
        call = Differentiable(self.stem, self.schema, self.gradient, run, self.implementation._named)
        return self.schema.pack(record(call, arguments))

    def _refuse_tangents(self, arguments: tuple[Any, ...]) -> None:
        unpack: Any = forward_ad.unpack_dual
        for position in self._tensors:
            if arguments[position] is not None and unpack(arguments[position]).tangent is not None:
                raise TileError(
                    f"`{self.stem}` has no forward-mode derivative.",
                    self.schema.operands[position].location,
                    "Wrap it in a torch.autograd.Function that defines `jvp`.",
                )
