"""Emits the shared addresses of cp.async and ldmatrix as a pointer of the thread's own, plus a constant.

Both instructions take such a constant for free. Left to itself, NVRTC folds it into the swizzle's bit operations, and
then spends a register and an instruction on each address.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.backends.cuda.nodes import Address, Intrinsic, address
from tile_dsl.ir.expr import Call, Expr, Var, known_int
from tile_dsl.ir.linear import Linear
from tile_dsl.ir.stmt import Block, For, Stmt
from tile_dsl.ir.visit import loads, map_blocks, variables


def split_addresses(block: Block, unrolled: frozenset[Var] = frozenset()) -> Block:
    def split(place: Expr) -> Expr:
        if not (isinstance(place, Address) and place.buffer.scope == "shared" and place.indices):
            return place
        whole = Linear.of(place.indices[0])
        own = Linear({atom: n for atom, n in whole.terms.items() if loads(atom) or not variables(atom) <= unrolled})
        constant = (whole - own).expr()
        if not own.terms or known_int(constant) == 0:
            return place
        return Call("offset_from", (address(place.buffer, own.expr()), constant), place.dtype)

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Intrinsic) and stmt.function in ("copy_async", "load_matrices"):
            return replace(stmt, arguments=tuple(map(split, stmt.arguments)))
        inner = unrolled | {stmt.var} if isinstance(stmt, For) and stmt.unroll else unrolled
        return map_blocks(stmt, lambda child: split_addresses(child, inner))

    return tuple(map(rule, block))
