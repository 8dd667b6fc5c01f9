"""Control flow that is spelt as calls: `with T.If(condition), T.Then():`, and `T.thread_return()`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import truth
from tile_dsl.ir import stmt as ir
from tile_dsl.ir.stmt import no_effects
from tile_dsl.language.launch import KernelLeft

_FORM = "Write `with T.If(condition):`, and in it only `with T.Then():` and perhaps `with T.Else():`."


@dataclass(frozen=True, eq=False)
class _Arm(ir.Stmt):
    """Stands in the open block of a `T.If` until that ends."""

    name: str
    body: ir.Block

    effects = no_effects


@dataclass(frozen=True, eq=False)
class _Opening(ir.Stmt):
    """Tells the block of a `T.If` from any other."""

    effects = no_effects


@contextmanager
def If(condition: Any) -> Iterator[None]:
    """Holds `with T.Then():`, which runs if `condition` is true, and perhaps `with T.Else():`."""
    builder = in_kernel("T.If")
    test, frame = truth(condition), builder.open("branch")
    builder.emit(_Opening())
    yield
    _, *statements = builder.close()
    arms = [stmt for stmt in statements if isinstance(stmt, _Arm)]
    if arms != statements or [arm.name for arm in arms] not in (["T.Then"], ["T.Then", "T.Else"]):
        raise refuse("This T.If holds something other than its arms.", _FORM)
    builder.emit(ir.If(test, arms[0].body, arms[1].body if arms[1:] else (), location=frame.location))


@contextmanager
def _arm(name: str) -> Iterator[None]:
    builder = in_kernel(name)
    if not any(isinstance(stmt, _Opening) for stmt in builder.frame.statements[:1]):
        raise refuse(f"{name} is not directly inside a T.If.", _FORM)
    builder.open("branch")
    yield
    builder.emit(_Arm(name, builder.close()))


def Then() -> AbstractContextManager[None]:
    """The arm of a `T.If` for a true condition."""
    return _arm("T.Then")


def Else() -> AbstractContextManager[None]:
    """The arm of a `T.If` for a false condition."""
    return _arm("T.Else")


def thread_return() -> None:
    """Skips the rest of the `T.Kernel` block. Only `if` statements may lie between the two."""
    # In the block's own text the rewriter has replaced the call, so this one is in a macro or a loop.
    if not in_kernel("T.thread_return").frame.is_control_flow:
        raise KernelLeft
    raise refuse(
        "T.thread_return must be written in the T.Kernel block itself, inside nothing but `if` statements.",
        "Leave a loop with `break`, and put what follows under an `if`.",
    )
