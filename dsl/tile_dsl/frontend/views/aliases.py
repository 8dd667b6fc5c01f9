"""Views: buffers that name another's memory. Tracing treats each as a buffer of its own, and this resolves them.

Back ends take distinct buffers to be apart. So where a launch could see one alias change another, all of them become
accesses to a single buffer. Any other view of a tensor reaches the back end as it is, and is as fast as a parameter.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.folds import as_fold
from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.views.placements import Placement, is_contiguous, offset_in
from tile_dsl.ir.dtypes import DType, int64
from tile_dsl.ir.errors import ProgramError
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import Buffer, Expr, Load, Var, as_expr, cast, known_int, product, tile_buffer
from tile_dsl.ir.linear import factored
from tile_dsl.ir.simplify import simplify
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    Block,
    Copy,
    Cumsum,
    Fill,
    Gemm,
    Launch,
    Parallel,
    Program,
    Reduce,
    Region,
    Stmt,
    Store,
    View,
)
from tile_dsl.ir.visit import find_all, map_blocks, rewrite_statement, transform, variables, walk
from tile_dsl.transforms.elementwise import as_parallel, index_variables
from tile_dsl.transforms.tidy import region_of

_ALL_MEMORY = as_expr(2**58)


@dataclass(frozen=True)
class Address:
    """Where a tensor that is no argument starts: `value` counts units of `alignment` bytes. `table` held it."""

    value: Expr
    alignment: int
    table: Buffer | None


def bit_count(buffer: Buffer) -> tuple[int, Counter[Expr]]:
    return factored(as_expr(buffer.dtype.bits), *buffer.shape)


def resolve_aliases(builder: Builder, program: Program) -> Program:
    if not builder.roots and not builder.layouts:
        return program
    views: dict[Buffer, View] = {}
    launches = tuple(_Resolver(builder, program, launch, views).resolved() for launch in program.launches)
    return replace(program, launches=launches, views=tuple(views.values()))


class _Resolver:
    def __init__(self, builder: Builder, program: Program, launch: Launch, views: dict[Buffer, View]) -> None:
        self.builder, self.program, self.launch, self.views = builder, program, launch, views
        self.layouts = builder.layouts.get(launch.thread, {})
        self.effects = effects(launch.body)
        self.folded = {fold.store.buffer for fold in map(as_fold, walk(launch.body)) if fold}
        self.placements: dict[Buffer, Placement] = {}
        self.allocated: dict[Buffer, Buffer] = {}

    def resolved(self) -> Launch:
        families: dict[Buffer, list[Buffer]] = defaultdict(list)
        for buffer in dict.fromkeys((*self.builder.roots.values(), *self.builder.roots, *self.layouts)):
            if buffer in self.effects.touched:
                families[self.builder.root(buffer)].append(buffer)
        for root, aliases in families.items():
            (self._place_tensors if root.scope == "global" else self._place_tiles)(root, aliases)
        return replace(self.launch, body=self._block(self.launch.body))

    def _is_plain(self, alias: Buffer, root: Buffer) -> bool:
        """Whether it is contiguous, of sizes that are known before the launch, and sure to stay inside `root`."""
        if alias in self.layouts or not variables(*alias.shape) <= {*self.program.symbols, *self.program.parameters}:
            return False
        (bits, factors), (room, others) = bit_count(alias), bit_count(root)
        return is_contiguous(alias) and factors == others and bits <= room

    def _storage_type(self, aliases: list[Buffer]) -> DType:
        """No store may cover only part of an element, and an atomic or a fold needs its own type."""
        changed = [alias for alias in aliases if alias in self.effects.changed] or aliases
        updated, folded = self.effects.updates, self.folded
        return min(changed, key=lambda alias: (alias.dtype.bits, alias not in updated, alias not in folded)).dtype

    def _place_tensors(self, root: Buffer, aliases: list[Buffer]) -> None:
        address = self.builder.addresses.get(root)
        interfere = len(aliases) > 1 and not self.effects.changed.isdisjoint(aliases)
        dtype = self._storage_type(aliases)
        flat: Buffer | None = None
        for alias in aliases:
            if alias is root and not (interfere or address or alias in self.layouts):
                continue
            if interfere or not self._is_plain(alias, root):
                flat = flat or self._flat(root, dtype, address)
                origin = address.value * (address.alignment // dtype.bytes) if address else as_expr(0)
                offset = self.layouts.get(alias) or offset_in(alias)
                self.placements[alias] = Placement(alias, flat, offset, origin, address is not None)
            elif address is None:
                self.views[alias] = View(alias, root)
            else:  # a leading axis steps through all of memory
                step = as_expr(address.alignment // alias.dtype.bytes)
                storage = replace(alias, shape=(_ALL_MEMORY, *alias.shape), strides=(step, *alias.strides))
                self.views[storage] = View(storage, self._table(address), is_absolute=True)
                self.placements[alias] = Placement(alias, storage, None, address.value)

    def _flat(self, root: Buffer, dtype: DType, address: Address | None) -> Buffer:
        count = product(cast(size, int64) for size in root.shape) * root.dtype.bytes // dtype.bytes
        known = known_int(count)
        size = _ALL_MEMORY if address else count if known is None else as_expr(known)
        flat = Buffer(f"{root.name}_flat", (size,), dtype, "global", (as_expr(1),), root.location)
        self.views[flat] = View(flat, self._table(address) if address else root, is_absolute=address is not None)
        return flat

    def _table(self, address: Address) -> Buffer | None:
        """The argument that stands for what the address points at, in the schema of the op."""
        tables = (tensor for tensor in self.program.operands if tensor.dtype.bits == 64 and tensor.dtype.is_integer)
        return self.builder.root(address.table) if address.table else next(tables, None)

    def _place_tiles(self, root: Buffer, aliases: list[Buffer]) -> None:
        """The alias that matmuls use becomes the real tile, since they cannot work through indices."""
        dtype = self._storage_type(aliases)
        multiplied = effects(find_all(self.launch.body, Gemm)).touched
        whole = [
            alias
            for alias in aliases
            if not alias.strides and alias.dtype == dtype and bit_count(alias) == bit_count(root)
        ]
        flat = tile_buffer(root.name, [-(-bit_count(root)[0] // dtype.bits)], dtype, root.scope, root.location)
        storage = self.allocated[root] = max(whole, key=multiplied.__contains__, default=flat)
        for alias in aliases:
            if alias is not storage:
                self.placements[alias] = Placement(alias, storage, offset_in(alias), as_expr(0))

    def _block(self, block: Block) -> Block:
        return transform(self._with_folds_placed(block), self._statement)

    def _with_folds_placed(self, block: Block) -> Block:
        def placed(stmt: Stmt) -> Stmt:
            if (fold := as_fold(stmt)) and fold.store.buffer in self.placements:
                return self.placements[fold.store.buffer].folded(stmt, fold.store)
            return map_blocks(stmt, self._with_folds_placed)

        return tuple(map(placed, block))

    def _statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Allocate):
            yield replace(stmt, buffer=self.allocated.get(stmt.buffer, stmt.buffer))
            return
        stmt = rewrite_statement(stmt, self._load)
        if isinstance(stmt, Store | Atomic) and stmt.buffer in self.placements:
            yield from self.placements[stmt.buffer].write(stmt)
            return
        if isinstance(stmt, ExternalCall) and (views := own_effects(stmt).touched & self.placements.keys()):
            message = f"`{min(view.name for view in views)}` is a view that has no address of its own here."
            raise ProgramError(message, stmt.location, "Pass the address of the buffer that it is a view of.")
        values = {field.name: getattr(stmt, field.name) for field in fields(stmt)}
        moved = {
            name: item for name, item in values.items() if isinstance(item, Region) and item.buffer in self.placements
        }
        boxes = {name: self._box(stmt, region) for name, region in moved.items()}
        if all(boxes.values()):
            changes: dict[str, Any] = dict(boxes)
            if (
                isinstance(stmt, Reduce | Cumsum)
                and (name := "source" if isinstance(stmt, Reduce) else "region") in moved
            ):
                changes["axis"] = changes[name].axes[moved[name].axes.index(stmt.axis)]
            yield replace(stmt, **changes)
        elif isinstance(stmt, Copy | Fill) and type(stmt) in (Copy, Fill):
            yield from self._block((as_parallel(stmt),))
        elif type(stmt) in (Gemm, Reduce, Cumsum):
            yield from self._block(_staged(stmt, moved))
        else:
            name = next(moved[name].buffer.name for name, box in boxes.items() if box is None)
            raise ProgramError(
                f"This needs `{name}` to be a box of the memory that it is a view of.",
                stmt.location,
                "Use T.copy, or use that memory in one shape only.",
            )

    def _load(self, node: Expr) -> Expr:
        return (
            self.placements[node.buffer].read(node)
            if isinstance(node, Load) and node.buffer in self.placements
            else node
        )

    def _box(self, stmt: Stmt, region: Region) -> Region | None:
        """The same elements as a region of the storage, if they are one that `stmt` can take."""
        placement, ranges = self.placements[region.buffer], self.builder.ranges
        storage = placement.storage
        if type(region) is not Region or storage.dtype != region.buffer.dtype:
            return None
        if placement.offset is None:
            limits = (None, *region.limits) if region.limits else ()
            return Region(storage, (placement.origin, *region.starts), (1, *region.extents), limits)
        if storage.scope == "global" or region.is_masked:
            return None
        offsets: tuple[Var, ...] = index_variables(len(region.shape))
        loop = Parallel(offsets, tuple(map(as_expr, region.shape)), ())
        ranges.bind_all([loop])
        (indices,) = placement.pieces(region.element(offsets))
        box = region_of(loop, storage, tuple(simplify(index, ranges) for index in indices), ranges)
        if box and isinstance(stmt, Gemm) and box.extents[-2:] != region.extents[-2:]:
            return None
        return None if isinstance(stmt, Reduce | Cumsum) and 1 in region.extents else box


def _staged(stmt: Stmt, regions: dict[str, Region]) -> Block:
    """`stmt` on tiles of its own, which are copied from the views and back."""
    effect, where = own_effects(stmt), stmt.location
    before: list[Stmt] = []
    after: list[Stmt] = []
    tiles: dict[str, Any] = {}
    for name, region in regions.items():
        view = region.buffer
        scope = view.scope if isinstance(stmt, Gemm) else "fragment"
        tile = tiles[name] = Region.whole(tile_buffer(view.name, region.extents, view.dtype, scope, where))
        before += [
            Allocate(tile.buffer, location=where),
            *([Copy(region, tile, location=where)] if view in effect.reads else ()),
        ]
        if view in effect.writes:
            after.append(Copy(tile, region, location=where))
    return *before, replace(stmt, **tiles), *after
