"""Gives `r[g] += v` and its kin the serial loop's result, where several iterations, threads or blocks may share a `g`.

`find_accumulations` marks those stores, so that the race checks take them for atomics. `lower_accumulations` then makes
a reduction of each whose subscript ignores some axes of its loop, and an atomic of any other.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tile_dsl.analysis.effects import effects
from tile_dsl.analysis.folds import Fold, as_fold
from tile_dsl.analysis.subscripts import Subscripts
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.ir.dtypes import BY_NAME, GREATEST_HALF, DType, boolean, float16, float32, int64
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import (
    TRUE,
    Binary,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    all_of,
    as_expr,
    as_int,
    binary,
    bounds_checks,
    cast,
    const,
    known_int,
    select,
    tile_buffer,
)
from tile_dsl.ir.reductions import neutral, updated
from tile_dsl.ir.stmt import (
    Allocate,
    Atomic,
    AtomicOp,
    Block,
    Break,
    If,
    Launch,
    Let,
    Parallel,
    Reduce,
    ReduceOp,
    Region,
    Stmt,
    Store,
    While,
    iteration_count,
)
from tile_dsl.ir.visit import (
    child_blocks,
    contains,
    inner_variables,
    loads,
    loads_of,
    map_blocks,
    subexpressions,
    substitute,
    substitute_block,
    transform,
    used_variables,
    variables,
    walk,
)
from tile_dsl.transforms.elementwise import once, serially

_MOST_PARTIALS = 128  # in each thread's registers
_HEAVIEST_INLINED = 200  # nodes
_REDUCTIONS: dict[AtomicOp, ReduceOp] = {"add": "sum", "max": "max", "min": "min"}
_REDUCTIONS |= {"max_nan": "max_nan", "min_nan": "min_nan"}


@dataclass(frozen=True, eq=False)
class _Accumulate(Atomic):
    may_be_wider = True


def find_accumulations(launch: Launch, subscripts: Subscripts, uniformity: Uniformity) -> Launch:
    finder = _Finder(launch, subscripts, uniformity)
    body = finder.block(launch.body, None, launch.thread, {})
    return replace(launch, body=_without(body, finder.absorbed)) if finder.has_found else launch


class _Finder:
    def __init__(self, launch: Launch, subscripts: Subscripts, uniformity: Uniformity) -> None:
        self.launch, self.subscripts, self.uniformity = launch, subscripts, uniformity
        self.blocks = {var for var, size in zip(launch.blocks, launch.grid, strict=True) if known_int(size) != 1}
        self.bound = inner_variables([launch])
        self.written = {buffer for buffer in effects(launch.body).writes if buffer.scope != "local"}
        self.absorbed: set[Var] = set()
        self.has_found = False

    def block(self, block: Block, spread: Stmt | None, thread: Var, reads: dict[Var, Expr]) -> Block:
        """`spread` is the parallel loop around the block, or the statement that threads go through differently.

        `reads` are the bindings that read changing memory and still hold: the old value may have a name.
        """
        result: list[Stmt] = []
        for stmt in block:
            target = stmt.body[0] if isinstance(stmt, If) and len(stmt.body) == 1 else stmt
            new = None
            if isinstance(target, Store) and target.buffer.scope != "local":
                fold = as_fold(substitute_block([stmt], reads)[0] if reads else stmt)
                if new := fold and self._accumulation(fold, spread, thread):
                    self.absorbed |= reads.keys()
                    self.has_found = True
            if new is None and child_blocks(stmt):
                inner = spread or (stmt if isinstance(stmt, Parallel) or self.uniformity.diverges(stmt) else None)
                member = stmt.thread if isinstance(stmt, ThreadGroup) else thread
                inherited = reads if isinstance(stmt, If) else {}
                new = map_blocks(stmt, lambda child: self.block(child, inner, member, dict(inherited)))  # noqa: B023
            result.append(new or stmt)
            if isinstance(stmt, Let):
                value = substitute(stmt.value, reads)
                if value.weight <= _HEAVIEST_INLINED and not self.written.isdisjoint(_buffers(value)):
                    reads[stmt.var] = value
            elif reads and (changed := effects([stmt]).changed):
                reads = {var: value for var, value in reads.items() if changed.isdisjoint(_buffers(value))}
        return tuple(result)

    def _accumulation(self, fold: Fold, spread: Stmt | None, thread: Var) -> Stmt | None:
        store = fold.store
        update = _Accumulate(fold.op, store.buffer, store.indices, fold.term, location=store.location)
        is_uniform = (
            self.launch.style != "threads" and spread is None and not self.uniformity.differs(*store.indices, fold.term)
        )
        from_memory = self.subscripts.reads_memory(*store.indices) or self._wraps_at_run_time(store)
        if isinstance(spread, Parallel):
            shares = not self._is_private(spread, store.buffer, thread)
        else:  # where the indices can be worked out, threads that share an element are refused
            is_common = self.launch.style == "threads" and not self.uniformity.differs(*store.indices)
            shares = from_memory and not is_uniform and not self._tells({thread}, store, self.uniformity.varying)
            shares |= is_common and spread is None and self.launch.threads > 1 and store.buffer.scope != "fragment"
        if from_memory and store.buffer.scope == "global":
            shares = shares or not self._tells(self.blocks, store, self.bound)
        return None if not shares else once(update) if is_uniform else update

    def _wraps_at_run_time(self, store: Store) -> bool:
        """As in `r[i % n]`: which elements meet is then as unknown as it is for indices from memory."""
        nodes = (node for index in store.indices for node in subexpressions(self.subscripts.expanded(index)))
        divisors = (node.right for node in nodes if isinstance(node, Binary) and node.op in ("%", "//"))
        return any(variables(divisor) - self.bound for divisor in divisors)

    def _tells(self, lanes: set[Var], store: Store, varying: frozenset[Var] | set[Var | Buffer]) -> bool:
        free = {var for var in varying if isinstance(var, Var)} | (self.bound - set(self.launch.blocks))
        return lanes <= self.subscripts.told_apart([store.indices], free | lanes)

    def _is_private(self, loop: Parallel, buffer: Buffer, thread: Var) -> bool:
        found = _told_apart(loop, buffer, self.subscripts, self.uniformity)
        return thread in found or found >= _axes(loop)


def _buffers(expr: Expr) -> set[Buffer]:
    return {load.buffer for load in loads(expr)}


def _axes(loop: Parallel) -> set[Var]:
    return {var for var, extent in zip(loop.vars, loop.extents, strict=True) if known_int(extent) != 1}


def _subscripts(block: Block, buffer: Buffer) -> Iterator[tuple[Expr, ...]]:
    for stmt in walk(block):
        yield from (load.indices for load in loads_of(stmt) if load.buffer is buffer)
        if isinstance(stmt, Store | Atomic) and stmt.buffer is buffer:
            yield stmt.indices


def _told_apart(loop: Parallel, buffer: Buffer, subscripts: Subscripts, uniformity: Uniformity) -> set[Var]:
    places = set(_subscripts(loop.body, buffer))
    named = variables(*(subscripts.expanded(index) for place in places for index in place))
    return subscripts.told_apart(places, inner_variables([loop]) | (named & uniformity.varying))


def _without(body: Block, bindings: set[Var]) -> Block:
    """Drops those of the bindings that nothing uses any more."""
    while unused := bindings - used_variables(body):
        body = transform(body, lambda stmt: () if isinstance(stmt, Let) and stmt.var in unused else stmt)  # noqa: B023
        bindings = bindings - unused
    return body


def lower_accumulations(launch: Launch, subscripts: Subscripts, uniformity: Uniformity) -> Launch:
    def visit(block: Block, threads: int) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Parallel):
                result += _Loop(stmt, threads, subscripts, uniformity).lowered()
            else:
                count = len(stmt.members) if isinstance(stmt, ThreadGroup) else threads
                result.append(_as_atomic(map_blocks(stmt, lambda child: visit(child, count))))  # noqa: B023
        return tuple(result)

    has_any = contains(launch.body, _Accumulate)
    return replace(launch, body=visit(launch.body, launch.threads)) if has_any else launch


def _as_atomic(stmt: Stmt) -> Stmt:
    if not isinstance(stmt, _Accumulate):
        return stmt
    update = functools.partial(Atomic, stmt.op, stmt.buffer, stmt.indices, location=stmt.location)
    dtype = stmt.buffer.dtype
    if stmt.op == "add" and dtype.is_float and stmt.value.dtype.is_float and stmt.value.dtype.bits > dtype.bits:
        return _rounded_once(stmt)
    if _is_wider_factor(stmt) and stmt.buffer.scope != "fragment":
        return _by_exchange(stmt)
    if not _truncates(stmt):
        return update(_narrowed(stmt, dtype))
    # The sum is cut towards 0: down by the term's floor, then up again if it is a negative fraction.
    term, old = Var("term", stmt.value.dtype), Var("old", dtype)
    floor = Call("floor", (term,), term.dtype)
    is_short = all_of([binary("!=", floor, term), binary("<", cast(old, term.dtype) + term, const(0, term.dtype))])
    is_fragment = stmt.buffer.scope == "fragment"
    steps = (
        Let(term, stmt.value, location=stmt.location),
        *((Let(old, Load(stmt.buffer, stmt.indices), location=stmt.location),) if is_fragment else ()),
        update(cast(cast(floor, int64), dtype), None if is_fragment else old),
        If(is_short, (update(const(1, dtype)),), location=stmt.location),
    )
    return If(TRUE, steps, location=stmt.location)


def _rounded_once(add: Atomic) -> Stmt:
    """Adds a wider term. An atomic would round the term and then the sum, so a second one makes up the difference."""
    dtype, wide, where = add.buffer.dtype, add.value.dtype, add.location
    update = functools.partial(Atomic, "add", add.buffer, add.indices, location=where)
    if add.buffer.scope == "fragment":
        return update(cast(add.value, dtype))
    term, first, old, error = Var("term", wide), Var("rounded", dtype), Var("old", dtype), Var("error", wide)
    finite: Expr = term
    if dtype == float16:  # the sum may be in range though the term is not
        most, size = const(GREATEST_HALF, wide), Call("abs", (term,), wide)
        is_near = all_of([binary("<", most, size), binary("<=", size, most + most)])
        finite = select(is_near, Call("copysign", (most, term), wide), term)
    wanted, got = (cast(cast(cast(old, wide) + each, dtype), wide) for each in (term, cast(first, wide)))
    is_off = all_of([binary("!=", wanted, got), Call("isfinite", (got,), boolean)])
    steps = (
        Let(term, add.value, location=where),
        Let(first, cast(finite, dtype), location=where),
        update(first, old),
        Let(error, select(is_off, wanted - got, const(0, wide)), location=where),
        If(binary("!=", error, const(0, wide)), (update(cast(error, dtype)),), location=where),
    )
    return If(TRUE, steps, location=where)


def _is_wider_factor(update: Atomic) -> bool:
    """The product may be in range though the factor is not."""
    dtype = update.buffer.dtype
    return (
        update.op == "mul" and dtype.is_float and update.value.dtype.is_float and update.value.dtype.bits > dtype.bits
    )


def _by_exchange(update: Atomic) -> Stmt:
    """Guesses the element, and exchanges it for the result until the guess was right."""
    dtype, where = update.buffer.dtype, update.location
    guess, term, old = (
        tile_buffer("guess", [], dtype, "local", where),
        Var("term", update.value.dtype),
        Var("old", dtype),
    )
    guessed = Load(guess, ())
    result = cast(updated(update.op, cast(guessed, term.dtype), term), dtype)
    bits = (Call("reinterpret", (each,), BY_NAME[f"uint{dtype.bits}"]) for each in (old, guessed))
    attempt = (
        Atomic("exchange", update.buffer, update.indices, result, old, expected=guessed, location=where),
        If(binary("==", *bits), (Break(location=where),), location=where),
        Store(guess, (), old, location=where),
    )
    start = Let(term, update.value, location=where), Allocate(guess), Store(guess, (), const(0, dtype), location=where)
    return If(TRUE, (*start, While(TRUE, attempt, location=where)), location=where)


def _truncates(update: Atomic) -> bool:
    return update.buffer.dtype.is_integer and update.value.dtype.is_float


def _narrowed(update: Atomic, dtype: DType) -> Expr:
    """The term in `dtype`. One that loses a maximum or a minimum by being out of range still loses."""
    term = update.value
    if update.op in ("max", "min") and dtype.is_integer and term.dtype.is_integer:
        limit = dtype.limits[update.op == "min"]
        if term.dtype.limits[0] < limit < term.dtype.limits[1]:
            term = binary(update.op, term, const(limit, term.dtype))
    return cast(term, dtype)


def as_store(update: Atomic) -> Store:
    """The same, for an element that nothing else touches meanwhile."""
    old = Load(update.buffer, update.indices, update.location)
    dtype = update.value.dtype if update.value.dtype.bits > old.dtype.bits else old.dtype
    value = updated(update.op, cast(old, dtype), cast(update.value, dtype))
    return Store(update.buffer, update.indices, cast(value, old.dtype), location=update.location)


class _Loop:
    def __init__(self, loop: Parallel, threads: int, subscripts: Subscripts, uniformity: Uniformity) -> None:
        self.loop, self.threads, self.subscripts, self.uniformity = loop, threads, subscripts, uniformity
        self.inner = inner_variables(loop.body)

    def lowered(self) -> Block:
        loop, effect = self.loop, effects(self.loop.body)
        groups: dict[tuple[Buffer, AtomicOp, tuple[Expr, ...]], list[_Accumulate]] = defaultdict(list)
        for stmt in walk(loop.body):
            if isinstance(stmt, _Accumulate):
                groups[stmt.buffer, stmt.op, tuple(map(self.subscripts.expanded, stmt.indices))].append(stmt)
        ops = [buffer for buffer, _ in {key[:2] for key in groups}]
        tangled = {buffer for buffer in ops if ops.count(buffer) > 1 or buffer in effect.reads | effect.writes}
        by_memory = {key[0] for key in groups if key[0] in tangled and self.subscripts.reads_memory(*key[2])}
        by_memory |= {key[0] for key, updates in groups.items() if any(map(_truncates, updates))}  # order matters
        by_memory |= {
            k[0] for k, updates in groups.items() if k[0].scope == "fragment" and any(map(_is_wider_factor, updates))
        }
        if by_memory:
            return (self._in_order(by_memory),)
        before: list[Stmt] = []
        first: list[Stmt] = []
        after: list[Stmt] = []
        moved: dict[Stmt, Buffer] = {}
        for (buffer, op, indices), updates in groups.items():
            if buffer not in tangled and (folded := self._folded_axes(buffer, op, indices)):
                dtype = float32 if buffer.dtype.is_narrow_float else buffer.dtype
                partial = tile_buffer(
                    f"{buffer.name}_part", map(as_int, loop.extents), dtype, "fragment", loop.location
                )
                moved |= dict.fromkeys(updates, partial)
                before.append(Allocate(partial, location=loop.location))
                first.append(Store(partial, loop.vars, neutral(op, dtype), location=loop.location))
                update = _Accumulate(op, buffer, indices, neutral(op, dtype), location=updates[0].location)
                after += self._fold_in(partial, folded, update, is_guarded=not set(updates) & set(loop.body))

        def visit(block: Block) -> Block:
            return tuple(
                as_store(replace(stmt, buffer=moved[stmt], indices=loop.vars))
                if isinstance(stmt, _Accumulate) and stmt in moved
                else _as_atomic(map_blocks(stmt, visit))
                for stmt in block
            )

        return (*before, replace(loop, body=(*first, *visit(loop.body))), *after)

    def _in_order(self, buffers: set[Buffer]) -> Parallel:
        """Iterations that may see each other's updates run one after another, in one thread."""
        loop = self.loop
        apart = set.intersection(*(_told_apart(loop, each, self.subscripts, self.uniformity) for each in buffers))
        axes = list(zip(loop.vars, loop.extents, strict=True))
        outer, inner = ([axis for axis in axes if (axis[0] in apart) == wanted] for wanted in (True, False))

        def lowered(stmt: Stmt) -> Stmt:
            is_own = isinstance(stmt, _Accumulate) and stmt.buffer.scope == "fragment" and stmt.buffer in buffers
            return (
                as_store(stmt) if isinstance(stmt, Atomic) and is_own and _is_wider_factor(stmt) else _as_atomic(stmt)
            )

        nest = serially(_over(inner, transform(loop.body, lowered), loop))
        return _over(outer, nest, loop) if outer else once(*nest)

    def _folded_axes(self, buffer: Buffer, op: AtomicOp, indices: tuple[Expr, ...]) -> list[int]:
        """The loop's axes that the subscript ignores, if a reduction can take them."""
        used = variables(*indices)
        is_plain = not (loads(*indices) or used & self.inner or (used - set(self.loop.vars)) & self.uniformity.varying)
        fits = 0 < (iteration_count(self.loop) or 0) <= _MOST_PARTIALS * self.threads
        if not (is_plain and fits and op in _REDUCTIONS) or buffer.dtype == boolean:
            return []
        return [axis for axis, var in enumerate(self.loop.vars) if var in _axes(self.loop) - used]

    def _fold_in(self, partial: Buffer, folded: list[int], update: _Accumulate, is_guarded: bool) -> Iterator[Stmt]:
        where, axes = update.location, list(zip(self.loop.vars, self.loop.extents, strict=True))
        for axis in reversed(folded):
            del axes[axis]
            shape = [as_int(extent) for _, extent in axes] or [1]
            result = tile_buffer(partial.name, shape, partial.dtype, "fragment", where)
            yield Allocate(result, location=where)
            yield Reduce(
                _REDUCTIONS[update.op], Region.whole(partial), Region.whole(result), axis, True, location=where
            )
            partial = result
        fresh = {var: Var(var.name, var.dtype) for var, _ in axes}
        place = tuple(fresh.values()) or (as_expr(0),)
        is_apart = self.subscripts.told_apart([update.indices], fresh) >= _axes(self.loop) & fresh.keys()
        checks = bounds_checks(update.buffer, update.indices) if update.buffer.scope != "global" else []
        indices = tuple(substitute(index, fresh) for index in update.indices)
        update = replace(update, indices=indices, value=Load(partial, place, where))
        last: Stmt = as_store(update) if is_apart and update.buffer.scope != "global" else _as_atomic(update)
        # A guard may have kept the updates away from an index outside the tile, or from a NaN that any term replaces.
        tests = [substitute(check, fresh) for check in checks if not self.subscripts.ranges.proves(check)]
        if is_guarded and update.op in ("max", "min") and partial.dtype.is_float:
            tests.append(binary("!=", update.value, neutral(update.op, partial.dtype)))
        if tests:
            last = If(all_of(tests), (last,), location=where)
        yield _over([(fresh[var], extent) for var, extent in axes], (last,), update) if axes else once(last)


def _over(axes: list[tuple[Var, Expr]], body: Block, origin: Stmt) -> Parallel:
    return Parallel(tuple(var for var, _ in axes), tuple(extent for _, extent in axes), body, location=origin.location)
