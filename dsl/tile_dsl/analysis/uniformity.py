"""Which values, and which control flow, differ between the threads of a block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.ir.explicit import ExternalCall, ThreadGroup
from tile_dsl.ir.expr import Buffer, Expr, Load, Var
from tile_dsl.ir.stmt import Atomic, Block, Break, Continue, For, If, Launch, Let, Parallel, Stmt, Store, While
from tile_dsl.ir.visit import (
    allocated,
    child_blocks,
    contains,
    expressions,
    inner_variables,
    leaves_loop,
    subexpressions,
    used_variables,
)

# A statement stands for the control flow inside it, and None for that outside all statements.
_Node = Var | Buffer | Stmt | None


class Uniformity:
    """`varying` holds the variables and local buffers that may differ between threads or parallel iterations.

    What is read from the buffers in `sources` counts as varying too.
    """

    def __init__(self, launch: Launch, sources: Iterable[Buffer] = ()) -> None:
        self.thread = launch.thread
        self._followers: defaultdict[_Node, list[_Node]] = defaultdict(list)  # what varies if the key does
        self._link(launch.body, control=None, loop=None)
        self._link_across_thread_groups(launch)
        reached: list[_Node] = [launch.thread, *sources]
        for node in reached:
            reached += self._followers.pop(node, ())
        self.varying = {node for node in reached if isinstance(node, Var | Buffer)}

    def differs(self, *exprs: Expr) -> bool:
        return not self.varying.isdisjoint(inputs(*exprs))

    def diverges(self, stmt: Stmt) -> bool:
        """Whether threads that reach this branch or loop together may take different paths through it."""
        if isinstance(stmt, For | While):
            return self.differs(*expressions(stmt)) or self._leaves_unevenly(stmt.body)
        return isinstance(stmt, If) and self.differs(stmt.condition)

    def from_threads(self, loop: Stmt) -> set[Var | Buffer]:
        """What a loop takes from outside that differs between threads."""
        own = allocated([loop]) | inner_variables([loop])
        return self.varying & (used_variables([loop]) | effects([loop]).reads) - own

    def _leaves_unevenly(self, block: Block) -> bool:
        return any(
            leaves_loop((stmt,)) if self.differs(stmt.condition) else self._leaves_unevenly(stmt.body + stmt.orelse)
            for stmt in block
            if isinstance(stmt, If)
        )

    def _link(self, block: Block, control: _Node, loop: _Node) -> None:
        """`control` varies if threads may not all run `block`, and `loop` is the innermost loop around it."""
        for stmt in block:
            match stmt:
                case Let():
                    self._follow(stmt.var, *inputs(stmt.value))
                case Atomic(previous=Var() as previous):
                    self._follow(previous, self.thread)
                case Store() if stmt.buffer.scope == "local":
                    self._follow(stmt.buffer, control, *inputs(*expressions(stmt)))
                case Break() | Continue():
                    self._follow(loop, control)
                case ThreadGroup():
                    self._follow(stmt.thread, self.thread)
                case ExternalCall():
                    for buffer in own_effects(stmt).writes:
                        self._follow(buffer if buffer.scope == "local" else stmt, self.thread)
                case Parallel():
                    self._followers[self.thread] += [stmt, *stmt.vars]
                case If() | For() | While():
                    self._follow(stmt, *inputs(*expressions(stmt)))
                    if isinstance(stmt, For):
                        self._follow(stmt.var, *inputs(stmt.start))
            for child in child_blocks(stmt):
                self._follow(stmt, control)
                self._link(child, stmt, stmt if isinstance(stmt, For | While) else loop)

    def _link_across_thread_groups(self, launch: Launch) -> None:
        """A local that a thread group changes differs for readers of whom only some are in that thread group."""
        if not contains(launch.body, ThreadGroup):
            return
        uses = [(own_effects(stmt), members) for stmt, members in by_thread_group(launch.body, range(launch.threads))]
        writers = {(b, members) for effect, members in uses for b in effect.writes if b.scope == "local"}
        for effect, readers in uses:
            for buffer, members in writers:
                common = range(max(readers.start, members.start), min(readers.stop, members.stop))
                if buffer in effect.reads and 0 < len(common) < len(readers):
                    self._follow(buffer, self.thread)

    def _follow(self, node: _Node, *sources: _Node) -> None:
        for source in sources:
            self._followers[source].append(node)


def inputs(*exprs: Expr) -> Iterator[Var | Buffer]:
    """The variables and buffers that the expressions read."""
    nodes = (node for expr in exprs for node in subexpressions(expr))
    return (node.buffer if isinstance(node, Load) else node for node in nodes if isinstance(node, Var | Load))
