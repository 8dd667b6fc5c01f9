"""Pairs the blocks of a persistent kernel into clusters, so that a tile which both want is read from the cache once.

Whether they do want the same tile is left to their producers, which compare each time. So any order of tiles is right,
and one that keeps neighbours in a row or a column is fast.
"""

from __future__ import annotations

from tile_dsl.backends.cuda.context import Context, Decisions
from tile_dsl.backends.cuda.nodes import Acquire, Multicast, Wgmma
from tile_dsl.backends.cuda.schedule.producer import acquires_of
from tile_dsl.ir.dtypes import boolean, int64, uint64
from tile_dsl.ir.expr import FALSE, TRUE, Call, Expr, Load, Var, all_of, as_expr, binary, cast, const, tile_buffer
from tile_dsl.ir.stmt import Block, For, If, Let, Region
from tile_dsl.ir.visit import expressions, find_all, loads, subexpressions, substitute, walk
from tile_dsl.targets.cost import LEAST_MULTICAST_BLOCKS, LEAST_MULTICAST_BYTES, LEAST_MULTICAST_ITERATIONS

_LEAST_STAGES = 3  # a stage is refilled later when both blocks must be done with it
_MOST_AXES = 4
_RUN = 2  # with 1, each load would wait for a signal that waits for the load before it
_LINE_BYTES = 128
_LEAST_DRIFTING_DEPTH = 64  # iterations of a tile; at 32, pairs lose 2 to 4%
_HEAVIEST_FORMULA = 2000  # nodes


def find_multicast(context: Context, body: Block) -> tuple[Block, Decisions]:
    steps = acquires_of(body) if context.architecture.has_clusters and len(context.launch.grid) == 1 else ()
    # The peer's path must follow from its block's index alone.
    if not all(isinstance(s, Let | If | Acquire) or (isinstance(s, For) and s.step > 0) for s in walk(steps)):
        return body, Decisions()
    outer = [stmt for stmt in steps if isinstance(stmt, For)]
    inner = [stmt for loop in outer for stmt in find_all(loop.body, For) if stmt.stages]
    acquires = [stmt for loop in inner for stmt in find_all(loop.body, Acquire)]
    operands = {region.buffer for stmt in find_all(body, Wgmma) for region in (stmt.a, stmt.b)}
    if len(acquires) != 1 or (pipeline := acquires[0].pipeline).stages < _LEAST_STAGES:
        return body, Decisions()
    everywhere = [stmt for stmt in find_all(steps, Acquire) if stmt.pipeline is pipeline]
    sources = dict(zip(pipeline.buffers, acquires[0].sources, strict=True))
    tiles = tuple(
        t
        for t, s in sources.items()
        if t in operands and type(s) is Region and len(s.shape) == 2 and len(s.extents) <= _MOST_AXES
    )
    tiles = tuple(tile for tile in tiles if tile.size * tile.dtype.bytes >= LEAST_MULTICAST_BYTES)
    pays = _pays(context, steps, [sources[tile] for tile in tiles]) if len(everywhere) == 1 else FALSE
    if pays == FALSE:
        return body, Decisions()
    # A barrier of the ring is not needed again before its stage has been filled, and always belongs to one block.
    ready = tile_buffer(f"{tiles[0].name}_ready", [pipeline.stages + -pipeline.stages % (2 * _RUN)], uint64, "shared")
    return body, Decisions(multicast=[Multicast(pipeline, tiles, ready, _RUN, pays)])


def _pays(context: Context, steps: Block, sources: list[Region]) -> Expr:
    """`multicast_pays` as a formula of the call's sizes, judged by the first loads of the first two blocks."""
    (block,), (blocks,) = context.launch.blocks, context.launch.grid
    first: list[dict[Var, Expr]] = [{block: const(index, block.dtype)} for index in (0, 1)]
    iterations = depth = cast(as_expr(1), int64)
    for stmt in walk(steps):
        if isinstance(stmt, Let | For):
            for values in first:
                values[stmt.var] = context.simplify(substitute(expressions(stmt)[0], values))
        if isinstance(stmt, For) and any(
            isinstance(inner, Acquire) and set(sources) <= set(inner.sources) for inner in walk(stmt.body)
        ):
            depth = cast(substitute(0 - (stmt.start - stmt.stop) // stmt.step, first[0]), int64)
            iterations *= depth

    def if_known(condition: Expr, otherwise: Expr = TRUE) -> Expr:
        nodes = subexpressions(condition) if condition.weight <= _HEAVIEST_FORMULA else [Call("unknown", (), boolean)]
        is_unknown = any(isinstance(node, Load | Call) or node.dtype.is_float for node in nodes)
        return otherwise if is_unknown else condition

    gains: Expr = FALSE
    for source in sources:
        pitch = source.buffer.strides[source.axes[0]]
        straddles = binary("!=", pitch % (_LINE_BYTES // source.buffer.dtype.bytes), 0)
        same = all_of(binary("==", *(substitute(start, values) for values in first)) for start in source.starts)
        # Tiles that memory places are uneven work, so neighbours drift apart and stop finding them in the cache.
        is_placed = loads(*(substitute(start, first[0]) for start in source.starts))
        drifts = if_known(binary("<=", _LEAST_DRIFTING_DEPTH, depth), FALSE) if is_placed else FALSE
        gains = binary("or", gains, binary("and", binary("or", straddles, drifts), if_known(same)))
    fills = binary("==", blocks % 2, 0), binary("<=", LEAST_MULTICAST_BLOCKS, blocks)
    return context.simplify(all_of([*fills, gains, if_known(binary("<=", LEAST_MULTICAST_ITERATIONS, iterations))]))
