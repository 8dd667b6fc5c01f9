"""A module is accelerated by giving it a subclass of its own class. It stays the same object, with the same state."""

from __future__ import annotations

import inspect
from functools import cache
from typing import Any, ClassVar

from torch import nn

from tile_ops.models.renaming import named_as

# Of every attribute that is added to a module, so that the undo finds them all.
PREFIX = "_tile_"
# FSDP2 and parametrisations give a module a class of their own, and expect to find the real one just below it.
_WRAPPERS = ("torch.distributed.fsdp", "torch.nn.utils.parametrize")


class Swapped:
    """The base of the mixins that go in front of a module's class."""

    _tile_mixin: ClassVar[type[Swapped]]
    _tile_original: ClassVar[Any]
    _tile_read: ClassVar[Any]  # its `forward`, when the subclass was made
    _tile_form: ClassVar[Any]  # what was read from the original's `forward`
    _parameters: dict[str, Any]
    fallback: str | None = None  # why a call went to torch, if one did

    @classmethod
    def _tile_namespace(cls, original: Any) -> dict[str, Any]:
        """What the subclass of `original` defines."""
        return {}

    def _tile_summary(self) -> str:
        """What runs now, for the report. The module counts as replaced while this names a `tile.` operator."""
        raise NotImplementedError

    def _tile_is_patched(self) -> bool:
        """Whether the original class has been given another `forward` than the one that was read."""
        return self._tile_original.forward is not type(self)._tile_read

    def _tile_undo(self) -> None:
        """Takes back whatever was changed besides the class and the attributes with the prefix."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass cannot be found by name, so it is made again."""
        reduced: Any = super().__reduce_ex__(2)
        return _new_swapped, (self._tile_mixin, self._tile_original), *reduced[2:]


def swap(module: nn.Module, mixin: type) -> None:
    original = own_class(module)
    module.__class__ = _with_base(type(module), _subclass(mixin, original))


def unswap(module: nn.Module) -> None:
    if isinstance(module, Swapped):
        module._tile_undo()
        vars(module).pop("fallback", None)
        module.__class__ = _with_base(type(module), module._tile_original)
    for name in [name for name in vars(module) if name.startswith(PREFIX)]:
        del vars(module)[name]


def own_class(module: nn.Module) -> Any:
    """The class that the module's author gave it."""
    found = type(module)
    while _is_wrapper(found):
        found = found.__bases__[-1]
    return vars(found).get("_tile_original", found)


def is_wrapped(module: nn.Module) -> bool:
    return _is_wrapper(type(module))


def _is_wrapper(found: type) -> bool:
    return found.__module__.startswith(_WRAPPERS) and found.__name__.startswith(("FSDP", "Parametrized"))


def _with_base(found: type, base: type) -> Any:
    if not _is_wrapper(found):
        return base
    *others, inner = found.__bases__
    return type(found.__name__, (*others, _with_base(inner, base)), dict(vars(found)))


@cache
def _subclass(mixin: type[Swapped], original: Any) -> Any:
    """It keeps the names and the signature, by which `Trainer`, FSDP's policies and checkpoints know a class."""
    namespace = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"_tile_mixin": mixin, "_tile_original": original, "_tile_read": original.forward}
    forward = vars(mixin).get("forward")
    if forward and forward.__code__.co_flags & inspect.CO_VARARGS:
        namespace["forward"] = named_as(original.forward, forward)
    return type(original.__name__, (mixin, original), namespace | mixin._tile_namespace(original))


def _new_swapped(mixin: type, original: type) -> Any:
    """Pickles refer to this function and to the mixins by name."""
    return object.__new__(_subclass(mixin, original))
