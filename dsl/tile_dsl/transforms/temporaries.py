"""Gives each iteration of a parallel loop its own copy of a fragment's element that it uses as a temporary.

After `scale[i] = f(i)` in a loop over `i` and `j`, a read of `scale[i]` means what this iteration stored, as it does in
Python. The fragment itself is still written if other statements read it, so iterations must then agree on the value.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.uniformity import Uniformity, inputs
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, known_int, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, Launch, Let, Parallel, Stmt, Store
from tile_dsl.ir.visit import (
    child_blocks,
    expressions,
    find_all,
    inner_variables,
    leaves_loop,
    loads,
    loads_of,
    map_blocks,
    rewrite_statement,
    transform,
    variables,
    walk,
)

_Place = tuple[Buffer, tuple[Expr, ...]]


def name_temporaries(launch: Launch) -> Launch:
    final: list[Store] = []
    disputed: set[Buffer] = set()
    uniformity = Uniformity(launch)

    def rule(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Parallel):
            return stmt
        by_thread = uniformity.from_threads(stmt)
        for place, ignored in _temporaries(stmt).items():
            count = len(final)
            stmt = replace(stmt, body=_with_variable(stmt.body, place, final))
            if final[count:] and not _depending_on({*ignored, *by_thread}, stmt.body).isdisjoint(
                inputs(final[-1].value)
            ):
                disputed.add(place[0])
        return stmt

    body = transform(launch.body, rule)
    read = effects(body).reads
    if not final or disputed & read:
        return launch
    return replace(launch, body=transform(body, lambda stmt: () if stmt in final and stmt.buffer not in read else stmt))


def _depending_on(sources: set[Var | Buffer], block: Block) -> set[Var | Buffer]:
    found, count = set(sources), 0
    while count < (count := len(found)):
        for stmt in walk(block):
            if not found.isdisjoint(inputs(*expressions(stmt))):
                own = (buffer for buffer in effects([stmt]).changed if buffer.scope == "local")
                found |= {*own, *inner_variables([stmt])}
    return found


def _places(block: Block) -> Iterator[_Place]:
    for stmt in walk(block):
        accesses: list[Load | Store] = [*loads_of(stmt), *([stmt] if isinstance(stmt, Store) else [])]
        yield from ((access.buffer, access.indices) for access in accesses)


def _temporaries(loop: Parallel) -> dict[_Place, set[Var]]:
    """The elements that the loop writes and reads under one subscript, each with the axes that this ignores."""
    stores = [store for store in find_all(loop.body, Store) if store.buffer.scope == "fragment"]
    read = {(load.buffer, load.indices) for stmt in walk(loop.body) for load in loads_of(stmt)} if stores else set()
    sources: dict[Var, set[Var]] = {var: {var} for var in loop.vars}
    for let in find_all(loop.body, Let):
        sources[let.var] = {source for var in variables(let.value) for source in sources.get(var, ())}
    axes = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if known_int(extent) != 1}
    found = {}
    for buffer, indices in dict.fromkeys((store.buffer, store.indices) for store in stores):
        used = {source for var in variables(*indices) for source in sources.get(var, ())}
        if (buffer, indices) in read and not axes <= used and not loads(*indices):
            others = {other for owner, other in _places(loop.body) if owner is buffer} - {indices}
            if all(_are_apart(indices, other) for other in others):
                found[buffer, indices] = axes - used
    return found


def _are_apart(first: tuple[Expr, ...], second: tuple[Expr, ...]) -> bool:
    pairs = ((known_int(a), known_int(b)) for a, b in zip(first, second, strict=True))
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _with_variable(block: Block, place: _Place, final: list[Store]) -> Block:
    """Unchanged, unless a store that reads nothing of the element comes before every other use of it."""
    buffer, indices = place
    users = [position for position, stmt in enumerate(block) if place in _places((stmt,))]
    if not users:
        return block
    first, *_, end = *users, users[-1] + 1
    start = block[first]
    is_nested = len(users) == 1 and sum(place in _places(child) for child in child_blocks(start)) == 1
    if is_nested and buffer not in own_effects(start).reads:
        return *block[:first], map_blocks(start, lambda child: _with_variable(child, place, final)), *block[end:]
    if not isinstance(start, Store) or Load(buffer, indices) in loads_of(start) or leaves_loop(block[first:end]):
        return block
    own = Load(tile_buffer(buffer.name, (), buffer.dtype, "local", start.location), ())

    def rule(stmt: Stmt) -> Stmt:
        stmt = rewrite_statement(stmt, lambda node: own if node == Load(buffer, indices) else node)
        is_it = isinstance(stmt, Store) and (stmt.buffer, stmt.indices) == place
        return replace(stmt, buffer=own.buffer, indices=()) if isinstance(stmt, Store) and is_it else stmt

    final.append(Store(buffer, indices, own, location=start.location))
    return *block[:first], Allocate(own.buffer), *transform(block[first:end], rule), final[-1], *block[end:]
