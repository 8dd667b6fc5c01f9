"""Values that the threads of a block combine: votes, and TVM's spelling of a reduction across threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tile_dsl.frontend.builder import Builder
from tile_dsl.frontend.loops import guarded, serial_nest
from tile_dsl.frontend.source import beyond_limit, refuse
from tile_dsl.frontend.tensors import Element
from tile_dsl.frontend.values import Value, choose, describe, named, scalar, truth
from tile_dsl.ir.expr import as_expr
from tile_dsl.language.launch import flat_thread, get_thread_binding, get_thread_extents
from tile_dsl.language.memory import alloc_shared, alloc_var
from tile_dsl.language.threads.atomics import atomic_add
from tile_dsl.language.threads.warp_specialization import outside_parallel, sync_threads
from tile_dsl.language.threads.warps import shfl_xor
from tile_dsl.language.tiles.copies import clear
from tile_dsl.targets.architectures import WARP

# Attributes that only steer TileLang's passes.
_HINTS = ("pragma_", "async_", "warp_specialize", "tl.", "volatile_scope", "threadblock_swizzle_pattern")


@dataclass(frozen=True)
class comm_reducer:
    """`combiner` takes one set of values and then another, in any order. `identity` has a neutral one for each."""

    combiner: Callable[..., Any]
    identity: Sequence[Any]

    def combined(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        result = self.combiner(*left, *right)
        values = result if isinstance(result, tuple | list) else [result]
        return [Value(named("combined", old.dtype(new).use())) for old, new in zip(left, values, strict=True)]


_reducer: ContextVar[comm_reducer | None] = ContextVar("tile_reducer", default=None)


@contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """With "reduce_scope", `node` is the `T.comm_reducer` of the `T.tvm_thread_allreduce` calls inside."""
    if attr_key != "reduce_scope" and not attr_key.startswith(_HINTS):
        raise beyond_limit(f"The attribute {attr_key!r} has no meaning here.", "If it is only a hint, remove it.")
    token = _reducer.set(node if attr_key == "reduce_scope" else _reducer.get())
    try:
        yield
    finally:
        _reducer.reset(token)


def tvm_thread_allreduce(count: Any, *operands: Any, dtype: Any = None) -> None:
    """`(n, n values, condition, n results, thread indices)`: all threads along those axes get the combined values."""
    builder, reducer, number = outside_parallel("T.tvm_thread_allreduce"), _reducer.get(), int(count)
    if not isinstance(reducer, comm_reducer):
        remedy = 'Put it in `with T.attr(T.comm_reducer(combine, [identity]), "reduce_scope", 0):`.'
        raise refuse("T.tvm_thread_allreduce has no reducer.", remedy)
    condition, results, indices = operands[number], operands[number + 1 : 2 * number + 1], operands[2 * number + 1 :]
    if len(results) < number or not all(isinstance(result, Element) for result in results):
        raise refuse(f"T.tvm_thread_allreduce needs {number} elements to write.", "They come after the condition.")
    values = [
        Value(named("own", result.dtype(choose(condition, result.dtype(value), result.dtype(identity))).use()))
        for value, identity, result in zip(operands, reducer.identity, results, strict=False)
    ]
    shape = get_thread_extents()
    for axis in sorted({_axis_of(builder, index) for index in indices if isinstance(index, Value)}):
        values = _across(builder, reducer, values, math.prod(shape[:axis]), shape[axis])
    for result, value in zip(results, values, strict=True):
        result.tensor.store(result.point, value)


def _axis_of(builder: Builder, index: Value) -> int:
    for axis in range(3):
        if builder.expanded(get_thread_binding(axis).use()) == builder.expanded(index.use()):
            return axis
    raise refuse(
        f"Threads are combined along a thread index, not along {describe(index)}.", "Use T.get_thread_binding."
    )


def _across(builder: Builder, reducer: comm_reducer, values: list[Value], stride: int, count: int) -> list[Value]:
    """Among `count` threads that are `stride` apart: by shuffles within a warp, and then through shared memory."""
    threads = builder.launch("A reduction").launch.threads
    while count % 2 == 0 and stride < WARP and stride.bit_count() == 1 and (threads % WARP == 0 or threads < WARP):
        values = reducer.combined(values, [shfl_xor(value, stride) for value in values])
        stride, count = stride * 2, count // 2
    if count == 1:
        return values
    thread, tiles = flat_thread("A reduction"), [alloc_shared(threads, value.dtype) for value in values]
    for tile, value in zip(tiles, values, strict=True):
        tile[thread] = value
    first = thread - thread // stride % count * stride
    totals = [alloc_var(tile.dtype, tile[first]) for tile in tiles]
    with serial_nest(builder, [as_expr(count - 1)]) as (step,):
        others = [tile[first + (Value(step) + 1) * stride] for tile in tiles]
        for total, value in zip(totals, reducer.combined([total.read() for total in totals], others), strict=True):
            total.write(value)
    return [total.read() for total in totals]


def syncthreads_count(predicate: Any) -> Value:
    """`T.sync_threads`, which also counts the threads in which `predicate` holds."""
    builder, holds = outside_parallel("T.syncthreads_count"), named("holds", truth(predicate))
    count = alloc_shared(1, "int32")
    clear(count)
    with guarded(builder, holds):
        atomic_add(count[0], 1)
    sync_threads()
    return Value(named("count", scalar(count[0])))


def syncthreads_or(predicate: Any) -> Any:
    """`T.sync_threads`, which also gives 1 if `predicate` holds in any thread."""
    return (syncthreads_count(predicate) != 0).astype("int32")


def syncthreads_and(predicate: Any) -> Any:
    """`T.sync_threads`, which also gives 1 if `predicate` holds in every thread."""
    return (syncthreads_count(~Value(truth(predicate))) == 0).astype("int32")
