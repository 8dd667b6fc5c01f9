"""Recognises stores that fold a value into their element, such as `r[g] += v` and `r[g] = T.max(r[g], v)`."""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.ir.dtypes import promote
from tile_dsl.ir.expr import Binary, Call, Cast, Expr, Load, Select, binary, cast, const, select
from tile_dsl.ir.reductions import UPDATES, neutral, updated
from tile_dsl.ir.stmt import AtomicOp, If, Stmt, Store
from tile_dsl.ir.visit import loads


@dataclass(frozen=True)
class Fold:
    """`store` gives its element the old value `op` the `term`, which may be wider, or a float that meets an integer."""

    store: Store
    op: AtomicOp
    term: Expr


def as_fold(stmt: Stmt) -> Fold | None:
    match stmt:
        case Store():
            return _as(stmt, _split(stmt.value, Load(stmt.buffer, stmt.indices)))
        case If(body=(Store() as store,), orelse=()):
            old = Load(store.buffer, store.indices)
            return _as(store, _by_comparison(stmt.condition, store.value, old, old))
    return None


_Parts = tuple[AtomicOp | None, Expr]  # with no operation, the old value itself


def _as(store: Store, parts: _Parts | None) -> Fold | None:
    if parts is None or parts[0] is None:
        return None
    reads_more = any(load.buffer is store.buffer for load in loads(parts[1], *store.indices))
    return None if reads_more else Fold(store, parts[0], parts[1])


def uncast(expr: Expr) -> Expr:
    """Without the conversions that stay among floats, or among integers."""
    while isinstance(expr, Cast) and (expr.dtype.is_float, expr.dtype.is_integer) == (
        expr.value.dtype.is_float,
        expr.value.dtype.is_integer,
    ):
        expr = expr.value
    return expr


def _unwidened(expr: Expr) -> Expr:
    """Without those of them that do not narrow it."""
    while isinstance(expr, Cast) and uncast(expr) is not expr and expr.dtype == promote(expr.dtype, expr.value.dtype):
        expr = expr.value
    return expr


def _split(value: Expr, old: Load) -> _Parts | None:
    if value == old:
        return None, old
    if isinstance(value, Cast):
        parts = _split(value.value, old)
        if parts is None or parts[0] is None:
            return parts if value.dtype.bits >= old.dtype.bits or value.dtype.is_float else None
        if value.dtype.bits < old.dtype.bits:  # it cuts the old value too
            return None
        if uncast(value) is not value or (value.dtype.is_integer and parts[0] == "add"):
            return parts
        is_truncated = value.dtype.is_integer and parts[0] in ("max", "min")
        if not is_truncated:
            return None
        is_number = binary("==", parts[1], parts[1])
        return parts[0], select(is_number, cast(parts[1], value.dtype), neutral(parts[0], value.dtype))
    if isinstance(value, Select):
        return _by_comparison(value.condition, value.if_true, value.if_false, old) or _either(value, old)
    if isinstance(value, Call) and value.function == "fma":
        return _split(value.arguments[0] * value.arguments[1] + value.arguments[2], old)
    name = value.op if isinstance(value, Binary) else value.function if isinstance(value, Call) else ""
    holders = [side for side, operand in enumerate(value.operands) if old in loads(operand)]
    op = UPDATES.get("+" if name == "-" and holders == [0] else name)
    inner = _split(value.operands[holders[0]], old) if op and len(holders) == 1 else None
    if op is None or inner is None or inner[0] not in (None, op):
        return None
    term = value.operands[1 - holders[0]]
    if name == "-":
        term = Call("neg", (term,), term.dtype) if term.dtype.is_float else const(0, term.dtype) - term
    return op, term if inner[0] is None else updated(op, cast(inner[1], term.dtype), term)


def _either(value: Select, old: Load) -> _Parts | None:
    first, second = _split(value.if_true, old), _split(value.if_false, old)
    if first is None or second is None or len(ops := {first[0], second[0]} - {None}) != 1:
        return None
    (op,) = ops
    assert op is not None
    dtype = (first if first[0] else second)[1].dtype
    return op, select(value.condition, *(term if own else neutral(op, dtype) for own, term in (first, second)))


def _by_comparison(condition: Expr, if_true: Expr, if_false: Expr, old: Load) -> _Parts | None:
    """`v if old < v else old`, and its mirror images."""
    if not (isinstance(condition, Binary) and condition.op in ("<", "<=")):
        return None
    low, high = _unwidened(condition.left), _unwidened(condition.right)

    def chosen(arm: Expr) -> Expr:
        """The store's own conversion keeps the order."""
        arm = _unwidened(arm)
        is_stored = isinstance(arm, Cast) and arm.dtype == old.dtype and uncast(arm) is not arm
        return _unwidened(arm.operands[0]) if is_stored and arm not in (low, high) else arm

    yes, no = chosen(if_true), chosen(if_false)
    if {low, high} != {yes, no} or (low == old) == (high == old):
        return None
    term = high if low == old else low
    if not term.dtype.is_float or no != old:  # in that form, what a NaN does depends on the order
        return ("max" if yes == high else "min"), term
    op: AtomicOp = "max_nan" if yes == high else "min_nan"
    return op, select(binary("==", term, term), term, neutral(op, term.dtype))
