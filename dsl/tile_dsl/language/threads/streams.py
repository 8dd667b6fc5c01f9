"""A stream of random numbers for each thread: that of cuRAND's Philox generator, on every back end."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tile_dsl.analysis.effects import effects
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import Value, converted
from tile_dsl.ir.dtypes import float32, float64, uint64
from tile_dsl.ir.expr import Load, as_expr, cast, const, flat_index, product, tile_buffer
from tile_dsl.ir.stmt import Allocate, Block, Launch, Parallel, Stmt, Store
from tile_dsl.ir.visit import map_blocks, redirect, transform
from tile_dsl.language.launch import get_block_binding, get_thread_binding, get_thread_extent
from tile_dsl.language.threads import functions
from tile_dsl.language.threads.random import philox
from tile_dsl.language.threads.scalars import if_then_else

_FAR = 2**40  # between the draws of one iteration of a parallel loop, so that they meet no other iteration's


class _Stream:
    """The state in one launch. Called, it expands that launch."""

    def __init__(self, launch: Launch) -> None:
        self.thread, self.threads = launch.thread, launch.threads
        self.state = [tile_buffer(name, (), uint64, "local", here()) for name in ("seed", "sequence", "position")]

    def __call__(self, launch: Launch) -> Launch:
        if launch.thread is not self.thread:
            return launch
        zeros = [Store(buffer, (), const(0, uint64)) for buffer in self.state]
        return replace(launch, body=(*map(Allocate, self.state), *zeros, *self._block(launch.body)))

    def _block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for stmt in block:
            if isinstance(stmt, Parallel) and self.state[-1] in effects(stmt.body).writes:
                result += self._dealt(stmt)
            else:
                result.append(map_blocks(stmt, self._block))
        return tuple(result)

    def _dealt(self, loop: Parallel) -> Block:
        """Which thread runs an iteration is the compiler's choice. So equal runs of them use the threads' streams."""
        position, thread, threads = self.state[-1], self.thread, self.threads
        own = {buffer: replace(buffer) for buffer in self.state}
        is_seeded_inside = self.state[0] in effects(loop.body).writes

        def private(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Store) and stmt.buffer in own and not is_seeded_inside:
                stmt = replace(stmt, value=Load(position, ()) + const(_FAR, uint64))
            return redirect(stmt, own)

        number, run = flat_index(loop.vars, loop.extents), (product(loop.extents) + (threads - 1)) // threads
        before: list[Stmt] = []
        first: list[Stmt] = []
        for buffer, mine in own.items():
            table = tile_buffer(f"{buffer.name}s", [threads], uint64, "shared", loop.location)
            before += [Allocate(table), Store(table, (thread,), Load(buffer, ()), location=loop.location)]
            skipped = cast(number % run if buffer is position else as_expr(0), uint64)
            first += [Allocate(mine), Store(mine, (), Load(table, (number // run,), loop.location) + skipped)]
        after = Store(position, (), Load(position, ()) + cast(run, uint64))
        return *before, replace(loop, body=(*first, *transform(loop.body, private))), after


def _stream(what: str) -> _Stream | None:
    builder = in_kernel(what)
    thread = builder.launch(what).launch.thread
    return next((item for item in builder.expansions if isinstance(item, _Stream) and item.thread is thread), None)


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = "curandStatePhilox4_32_10_t") -> None:
    """Starts this thread at number `off` of stream `seq`, by default its index along the first axes of the launch."""
    if generator != "curandStatePhilox4_32_10_t":
        raise refuse(f"There is no generator {generator!r}.", "Leave `generator` out: it is Philox.")
    builder = in_kernel("T.rng_init")
    stream = _stream("T.rng_init") or _Stream(builder.launch("T.rng_init").launch)
    builder.expansions[stream] = None
    if seq is None:
        seq = get_block_binding().astype("int64") * get_thread_extent() + get_thread_binding()
    for buffer, value in zip(stream.state, (seed, seq, off), strict=True):
        builder.emit(Store(buffer, (), converted(value, uint64)))


def rng_rand() -> Value:
    """The next uint32 of the stream that T.rng_init started."""
    builder, stream = in_kernel("T.rng_rand"), _stream("T.rng_rand")
    if stream is None:
        raise refuse("This T.Kernel block has no random numbers yet.", "Call T.rng_init(seed) above this line.")
    seed, sequence, position = (Value(builder.let(buffer.name, Load(buffer, ()))) for buffer in stream.state)
    builder.emit(Store(stream.state[-1], (), (position + 1).use()))
    words = philox(seed, position >> 2, position >> 34, sequence, sequence >> 32)
    pairs = (if_then_else(position & 1, odd, even) for odd, even in (words[3:1:-1], words[1::-1]))
    return Value(builder.let("drawn", if_then_else(position & 2, *pairs).use()))


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Any:
    """A float of `bit` bits from that stream: "uniform" in (0, 1], or "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise refuse(f"There are no {dist!r} floats of {bit} bits.", 'Use "uniform" or "normal", and 32 or 64.')
    if dist == "normal":
        radius = functions.sqrt(functions.log(rng_rand_float(bit)) * -2)
        return radius * functions.sin(rng_rand_float(bit) * math.tau)
    if bit == 32:
        return rng_rand().astype(float32) * 2.0**-32 + 2.0**-33
    low, high = rng_rand().astype(uint64), rng_rand().astype(uint64)
    return (low ^ high << 21).astype(float64) * 2.0**-53 + 2.0**-54
