"""One op, whether a kernel or a Python function is behind it: all that it registers with the dispatcher."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import is_grad_enabled

from tile_dsl.compat import dispatcher, dynamo
from tile_dsl.compat.dispatcher import any_requires_grad, dual_level, reaches_device
from tile_dsl.ir.errors import TileError
from tile_dsl.library import namespace, scalars
from tile_dsl.library.autograd import Derivatives, Redispatch, has_tangents
from tile_dsl.library.casts import AutocastRule, casts_for
from tile_dsl.library.fingerprints import fingerprint, tag_compile_caches
from tile_dsl.library.gradients import Gradient
from tile_dsl.library.replay import Replays
from tile_dsl.library.replayed_autograd import RecordedReplays
from tile_dsl.library.schema import Schema, tensors_in

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_serials = itertools.count()
_untagged: list[Operator] = []


def is_plain_call(*tensors: torch.Tensor) -> bool:
    """Whether nothing but the device would see an op on these tensors, so that a rule may launch kernels itself."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_meta or not dispatcher.has_storage(tensor):
            return False
    return not (torch.compiler.is_dynamo_compiling() or dispatcher.is_observed())


class Implementation(Protocol):
    """The arguments are the op's, with defaults filled in. A float may be symbolic, or a 0-d tensor."""

    _has_fake: bool  # False if `_fake` runs the op's own code, and so needs fake tensors
    _loops_under_vmap: bool  # rather than running the reference

    def _execute(self, *arguments: Any) -> Any:
        """The op's result, for real tensors."""

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]: ...

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Every value that a gradient rule may ask for, constants included."""

    def _guard_gradient(self, arguments: tuple[Any, ...]) -> None:
        """Ties the graph that Dynamo is making to the Python state that the gradient reads."""

    def __tile_sources__(self) -> Iterable[Any]:
        """What `fingerprint` should look at."""


class Operator:
    """A `namespace.Holder`. A reserved one keeps its first name, and has only the default overload."""

    def __init__(
        self,
        implementation: Implementation,
        schema: Schema,
        gradient: Gradient,
        autocast: AutocastRule,
        stem: str,
        names: Callable[[], list[str]],
        identity: object = None,
        is_reserved: bool = False,
        replay: bool = False,
    ) -> None:
        self.implementation, self.schema, self.gradient, self.autocast = implementation, schema, gradient, autocast
        self.stem, self.names, self.identity, self.is_reserved = stem, names, identity, is_reserved
        self.name: str | None = None
        self.token = f"kernel_{next(_serials)}"
        self.was_traced = False
        self.floats = tuple(at for at, item in enumerate(schema.operands) if item.is_float and not is_reserved)
        self.cast = casts_for(stem, schema, autocast)
        self.derivatives = Derivatives(stem, schema, gradient, implementation._named, is_reserved)
        # For real tensors: the op with no gradient, and as a node of the graph.
        self.execute: Callable[..., Any] = implementation._execute
        self.record: Callable[..., Any] = lambda *arguments: self.derivatives.record(self.execute, arguments)
        self.replays: tuple[Replays, ...] = ()  # of those two
        if replay:
            self.replays = Replays(self.execute), RecordedReplays(self.derivatives, self.execute)
            self.execute, self.record = (each.call for each in self.replays)
            gradient.watchers.append(self.replays[1].clear)
        self._defaults = tuple(operand.default for operand in schema.operands)
        self._library: Any = None
        self._overload: Any = None
        namespace.operators[self.token] = self

    def define(self) -> Any:
        """The op's default overload."""
        if self._overload is None:
            with namespace.lock:
                if self._overload is None:
                    self._register(namespace.claim(self, self.names()))
        return self._overload

    def _register(self, name: str) -> None:
        library, defaults = namespace.new_library(), self._defaults
        # The dispatcher leaves out trailing arguments that equal their defaults.
        self._add(library, name, self.schema, lambda given, _: given + defaults[len(given) :])
        if self.floats:
            merged = partial(scalars.merged, self.stem, self.schema, self.floats)
            for overload, tags in (("dynamic", ()), ("host", (torch.Tag.cudagraph_unsafe,))):
                self._add(library, f"{name}.{overload}", scalars.overload_schema(self.schema, overload), merged, *tags)
            dispatcher.when_functionalised(library, getattr(torch.ops.tile, name).dynamic, self._lowered)
        self.name, self._library, self._overload = name, library, getattr(torch.ops.tile, name).default
        self.gradient.watchers.append(self.invalidate)
        _untagged.append(self)

    def _add(self, library: Any, overload: str, schema: Schema, read: Callable[..., Any], *tags: torch.Tag) -> None:
        """`read` gives the op's arguments from this overload's, and from whether the tensors are real."""
        execute, defaults, is_default = self.execute, self._defaults, schema is self.schema
        count = len(defaults)

        def differentiable(keys: Any, *given: Any) -> Any:
            if not is_default:
                arguments = read(given, reaches_device(keys.raw_repr()))
            else:
                arguments = given if len(given) == count else given + defaults[len(given) :]
            if (is_grad_enabled() and any_requires_grad(*arguments)) or dual_level() >= 0:
                return self._differentiated(keys, arguments)
            if reaches_device(keys.raw_repr()):  # a second trip through the dispatcher would cost as much as a launch
                return execute(*arguments)
            return dispatcher.below_autograd(handle, keys, given)

        library.define(overload + schema.text(), tags=(*_TAGS, *tags))
        library.impl(overload, lambda *given: execute(*read(given, True)), "CompositeExplicitAutograd")
        library.impl(overload, differentiable, "Autograd", with_keyset=True)
        qualified = f"{namespace.NAMESPACE}::{overload}"
        torch.library.register_fake(qualified, lambda *given: self._fake(read(given, False)), lib=library)
        if self.gradient.derive or (self.gradient.reference is not None and not self.implementation._loops_under_vmap):
            # Above torch.func's interpreters, so that the reference may itself hold an autograd.Function.
            library.impl(overload, lambda *given: self._by_reference(read(given, False)), dispatcher.TRANSFORMS_KEY)
        for key in dispatcher.AUTOCAST_KEYS if self.cast else ():
            library.impl(overload, lambda *given: self._under_autocast(read(given, False)), key)
        name, _, variant = overload.partition(".")
        handle = getattr(getattr(torch.ops.tile, name), variant or "default")

    def undefine(self) -> None:
        assert self.name is not None
        self.invalidate()
        dispatcher.undefine(self._library, namespace.NAMESPACE, self.name)
        self.name = self._library = self._overload = None

    def invalidate(self) -> None:
        """Compiled graphs hold the shapes and the gradient that they traced, and have no guard on either."""
        _untagged.append(self)
        if self.was_traced:
            self.was_traced = False
            torch.compiler.reset()

    def call(self, arguments: Sequence[Any]) -> Any:
        """Through the dispatcher."""
        overload, given = self._overload_for(arguments)
        return overload(*given)

    def _overload_for(self, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        if self.floats and scalars.has_dynamic_float(self.floats, arguments):
            return self.define().overloadpacket.dynamic, scalars.split(self.floats, arguments)
        return self.define(), arguments

    def _lowered(self, *given: Any) -> tuple[Any, Sequence[Any]]:
        packet, on_host = self._overload.overloadpacket, scalars.on_host(self.floats, given)
        return (packet.dynamic, given) if on_host is None else (packet.host, on_host)

    def _fake(self, arguments: tuple[Any, ...]) -> Any:
        self._note_trace(arguments)
        outputs = self.implementation._fake(arguments)
        if self.floats:
            dynamo.specialise_shaping_floats(arguments, outputs)
        return self.schema.pack(outputs)

    def _note_trace(self, arguments: tuple[Any, ...]) -> None:
        # Tracing comes before the look-up in the disk cache. Ops that only a cached backward calls are never traced.
        if dynamo.tracing_context() is not None:
            self.was_traced = True
            dynamo.shorten_inductors_messages()
            for operator in {self, *_untagged}:
                if operator.name is not None:
                    tag_compile_caches(operator.name, fingerprint(operator.implementation))
            _untagged.clear()
            # A reserved op is a package's, whose own state is no concern of the user's graph.
            if not self.is_reserved and dynamo.is_making_graph() and any_requires_grad(*arguments):
                self.implementation._guard_gradient(arguments)

    def _under_autocast(self, arguments: tuple[Any, ...]) -> Any:
        assert self.cast is not None
        arguments = self.cast(arguments)
        with dispatcher.without_autocast():
            return self.call(arguments)

    def _differentiated(self, keys: Any, arguments: tuple[Any, ...]) -> Any:
        """For a call that needs a gradient, or that is made in forward mode."""
        is_dual = dual_level() >= 0
        if self.gradient.is_derived:
            self._note_trace(arguments)
            return self._by_reference(arguments)
        is_recorded = not is_dual or (is_grad_enabled() and any_requires_grad(*arguments))
        if (is_dual and has_tangents(arguments)) or (is_recorded and dispatcher.is_transforming()):
            return self._by_reference(arguments)
        if reaches_device(keys.raw_repr()):
            return self.record(*arguments) if is_recorded else self.execute(*arguments)
        run = Redispatch(self._redispatch, keys)
        if self.gradient.hooks()[0] is not None:  # it will stand in for the op, and so for the fake
            self._note_trace(arguments)
        return self.derivatives.record(run, arguments) if is_recorded else run(*arguments)

    def _redispatch(self, keys: Any, *arguments: Any) -> Any:
        overload, given = self._overload_for(arguments)
        return dispatcher.below_autograd(overload, keys, given)

    def _by_reference(self, arguments: tuple[Any, ...]) -> Any:
        """Forward mode and torch.func follow the torch functions that the reference calls."""
        if self.gradient.reference is None and not self.gradient.is_derived:
            remedy = "Use backward mode, or torch's own functions." if self.is_reserved else "Give it a `reference=`."
            raise TileError(f"`{self.stem}` has no forward-mode derivative, and none for torch.func.", remedy=remedy)
        arguments = self.cast(arguments) if self.cast and dispatcher.is_autocasting() else arguments
        with dispatcher.without_autocast():
            if self.gradient.derive and self.gradient.is_derived:
                return self.schema.pack(self.gradient.derive(arguments))
            likes = self.implementation._fake(arguments) if self.implementation._has_fake else []
            outputs = self.derivatives.by_reference(self.implementation._named(arguments))
        for at, like in enumerate(tensors_in(likes[: len(outputs)])):
            outputs[at] = outputs[at].to(like.dtype)
        outputs += [torch.empty(0) for _ in self.gradient.saved]
        constant = self.derivatives.constant_outputs
        return self.schema.pack([item.detach() if at in constant else item for at, item in enumerate(outputs)])


@dynamo.constant_under_compile
def _defined_name(token: str) -> str:
    operator = namespace.operators[token]
    operator.define()
    assert operator.name is not None
    return operator.name


def traced_op(token: str) -> Any:
    """The packet of the op with that token, reached in a way that Dynamo can follow even if it is not defined yet."""
    return getattr(torch.ops.tile, _defined_name(token))


def traced_call(token: str, floats: tuple[int, ...], arguments: Sequence[Any]) -> Any:
    """`Operator.call`, for Dynamo."""
    if scalars.has_dynamic_float(floats, arguments):
        return traced_op(token).dynamic(*scalars.split(floats, arguments))
    return traced_op(token).default(*arguments)
