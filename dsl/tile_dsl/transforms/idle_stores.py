"""Turns `kept[count] = x if keeps else kept[count]` into a branch, for local buffers that are indexed from memory.

Where nothing is kept, `count` may be past the end, and the store changes nothing.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.ir.expr import Cast, Expr, Load, Select, cast, negate
from tile_dsl.ir.stmt import If, Launch, Stmt, Store
from tile_dsl.ir.visit import loads, transform


def skip_idle_stores(launch: Launch) -> Launch:
    return replace(launch, body=transform(launch.body, _guarded))


def _guarded(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, Store) or stmt.buffer.scope != "local" or not loads(*stmt.indices):
        return stmt
    choice = stmt.value.operands[0] if isinstance(stmt.value, Cast) else stmt.value
    if isinstance(choice, Select):
        condition, first, second = choice.operands
        for holds, value, other in ((condition, first, second), (negate(condition), second, first)):
            if _is_itself(other, stmt):
                return If(holds, (replace(stmt, value=cast(value, stmt.buffer.dtype)),), location=stmt.location)
    return stmt


def _is_itself(value: Expr, store: Store) -> bool:
    dtype = store.buffer.dtype
    is_widened = value.dtype.bits > dtype.bits and value.dtype.is_float == dtype.is_float
    load = value.operands[0] if isinstance(value, Cast) and is_widened else value
    return isinstance(load, Load) and (load.buffer, load.indices) == (store.buffer, store.indices)
