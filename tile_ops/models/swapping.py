"""A module is accelerated by giving it a subclass of its own class. It stays the same object, with the same state."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any, ClassVar, NamedTuple, NoReturn

from torch import nn

from tile_dsl import TileError
from tile_ops.compat.checkpointing import as_in_forward
from tile_ops.compat.functions import named_as
from tile_ops.compat.patches import Bindings, is_rebound, library_bindings
from tile_ops.compat.torch_internals import is_wrapper_class
from tile_ops.models.forwards import read_form, read_with_bindings

# Of every attribute that is added to a module, so that the undo finds them all, and none hides the module's own.
PREFIX = "_tile_"


class Status(NamedTuple):
    """`detail` says what a module runs if it is `replaced`, and otherwise why it is not."""

    replaced: bool
    detail: str


class Swapped:
    """The base of the mixins that go in front of a module's class."""

    _tile_mixin: ClassVar[type[Swapped]]
    _tile_original: ClassVar[Any]
    _tile_read: ClassVar[Any]  # its `forward`, when the subclass was made
    _tile_public: ClassVar[Any]  # and the subclass's
    _tile_bindings: ClassVar[Bindings]  # what it stands for
    _tile_runs: ClassVar[str] = ""  # its operators, for the report; none for a container
    # Whether it has `_tile_adding(residual, ...)`: a call whose result, or first result, has the residual added.
    # `_tile_last()` is then the child that would add it.
    _tile_adds: ClassVar[bool] = False
    _tile_returns_tuple: ClassVar[bool] = False
    _tile_fallback: str | None = None  # why a call went to torch, if one did

    @classmethod
    def _tile_bind(cls, original: Any) -> Bindings:
        return ((original, "forward", original.forward),)

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        """What the subclass of `original` defines."""
        return {}

    def _tile_status(self) -> Status:
        return Status(True, self._tile_runs)

    def _tile_is_patched(self) -> bool:
        """Whether the original class's `forward`, or a function that it calls, is not the one that we stand for."""
        return is_rebound(self._tile_bindings)

    def _tile_is_wrapped(self: Any) -> bool:
        """Whether the subclass has been given another `forward`."""
        kind = type(self)
        return as_in_forward(kind, kind.forward is not kind._tile_public)

    def __prepare_scriptable__(self) -> NoReturn:
        message = f"`torch.jit.script` cannot compile an accelerated {type(self).__name__}"
        raise TileError(message, remedy="call tile_ops.restore(model) first, or use torch.compile")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass cannot be found by name, so it is made again."""
        reduced: Any = super().__reduce_ex__(2)
        return _new_swapped, (self._tile_mixin, self._tile_original), *reduced[2:]


class Known(Swapped):
    """For a library's layer, whose `forward` is known without being read."""

    _tile_calls: ClassVar[tuple[str, ...]] = ()  # the functions of `F` that do its work

    @classmethod
    def _tile_bind(cls, original: Any) -> Bindings:
        return library_bindings(original, *cls._tile_calls)


class Rewritten(Swapped):
    """For a class whose `forward` of one tensor matches `_tile_pattern`. `_tile_forward` computes the same."""

    _tile_pattern: ClassVar[Any]
    _tile_form: ClassVar[Any]  # what the pattern found
    _tile_helpers: ClassVar[tuple[tuple[str, Any], ...]]  # the other methods that were read

    @classmethod
    def _tile_bind(cls, original: Any) -> Bindings:
        # A `Sequential` has no form.
        return read_with_bindings(original, cls._tile_pattern, original.forward)[1] or library_bindings(original)

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        helpers = tuple((name, value) for holder, name, value in cls._tile_bind(original)[1:] if holder is original)
        return {"_tile_form": read_form(original, cls._tile_pattern), "_tile_helpers": helpers}

    def _tile_is_patched(self) -> bool:
        kind, is_overridden = type(self), False
        for name, helper in kind._tile_helpers:
            is_overridden = is_overridden or name in self.__dict__ or getattr(kind, name) is not helper
        return is_rebound(kind._tile_bindings, is_overridden)

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, *args, **named)
        return self._tile_forward(*args, *named.values())


def swap(module: nn.Module, mixin: type) -> None:
    module.__class__ = _with_base(type(module), _subclass(mixin, own_class(module)))


def unswap(module: nn.Module) -> None:
    if isinstance(module, Swapped):
        module.__class__ = _with_base(type(module), module._tile_original)
    for name in [name for name in vars(module) if name.startswith(PREFIX)]:
        del vars(module)[name]


def own_class(module: nn.Module) -> Any:
    """The class that the module's author gave it."""
    found = type(module)
    while is_wrapper_class(found):
        found = found.__bases__[-1]
    return vars(found).get("_tile_original", found)


def _with_base(found: type, base: type) -> Any:
    """FSDP2 and parametrisations expect to find the module's class just below their own."""
    if not is_wrapper_class(found):
        return base
    *others, inner = found.__bases__
    # transformers gives each subclass of a layer a `forward`, which calls that of the base that it had then.
    namespace = {name: value for name, value in vars(found).items() if name != "forward"}
    return type(found.__name__, (*others, _with_base(inner, base)), namespace)


def _subclass(mixin: Any, original: Any) -> Any:
    return _subclass_with(mixin, original, mixin._tile_bind(original))


@cache
def _subclass_with(mixin: type[Swapped], original: Any, bindings: Bindings) -> Any:
    """It keeps the names and the signature, by which `Trainer`, FSDP's policies and checkpoints know a class."""
    namespace = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_tile_mixin": mixin, "_tile_original": original, "_tile_read": original.forward}
    namespace["_tile_bindings"] = bindings
    forward = getattr(mixin, "forward", None)
    if forward and forward.__code__.co_flags & inspect.CO_VARARGS:
        namespace["forward"] = named_as(original.forward, forward)
    namespace |= mixin._tile_namespace(original)
    return type(original.__name__, (mixin, original), {**namespace, "_tile_public": namespace.get("forward", forward)})


def _new_swapped(mixin: type, original: type) -> Any:
    """Pickles name this function and the mixins. One that moves goes into `compat/pickles.py`."""
    return object.__new__(_subclass(mixin, original))
