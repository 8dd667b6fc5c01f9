"""Turns branches on ranges of the thread index into thread groups, where they hold work that threads do together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tile_dsl.analysis.effects import effects, own_effects
from tile_dsl.analysis.thread_groups import by_thread_group
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.errors import ProgramError, TileError
from tile_dsl.ir.evaluate import known_value
from tile_dsl.ir.explicit import Signal, ThreadGroup
from tile_dsl.ir.expr import TRUE, Binary, Buffer, Expr, Var, all_of, as_expr, conjuncts, const, negate
from tile_dsl.ir.ranges import Ranges
from tile_dsl.ir.stmt import TILE_STATEMENTS, Barrier, Block, If, Launch, Let, Parallel, Stmt
from tile_dsl.ir.visit import (
    contains,
    leaves_loop,
    loads,
    map_blocks,
    map_expressions,
    rewrite,
    subexpressions,
    substitute,
    variables,
)
from tile_dsl.targets.architectures import WARP
from tile_dsl.transforms.private_fragments import localise_common_fragments

_LARGEST_INLINED = 60  # nodes


def form_thread_groups(launch: Launch, for_exchanges: bool = False) -> Launch:
    """With `for_exchanges`, so do branches whose threads write a shared tile that they also read."""
    former = _Former(launch, for_exchanges)
    body = former.block(launch.body, range(launch.threads))
    if not former.threads:
        return launch
    return replace(launch, body=former.assign_fragments(localise_common_fragments(body, former.everyone)))


class _Former:
    def __init__(self, launch: Launch, for_exchanges: bool) -> None:
        self.launch, self.everyone, self.for_exchanges = launch, range(launch.threads), for_exchanges
        self.threads: dict[range, Var] = {}
        self.ranges = Ranges()
        self.ranges.bind(launch.thread, 0, launch.threads - 1)
        self.definitions: dict[Var, Expr] = {}  # of what depends on the thread's index, in terms of that

    def _needs_thread_group(self, block: Block) -> bool:
        if contains(block, *TILE_STATEMENTS, Barrier, Signal):
            return True
        effect = effects(block if self.for_exchanges else ())
        return any(buffer.scope == "shared" for buffer in effect.reads & effect.writes)

    def block(self, block: Block, members: range) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt, members))

    def _statement(self, stmt: Stmt, members: range) -> Block:
        if isinstance(stmt, Let) and stmt.value.weight <= _LARGEST_INLINED and not loads(stmt.value):
            value = substitute(stmt.value, self.definitions)
            if self.launch.thread in variables(value) and value.weight <= _LARGEST_INLINED:
                self.definitions[stmt.var] = value
        if isinstance(stmt, If) and (thread_groups := self._thread_groups(stmt, members)) is not None:
            return thread_groups
        stmt = self._among(stmt, members)
        return (map_blocks(stmt, lambda child: self.block(child, members)),)

    def _values(self, expr: Expr, members: range) -> np.ndarray | None:
        """In each of the threads, if it depends on nothing else, and needs no more than its type's bits."""
        products = (node for node in subexpressions(expr) if isinstance(node, Binary) and node.op in ("*", "<<"))
        if any(node.dtype == int32 and self.ranges.bounds(node) == int32.limits for node in products):
            return None
        values = known_value(expr, {self.launch.thread: np.array(members)})
        return None if values is None else np.broadcast_to(values, len(members))

    def _among(self, stmt: Stmt, members: range) -> Stmt:
        """`stmt` in terms of a group's own index. What its threads agree on, such as `thread // 128`, is a constant."""
        if members == self.everyone:
            return stmt

        def settled(node: Expr) -> Expr:
            values = self._values(node, members) if variables(node) == {self.launch.thread} else None
            return const(int(values[0]), node.dtype) if values is not None and (values == values[0]).all() else node

        own = {self.launch.thread: self.threads[members] + as_expr(members.start)}
        return map_expressions(stmt, lambda expr: substitute(rewrite(substitute(expr, self.definitions), settled), own))

    def _thread_groups(self, branch: If, members: range) -> Block | None:
        """None if the branch is to stay one."""
        both = branch.body + branch.orelse
        if not self._needs_thread_group(both) or leaves_loop(both) or self._split(branch, members) is None:
            return None
        groups: list[tuple[range | Expr, Block]] = []
        for condition, body in self._arms(TRUE, (branch,), members):
            threads = np.array(members)[self._values(condition, members) == 1]
            if not len(threads) or not body:
                continue
            group = range(int(threads[0]), int(threads[-1]) + 1)
            is_whole = len(group) == 1 or group == members or not (group.start % WARP or len(group) % WARP)
            if self._needs_thread_group(body) and len(group) == len(threads) and is_whole:
                groups.append((group, body))
            elif contains(body, *TILE_STATEMENTS, Barrier):
                return None
            else:
                groups.append((condition, body))
        result: list[Stmt] = []
        for who, body in groups:
            if isinstance(who, range):
                result += self._thread_group(who, body, branch, members)
            else:
                result.append(self._among(If(who, self.block(body, members), location=branch.location), members))
        return tuple(result)

    def _split(self, branch: If, members: range) -> tuple[Expr, Expr] | None:
        """The part of the condition that depends on the thread's index alone, and the rest."""
        parts = conjuncts(substitute(branch.condition, self.definitions))
        by_thread = [part for part in parts if variables(part) == {self.launch.thread} and not loads(part)]
        rest = all_of(part for part in parts if part not in by_thread)
        if not by_thread or self._values(all_of(by_thread), members) is None or (rest != TRUE and branch.orelse):
            return None
        return all_of(by_thread), rest

    def _arms(self, path: Expr, body: Block, members: range) -> Iterator[tuple[Expr, Block]]:
        """The arms of a chain of `elif`s on the thread's index, each with the condition that leads to it."""
        match body:
            case (If() as branch,) if split := self._split(branch, members):
                by_thread, rest = split
                yield all_of([path, by_thread]), branch.body if rest == TRUE else (replace(branch, condition=rest),)
                yield from self._arms(all_of([path, negate(by_thread)]), branch.orelse, members)
            case _:
                yield path, body

    def _thread_group(self, members: range, body: Block, origin: Stmt, around: range) -> Block:
        if members == around:
            return self.block(body, members)
        thread = self.threads.setdefault(members, Var("member"))
        return (ThreadGroup(thread, members, self.block(body, members), location=origin.location),)

    def assign_fragments(self, body: Block) -> Block:
        """A fragment lives in one thread group's registers, so that group runs every tile statement that uses it."""
        while True:
            users: dict[Buffer, dict[range, Stmt]] = defaultdict(dict)
            for stmt, members in by_thread_group(body, self.everyone):
                for buffer in own_effects(stmt).touched:
                    if buffer.scope == "fragment":
                        users[buffer].setdefault(members, stmt)
            owners = {fragment: _owner(fragment, found) for fragment, found in users.items() if len(found) > 1}
            if not owners:
                return body
            body = self._handed_over(body, self.everyone, owners)

    def _handed_over(self, block: Block, members: range, owners: dict[Buffer, range]) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            touched = (effects([stmt]) if isinstance(stmt, Parallel) else own_effects(stmt)).touched
            foreign = sorted((b for b in touched if owners.get(b, members) != members), key=lambda b: b.name)
            if not foreign:
                inside = stmt.members if isinstance(stmt, ThreadGroup) else members
                result.append(map_blocks(stmt, lambda child: self._handed_over(child, inside, owners)))  # noqa: B023
            elif isinstance(stmt, TILE_STATEMENTS) and members == self.everyone:
                result += self._thread_group(owners[foreign[0]], (stmt,), stmt, members)
            else:
                raise _held_by_others(foreign[0], owners[foreign[0]], stmt)
        return tuple(result)


def _owner(fragment: Buffer, users: dict[range, Stmt]) -> range:
    owner = min(users, key=len)
    for members, stmt in users.items():
        if not (members.start <= owner.start and owner.stop <= members.stop):
            raise _held_by_others(fragment, owner, stmt)
    return owner


def _held_by_others(fragment: Buffer, owner: range, stmt: Stmt) -> TileError:
    return ProgramError(
        f"`{fragment.name}` is in the registers of threads {owner.start} to {owner.stop - 1}, but others use it here.",
        stmt.location,
        "Give each group of threads a fragment of its own, and pass values between them in shared memory.",
    )
