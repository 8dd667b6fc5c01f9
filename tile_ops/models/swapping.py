"""A module is accelerated by giving it a subclass of its own class. It stays the same object, with the same state."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any, ClassVar, NamedTuple

from torch import nn

from tile_ops.compat.functions import named_as
from tile_ops.compat.torch_internals import is_wrapper_class
from tile_ops.models.forwards import read_form

# Of every attribute that is added to a module, so that the undo finds them all.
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
    _tile_runs: ClassVar[str] = ""  # its operators, for the report; none for a container
    # Whether it has `_tile_adding(residual, ...)`: a call whose result, or first result, has the residual added.
    # `_tile_last()` is then the child that would add it.
    _tile_adds: ClassVar[bool] = False
    _tile_returns_tuple: ClassVar[bool] = False
    fallback: str | None = None  # why a call went to torch, if one did

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        """What the subclass of `original` defines."""
        return {}

    def _tile_status(self) -> Status:
        return Status(True, self._tile_runs)

    def _tile_is_patched(self) -> bool:
        """Whether the original class has been given another `forward` than the one that was read."""
        return self._tile_original.forward is not type(self)._tile_read

    def _tile_is_wrapped(self: Any) -> bool:
        """Whether the subclass has been given one."""
        return type(self).forward is not type(self)._tile_public

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass cannot be found by name, so it is made again."""
        reduced: Any = super().__reduce_ex__(2)
        return _new_swapped, (self._tile_mixin, self._tile_original), *reduced[2:]


class Rewritten(Swapped):
    """For a class whose `forward` of one tensor matches `_tile_pattern`. `_tile_forward` computes the same."""

    _tile_pattern: ClassVar[Any]
    _tile_form: ClassVar[Any]  # what the pattern found

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        return {"_tile_form": read_form(original, cls._tile_pattern)}

    def forward(self: Any, *args: Any, **named: Any) -> Any:
        if self._tile_is_patched():
            return self._tile_original.forward(self, *args, **named)
        return self._tile_forward(*args, *named.values())


def swap(module: nn.Module, mixin: type) -> None:
    module.__class__ = _with_base(type(module), _subclass(mixin, own_class(module)))


def unswap(module: nn.Module) -> None:
    if isinstance(module, Swapped):
        vars(module).pop("fallback", None)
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


@cache
def _subclass(mixin: type[Swapped], original: Any) -> Any:
    """It keeps the names and the signature, by which `Trainer`, FSDP's policies and checkpoints know a class."""
    namespace = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_tile_mixin": mixin, "_tile_original": original, "_tile_read": original.forward}
    forward = getattr(mixin, "forward", None)
    if forward and forward.__code__.co_flags & inspect.CO_VARARGS:
        namespace["forward"] = named_as(original.forward, forward)
    namespace |= mixin._tile_namespace(original)
    return type(original.__name__, (mixin, original), {**namespace, "_tile_public": namespace.get("forward")})


def _new_swapped(mixin: type, original: type) -> Any:
    """Pickles name this function and the mixins. One that moves goes into `compat/pickles.py`."""
    return object.__new__(_subclass(mixin, original))
