"""Steers round two rewrites that ptxas 12.8 to 13.0 gets wrong.

- A 16-bit negation that is then widened is done in 32 bits, so that `-(-32768)` does not wrap.
- `(p ? 1 : 0) | (q ? 2 : 0)`, or the same with `^`, that is compared with zero becomes one operation on predicates, and
  loses its negations when a third predicate joins it.

NVRTC makes both forms out of other spellings, so they are hidden from it behind `opaque`.
"""

from __future__ import annotations

from tile_dsl.ir.dtypes import boolean, int32, uint32
from tile_dsl.ir.expr import Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var, binary, cast
from tile_dsl.ir.stmt import Block, Let, Store
from tile_dsl.ir.visit import rewrite_block, walk


def avoid_ptxas_faults(body: Block) -> Block:
    choices: set[Var | Buffer] = set()

    def is_choice(value: Expr) -> bool:
        """Whether NVRTC may see it as a choice between constants."""
        match value:
            case Var():
                return value in choices
            case Load():
                return value.buffer in choices
            case Select():
                return any(isinstance(arm, Const) or is_choice(arm) for arm in (value.if_true, value.if_false))
            case Cast():
                return value.value.dtype == boolean or is_choice(value.value)
            case Binary():
                return all(isinstance(x, Const) or is_choice(x) for x in value.operands)
            case Call(function="neg" | "invert" | "opaque" | "joined_bits"):
                return all(map(is_choice, value.arguments))
        return False

    assignments: list[tuple[Var | Buffer, Expr]] = []
    for stmt in walk(body):
        if isinstance(stmt, Let) and stmt.var.dtype.is_integer:
            assignments.append((stmt.var, stmt.value))
        elif isinstance(stmt, Store) and stmt.buffer.scope == "local" and stmt.buffer.dtype.is_integer:
            assignments.append((stmt.buffer, stmt.value))
    # A constant counts, since two branches may each assign one.
    while new := {name for name, x in assignments if name not in choices and (isinstance(x, Const) or is_choice(x))}:
        choices |= new

    def rule(node: Expr) -> Expr:
        if not node.dtype.is_integer:
            return node
        if isinstance(node, Binary) and node.op in ("|", "^") and all(map(is_choice, node.operands)):
            return Call("joined_bits", node.operands, node.dtype, (node.op == "^",))
        return _by_way_of_32_bits(node) if node.dtype.bits == 16 else node

    return rewrite_block(body, rule)


def _by_way_of_32_bits(node: Expr) -> Expr:
    wide = int32 if node.dtype.kind == "int" else uint32
    match node:
        case Binary(op="+" | "-" | "*" | "//"):
            value = binary(node.op, cast(node.left, wide), cast(node.right, wide))
        case Call(function="neg" | "abs"):
            value = Call(node.function, (cast(node.arguments[0], wide),), wide)
        case Cast() if node.value.dtype.is_integer and node.value.dtype.bits > 16:
            value = cast(node.value, wide)
        case _:
            return node
    return Cast(Call("opaque", (value,), wide), node.dtype)
