"""Addresses of elements, and calls of C++ that the program imports."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from tile_dsl.frontend.boxes import Box
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Data, Tensor
from tile_dsl.frontend.values import ScalarType, Value, describe, integer, named, scalar
from tile_dsl.frontend.views.placements import is_contiguous
from tile_dsl.ir.explicit import ExternalCall, ImportSource
from tile_dsl.ir.expr import Expr, Load, unravelled
from tile_dsl.ir.stmt import Block, Launch, Let, Region, Stmt
from tile_dsl.ir.visit import find_all, transform, used_variables
from tile_dsl.language.memory import allocate

_NO_RESULT = ("handle", "void", "")
_FUNCTION_NAME = re.compile(r"[A-Za-z_:][\w:]*(<[\w:<>,\s-]*>)?")

ACCESS_WRITES: dict[object, bool] = {"r": False, "w": True, "rw": True, 1: False, 2: True, 3: True}  # for T.access_ptr


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element, for `T.call_extern` and `T.ptx_cp_async`."""

    element: Region
    writes: bool

    @staticmethod
    def of(value: Any, what: str) -> Pointer:
        if not isinstance(value, Pointer):
            raise refuse(f"{what} needs an address, not {describe(value)}.", 'Write T.access_ptr(A[i, j], "r").')
        return value


def access_ptr(base: Any, access_type: str | int = "r", *extents: Any, offset: Any = 0, **hints: Any) -> Pointer:
    """The address of an element, or of a buffer's first, to read ("r") or to write as well ("w", "rw")."""
    builder = in_kernel("T.access_ptr")
    if access_type not in ACCESS_WRITES:
        raise refuse(f"{access_type!r} is no kind of access.", 'Use "r", "w" or "rw".')
    box = Box.of(builder, base, "The operand of T.access_ptr")
    if box.buffer.scope == "fragment":
        raise refuse(
            f"The fragment `{box.buffer.name}` is spread over threads, and has no address.",
            "Use T.alloc_local or T.alloc_shared.",
        )
    starts, moved = [axis.start for axis in box.axes], builder.snapshot("offset", integer(offset, "`offset`"))
    starts[-1:] = [start + moved for start in starts[-1:]]
    return Pointer(Region(box.buffer, tuple(starts), (1,) * len(starts)), ACCESS_WRITES[access_type])


def type_annotation(dtype: Any) -> Any:
    """The first argument of `T.tvm_access_ptr`."""
    return dtype


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: int) -> Pointer:
    """`T.access_ptr` of the element that comes `offset` after the first of a contiguous buffer."""
    tensor = data.tensor if isinstance(data, Data) else data
    if not (isinstance(tensor, Tensor) and is_contiguous(tensor.buffer) and ScalarType(ptype) == tensor.dtype):
        raise refuse("T.tvm_access_ptr takes a contiguous buffer's `data`, and its type.", "Use T.access_ptr(A[i, j]).")
    place = named("offset", integer(offset, "`offset`"))
    return access_ptr(tensor[tuple(map(Value, unravelled(place, tensor.buffer.shape[1:])))], rw_mask)


def address_of(obj: Any) -> Pointer:
    """The address of an element, to read and to write."""
    return access_ptr(obj, "rw")


def import_source(source: str | None = None) -> None:
    """Puts C++ before the kernel, for `T.call_extern`. For the CPU or the emulator, it must have no GPU intrinsics."""
    builder = in_kernel("T.import_source")
    if source is not None and not isinstance(source, str):
        raise refuse(f"T.import_source takes text, not {describe(source)}.", "Pass the source itself, not its file.")
    if source:
        builder.emit(ImportSource(source))


def evaluate(value: Any) -> None:
    """Drops a result. The call that gave it has already taken effect."""


def call_extern(*operands: Any, dtype: Any = None) -> Value | None:
    """`T.call_extern(dtype, name, *arguments)` calls a C++ function in each thread, with scalars and addresses.

    A `dtype` of "handle" means no result. It may be a keyword instead, and the name then comes first.
    """
    builder = in_kernel("T.call_extern")
    given: list[Any] = [*operands] if dtype is None else [dtype, *operands]
    dtype, func_name, *args = given + [None] * (2 - len(given))
    if not (isinstance(func_name, str) and _FUNCTION_NAME.fullmatch(func_name)):
        raise refuse(f"{func_name!r} is not the name of a function.", "The result's dtype comes first, then the name.")
    args = [address_of(item.tensor) if isinstance(item, Data) else item for item in args]
    arguments: list[Expr | Region] = [item.element if isinstance(item, Pointer) else scalar(item) for item in args]
    written = tuple(item.element.buffer for item in args if isinstance(item, Pointer) and item.writes)
    for item in arguments:
        if isinstance(item, Region) and item.buffer.scope == "shared":
            object.__setattr__(item.buffer, "is_addressed", True)
    has_result = not (isinstance(dtype, str) and dtype in _NO_RESULT)
    result = allocate("result", (), dtype, "local").buffer if has_result else None
    builder.emit(ExternalCall(func_name, tuple(arguments), written, result))
    builder.expansions[_without_unused_results] = None
    return None if result is None else Value(builder.let("result", Load(result, ())))


def _without_unused_results(launch: Launch) -> Launch:
    """Programs also give a dtype to functions that return nothing."""
    used = used_variables(launch.body)
    results = {stmt.result for stmt in find_all(launch.body, ExternalCall)}
    unused = {
        stmt.value.buffer: stmt
        for stmt in find_all(launch.body, Let)
        if isinstance(stmt.value, Load) and stmt.value.buffer in results
        if stmt.var not in used
    }

    def rule(stmt: Stmt) -> Stmt | Block:
        if type(stmt) is ExternalCall and stmt.result in unused:
            return replace(stmt, result=None)
        return () if stmt in unused.values() else stmt

    return replace(launch, body=transform(launch.body, rule))
