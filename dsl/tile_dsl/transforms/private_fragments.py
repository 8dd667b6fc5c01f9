"""Makes a local buffer of each fragment that the program uses as one.

In TileLang every thread holds all of a fragment that scalar code indexes, so `f[0] = X[thread]` leaves each thread its
own value. That meaning is kept where no parallel loop uses the fragment, and no tile statement reads it. Any other
fragment is one tile for the whole block, and such a store to it is a race.
"""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.expr import Buffer, Load
from tile_dsl.ir.stmt import Allocate, Block, Copy, Fill, Launch, Parallel, Stmt, Store
from tile_dsl.ir.visit import child_blocks, loads_of, redirect, regions_of, transform
from tile_dsl.transforms.elementwise import as_parallel, serially

_MOST_ELEMENTS = 1024


def localise_fragments(launch: Launch) -> Launch:
    """What is stored from one such fragment may make another differ between threads, hence the loop."""
    while found := _private_fragments(launch):
        launch = replace(launch, body=_as_locals(launch.body, {each: replace(each, scope="local") for each in found}))
    return launch


def _private_fragments(launch: Launch) -> set[Buffer]:
    uniformity = Uniformity(launch)
    private: set[Buffer] = set()
    tiles: set[Buffer] = set()

    def visit(block: Block, is_uneven: bool) -> None:
        for stmt in block:
            if isinstance(stmt, Parallel):
                tiles.update(effects([stmt]).touched)
                continue
            elements: list[Load | Store] = [*loads_of(stmt)]
            if isinstance(stmt, Store):
                elements.append(stmt)
                if stmt.buffer.scope == "fragment" and (is_uneven or uniformity.differs(stmt.value)):
                    private.add(stmt.buffer)
            elif type(stmt) is Copy:
                tiles.add(stmt.source.buffer)
            elif not isinstance(stmt, Fill) and any(regions_of(stmt)):
                tiles.update(own_effects(stmt).touched)
            tiles.update(each.buffer for each in elements if uniformity.differs(*each.indices))
            for child in child_blocks(stmt):
                visit(child, is_uneven or uniformity.diverges(stmt))

    visit(launch.body, is_uneven=False)
    return {fragment for fragment in private - tiles if fragment.size <= _MOST_ELEMENTS}


def localise_common_fragments(body: Block, everyone: range) -> Block:
    """Those that only the whole block's scalar code writes. Each thread has all of one, for any group to read."""
    in_groups, stored, tiles = set[Buffer](), set[Buffer](), set[Buffer]()
    for stmt, members in by_thread_group(body, everyone):
        effect = own_effects(stmt)
        if members != everyone:
            in_groups |= effect.touched
            tiles |= effect.changed
        if isinstance(stmt, Parallel):
            tiles |= effects([stmt]).changed
        elif isinstance(stmt, Store):
            stored.add(stmt.buffer)
        elif not isinstance(stmt, Fill):
            tiles |= effect.changed | {region.buffer for region in regions_of(stmt)}
    found = (each for each in (in_groups & stored) - tiles if each.scope == "fragment" and each.size <= _MOST_ELEMENTS)
    own = {each: replace(each, scope="local") for each in found}
    return _as_locals(body, own) if own else body


def _as_locals(body: Block, own: dict[Buffer, Buffer]) -> Block:
    def rule(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, Allocate):
            return replace(stmt, buffer=own.get(stmt.buffer, stmt.buffer))
        if isinstance(stmt, Copy | Fill) and stmt.destination.buffer in own:
            return transform(serially(as_parallel(stmt)), rule)
        return redirect(stmt, own)

    return transform(body, rule)
