"""Works out the addresses that each warp gives to each memory instruction of a lowered kernel.

The kernel's integer arithmetic is run on arrays whose last axis is the thread. Other axes sample the first and the
last block, and the iterations of each loop. Nothing is read from memory, so an index that comes from data stays
unknown.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tile_dsl.backends.cuda.nodes import MOVES, Address, Intrinsic, SiteNumber
from tile_dsl.ir.errors import Location
from tile_dsl.ir.evaluate import evaluate, known_value
from tile_dsl.ir.expr import Binary, Buffer, Call, Expr, Load, Select, Var
from tile_dsl.ir.stmt import Block, For, If, Let, Stmt, Store
from tile_dsl.ir.visit import child_blocks, expressions, nodes_of, rewrite, subexpressions, walk
from tile_dsl.targets.architectures import WARP

BANKS, BANK_BYTES = 32, 4
_SECTOR_BYTES = 32
_MOST_CASES = 128  # of blocks and iterations together, beyond which a loop is sampled at its ends alone
_SERIAL_ITERATIONS = 4


@dataclass(frozen=True)
class Access:
    """One kind of access at one place in the program. The figures are None where the addresses are not known.

    `ways` is the most words of one bank that lanes served together ask for: 1 means no conflict.
    `efficiency` is the share that a warp uses of the 32-byte sectors of global memory that it touches.
    """

    location: Location | None
    buffer: str
    scope: str
    verb: str  # "reads", "writes" or "updates"
    instruction: str  # "ldmatrix", "stmatrix", "cp.async", or empty for plain ones
    bytes: int  # of one lane
    is_reached: bool
    ways: int | None = None
    efficiency: float | None = None


def find_accesses(body: Block, threads: int, grid: tuple[Expr, ...], sizes: Mapping[Var, int]) -> list[Access]:
    """`sizes` holds the run-time integers."""
    runner = _Runner(threads, grid, sizes)
    runner.block(body, runner.values[runner.builtins["thread_index"]] < threads, 2, 2)
    return runner.accesses


def conflict_ways(addresses: Any, active: Any, size: int) -> int:
    """For byte addresses whose last axis is whole warps. The hardware serves 128 bytes' worth of lanes at a time."""
    unit = max(size, BANK_BYTES)
    lanes = BANKS * BANK_BYTES // unit
    units = _distinct(addresses // unit, active, lanes)
    rows = np.nonzero(units >= 0)[0]
    return int(np.bincount(rows * lanes + units[units >= 0] % lanes).max())


def sector_efficiency(addresses: Any, active: Any, size: int) -> float:
    used, touched = (int((_distinct(addresses // unit, active, WARP) >= 0).sum()) for unit in (size, _SECTOR_BYTES))
    return used * size / (touched * _SECTOR_BYTES)


def _distinct(values: Any, active: Any, lanes: int) -> Any:
    """A row for each group of lanes, with -1 for those that are idle or repeat another's value."""
    rows = np.sort(np.where(active, values, -1).reshape(-1, lanes), axis=1)
    return np.where(np.diff(rows, axis=1, prepend=-1) == 0, -1, rows)


class _Runner:
    def __init__(self, threads: int, grid: tuple[Expr, ...], sizes: Mapping[Var, int]) -> None:
        self.accesses: list[Access] = []
        self.values: dict[Var, Any] = dict(sizes)
        self.thread = np.arange(-(-threads // WARP) * WARP)
        known = {"thread_index": self.thread, "elect": (self.thread % WARP == 0).astype(np.int64)}
        for axis, size in zip("xyz", grid, strict=True):
            known[f"block_{axis}"] = np.array([[0], [max(0, evaluate(size, sizes) - 1)]])
        self.builtins = {name: Var(name) for name in known}
        self.values |= {self.builtins[name]: value for name, value in known.items()}
        self.scalars: dict[Buffer, Var] = {}

    def known(self, expr: Expr) -> Any:
        def rule(node: Expr) -> Expr:
            if isinstance(node, Call) and node.function in ("uniform", "checked", "afresh"):
                return node.arguments[0]
            if isinstance(node, Call):
                return self.builtins.get(node.function, node)
            return self.scalars.get(node.buffer, node) if type(node) is Load else node

        return known_value(rewrite(expr, rule), self.values)

    def bind(self, var: Var, value: Any) -> None:
        if value is None:
            self.values.pop(var, None)
        else:
            self.values[var] = value

    def arms(self, condition: Expr, active: Any) -> tuple[Any, Any]:
        """The threads that may take each side."""
        taken = self.known(condition)
        return (active, active) if taken is None else (active & (taken != 0), active & (taken == 0))

    def block(self, block: Block, active: Any, rank: int, cases: int) -> None:
        for stmt in block:
            if child_blocks(stmt) and not any(map(_matters, walk([stmt]))):
                continue
            for expr in expressions(stmt):
                self.expression(expr, active)
            match stmt:
                case Intrinsic():
                    self.instruction(stmt, active)
                case Let():
                    self.bind(stmt.var, self.known(stmt.value))
                case Store() if not stmt.buffer.shape:
                    value = self.known(stmt.value)
                    var = self.scalars.setdefault(stmt.buffer, Var(stmt.buffer.name, stmt.buffer.dtype))
                    is_merged = value is not None and var in self.values
                    self.bind(var, np.where(active, value, self.values[var]) if is_merged else value)
                case If():
                    for arm, threads in zip((stmt.body, stmt.orelse), self.arms(stmt.condition, active), strict=True):
                        self.block(arm, threads, rank, cases)
                case For():
                    self.loop(stmt, active, rank, cases)
                case _:
                    for child in child_blocks(stmt):
                        self.block(child, active, rank, cases)

    def loop(self, loop: For, active: Any, rank: int, cases: int) -> None:
        start, stop = self.known(loop.start), self.known(loop.stop)
        has_count = start is not None and stop is not None
        count = max(1, int(np.max(-((start - stop) // loop.step)))) if has_count else _SERIAL_ITERATIONS
        wanted = max(2, min(_MOST_CASES // cases, _MOST_CASES if loop.unroll else _SERIAL_ITERATIONS))
        iterations = np.unique([*range(min(count, wanted - 1)), count - 1]).reshape(-1, *[1] * rank)
        if has_count:
            active = active & (iterations < -((start - stop) // loop.step))
        self.bind(loop.var, None if start is None else start + iterations * loop.step)
        self.block(loop.body, active, rank + 1, cases * len(iterations))
        for var in self.scalars.values():  # what the loop changed is as after its first iteration
            if np.ndim(value := self.values.get(var, 0)) > rank:
                self.values[var] = np.asarray(value)[0]

    def expression(self, expr: Expr, active: Any) -> None:
        if not any(_is_move(node) for node in subexpressions(expr)):
            return
        masks = [active] * len(expr.operands)
        if isinstance(expr, Select):
            masks[1:] = self.arms(expr.condition, active)
        elif isinstance(expr, Binary) and expr.op in ("and", "or"):
            masks[1] = self.arms(expr.left, active)[expr.op == "or"]
        elif isinstance(expr, Call):
            self.instruction(expr, active)
        for operand, mask in zip(expr.operands, masks, strict=True):
            self.expression(operand, mask)

    def instruction(self, move: Intrinsic | Call, active: Any) -> None:
        if move.function not in MOVES:
            return
        location = next((item.location for item in move.arguments if isinstance(item, SiteNumber)), None)
        for place in (item for item in move.arguments if isinstance(item, Address) and item.buffer.scope != "local"):
            buffer, verb, name, size = place.buffer, MOVES[move.function], "", place.buffer.dtype.bytes
            match move.function, move.template:
                case "load_vector" | "store_vector", (int(width),):
                    size *= width
                case "load_matrices", (int(count), _):  # eight lanes give the rows of each matrix
                    size, name, active = 16, "ldmatrix", active & (self.thread % WARP < 8 * count)
                case "store_matrices", _:
                    size, name = 16, "stmatrix"
                case "copy_async", (int(size),):
                    name, verb = "cp.async", "writes" if buffer.scope == "shared" else "reads"
            offset = self.known(place.indices[0]) if place.indices else 0
            ways = efficiency = None
            if offset is not None and active.any():
                addresses, lanes = np.broadcast_arrays(offset * buffer.dtype.bytes, active)
                if buffer.scope == "shared":  # a tile starts in bank 0
                    ways = conflict_ways(addresses - min(0, addresses.min()), lanes, size)
                elif (lanes := lanes & (addresses >= 0)).any():
                    efficiency = sector_efficiency(addresses, lanes, size)
            self.accesses.append(
                Access(location, buffer.name, buffer.scope, verb, name, size, bool(active.any()), ways, efficiency)
            )


def _is_move(node: Expr | Stmt) -> bool:
    return isinstance(node, Call | Intrinsic) and node.function in MOVES


def _matters(stmt: Stmt) -> bool:
    if _is_move(stmt) or (isinstance(stmt, Store) and not stmt.buffer.shape):
        return True
    return any(_is_move(node) for node in nodes_of(stmt))
