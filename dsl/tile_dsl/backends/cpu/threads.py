"""Makes one host thread do the work of all the threads of a block."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.backends.cpu.nodes import AllocatePerThread, UncheckedLoad, UncheckedStore
from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.explicit import ExternalCall
from tile_dsl.ir.expr import Buffer, Expr, Var, as_expr, cast, flat_index, tile_buffer
from tile_dsl.ir.stmt import Allocate, Atomic, Barrier, Block, For, If, Launch, Let, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import expressions, map_blocks, substitute_block, transform, used_variables
from tile_dsl.transforms.elementwise import serially


def serialise_threads(launch: Launch) -> Launch:
    """Leaves serial code, with no `Parallel` and no `Barrier`.

    A statement that is the same for every thread runs once. Any other runs for each thread in turn before the next
    statement starts, and the values it leaves behind are kept in arrays. Threads under a branch or loop that differs
    between them cannot rely on each other's writes, so each runs the whole of it in one go.
    """
    return replace(launch, body=Serialiser(launch).block(launch.body))


class Serialiser:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.members = launch, range(launch.threads)
        self.uniformity = Uniformity(launch)
        self._arrays: set[Buffer] = set()
        self.kept: dict[Var, Expr] = {}

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self.statement(stmt))

    def statement(self, stmt: Stmt) -> Block:
        varying = self.uniformity.varying
        match stmt:
            case Barrier():
                return ()
            case Allocate() if stmt.buffer in varying:
                return (self._allocate(stmt.buffer),)
            case Let() if stmt.var in varying:
                allocation, store = self._keep(stmt.var, stmt.value)
                return allocation, self.for_each_thread(store)
            case Atomic(previous=Var() as previous):
                old = Var("old", previous.dtype)
                allocation, store = self._keep(previous, old)
                return allocation, self.for_each_thread(replace(stmt, previous=old), store)
            case Parallel():
                return self._parallel(stmt)
            case If() | For() | While() if not self.uniformity.diverges(stmt):
                return (map_blocks(stmt, self.block),)
        each = isinstance(stmt, Atomic | ExternalCall | If | For | While) or (
            isinstance(stmt, Store) and stmt.buffer in varying
        )
        return (self.for_each_thread(stmt) if each or self.differs(stmt) else stmt,)

    def differs(self, stmt: Stmt) -> bool:
        return self.uniformity.differs(*expressions(stmt))

    def _allocate(self, buffer: Buffer) -> Stmt:
        self._arrays.add(buffer)
        return AllocatePerThread(buffer)

    def _keep(self, var: Var, value: Expr) -> tuple[Stmt, Stmt]:
        array = tile_buffer(var.name, (), var.dtype, "local")
        self.kept[var] = UncheckedLoad(array, ())
        return self._allocate(array), UncheckedStore(array, (), value)

    def for_each_thread(self, *body: Stmt) -> Stmt:
        return For(self.launch.thread, as_expr(0), as_expr(self.launch.threads), self.in_one_thread(body))

    def in_one_thread(self, block: Block) -> Block:
        return substitute_block(transform(block, lambda stmt: () if isinstance(stmt, Barrier) else stmt), self.kept)

    def _parallel(self, loop: Parallel) -> Block:
        body, thread = self.in_one_thread(loop.body), self.launch.thread
        if thread in used_variables(body) or not self._arrays.isdisjoint(effects(body).touched):
            position = flat_index(loop.vars, loop.extents, int64)
            body = (Let(thread, cast(position % len(self.members) + self.members.start, thread.dtype)), *body)
        return serially(replace(loop, body=body))
