"""What the 32 threads of a warp do together: shuffles, votes and reductions. All of them must reach each call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.elements.vectors import Vector
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.values import Value, constant, integer, scalar, truth, widened
from tile_dsl.frontend.variables import VariableType, variable
from tile_dsl.ir.dtypes import int32
from tile_dsl.ir.explicit import Shuffle, SyncWarp
from tile_dsl.ir.expr import Expr, Load, binary, cast, const, is_between, known_int, select
from tile_dsl.ir.reductions import identity
from tile_dsl.language.memory import allocate
from tile_dsl.language.threads import scalars
from tile_dsl.language.threads.warp_specialization import outside_parallel

_WARP = 32
_EVERY_LANE = 2**_WARP - 1


def _lane(what: str, mask: Any = _EVERY_LANE) -> Expr:
    launch = outside_parallel(what).launch(what).launch
    present = 2 ** min(launch.threads, _WARP) - 1
    mask = known_int(mask.use()) if isinstance(mask, Value) else mask
    if not isinstance(mask, int) or mask & present != present:
        raise refuse(f"{what} is for whole warps, not for a mask of lanes.", "Let every lane run it, with no mask.")
    return launch.thread % _WARP


def _shuffle(what: str, value: Any, by: Any, width: Any, mask: Any, source: Callable[[Expr, Expr], Expr]) -> Any:
    """`source` gives a position in the group of `width` lanes from the thread's own. Outside it, that is kept."""
    if isinstance(value, Vector):
        return Vector(_shuffle(what, lane, by, width, mask, source) for lane in value)
    builder, lane, width = outside_parallel(what), _lane(what, mask), constant(width, "`width`", least=1)
    if _WARP % width:
        raise refuse(f"A warp of {_WARP} lanes has no groups of {width}.", "Make `width` a power of two, at most 32.")
    own = lane % width
    other = builder.let("lane", source(own, cast(integer(by, "A lane"), int32)))
    sent = builder.let("sent", scalar(widened(value)))
    result = allocate("received", (), str(sent.dtype), "local").buffer
    builder.emit(Shuffle(what, (sent, select(is_between(other, 0, width), lane - own + other, lane)), (), result))
    return Value(builder.let("received", Load(result, ())))


def shfl_sync(value: Any, srcLane: Any, width: int = _WARP, mask: int = _EVERY_LANE) -> Any:
    """`value` in lane `srcLane % width` of this thread's group of `width` lanes."""
    return _shuffle("T.shfl_sync", value, srcLane, width, mask, lambda own, lane: lane % width)


def shfl_xor(value: Any, delta: Any, width: int = _WARP, mask: int = _EVERY_LANE) -> Any:
    """`value` in lane `lane ^ delta`."""
    return _shuffle("T.shfl_xor", value, delta, width, mask, lambda own, bits: binary("^", own, bits))


def shfl_down(value: Any, delta: Any, width: int = _WARP, mask: int = _EVERY_LANE) -> Any:
    """`value` in lane `lane + delta`, or this thread's own past the end of its group of `width` lanes."""
    return _shuffle("T.shfl_down", value, delta, width, mask, operator.add)


def shfl_up(value: Any, delta: Any, width: int = _WARP, mask: int = _EVERY_LANE) -> Any:
    """`value` in lane `lane - delta`, or this thread's own before the start of its group of `width` lanes."""
    return _shuffle("T.shfl_up", value, delta, width, mask, operator.sub)


def tvm_warp_shuffle(mask: int, value: Any, warp_id: Any, width: int, warp_size: int) -> Any:
    """`T.shfl_sync`, with `warp_id` for the lane."""
    return shfl_sync(value, warp_id, width, mask)


def tvm_warp_shuffle_up(mask: int, value: Any, offset: Any, width: int, warp_size: int) -> Any:
    """`T.shfl_up`."""
    return shfl_up(value, offset, width, mask)


def tvm_warp_shuffle_down(mask: int, value: Any, offset: Any, width: int, warp_size: int) -> Any:
    """`T.shfl_down`."""
    return shfl_down(value, offset, width, mask)


def _reduce(what: str, value: Any, combine: Callable[[Any, Any], Any]) -> Value:
    builder = outside_parallel(what)
    if (threads := builder.launch(what).launch.threads) % _WARP:
        raise refuse(f"{what} needs whole warps, and the block has {threads} threads.", "Use a multiple of 32.")
    result = Value(builder.let("own", scalar(widened(value))))
    for distance in (16, 8, 4, 2, 1):
        result = Value(builder.let("combined", scalar(combine(result, shfl_xor(result, distance)))))
    return result


def _extreme(op: Literal["max", "min"], value: Any) -> Value:
    """Each lane first takes a running extreme of its one value, so that a copy's padding is skipped."""
    what, value = f"T.warp_reduce_{op}", Value(scalar(widened(value)))
    builder, dtype = outside_parallel(what), scalar(value).dtype
    start = const(math.nan, dtype) if dtype.is_float else identity(op, dtype)
    best = variable(builder, "best", VariableType(dtype))
    best.write(Value(start))
    best.write(Value(binary(op, best.use(), scalar(value))))
    return _reduce(what, best.read(), getattr(scalars, op))


def warp_reduce_sum(value: Any) -> Value:
    """The sum of `value` over the warp, in every lane."""
    return _reduce("T.warp_reduce_sum", value, operator.add)


def warp_reduce_max(value: Any) -> Value:
    """The greatest `value` in the warp."""
    return _extreme("max", value)


def warp_reduce_min(value: Any) -> Value:
    """The least `value` in the warp."""
    return _extreme("min", value)


def warp_reduce_bitand(value: Any) -> Value:
    """The bits that `value` has in every lane."""
    return _reduce("T.warp_reduce_bitand", value, operator.and_)


def warp_reduce_bitor(value: Any) -> Value:
    """The bits that `value` has in any lane."""
    return _reduce("T.warp_reduce_bitor", value, operator.or_)


def ballot_sync(predicate: Any, mask: int = _EVERY_LANE) -> Any:
    """A uint64 whose bit `n` says whether `predicate` holds in lane `n`."""
    own = scalars.cast(Value(truth(predicate)), "uint32") << scalars.cast(Value(_lane("A vote", mask)), "uint32")
    return scalars.cast(_reduce("A vote", own, operator.or_), "uint64")


def any_sync(predicate: Any, mask: int = _EVERY_LANE) -> Any:
    """1 if `predicate` holds in any lane, or else 0."""
    return scalars.cast(ballot_sync(predicate, mask) != 0, "int32")


def all_sync(predicate: Any, mask: int = _EVERY_LANE) -> Any:
    """1 if `predicate` holds in every lane, or else 0."""
    return scalars.cast(ballot_sync(predicate, mask) == _EVERY_LANE, "int32")


def match_any_sync(value: Any, mask: int = _EVERY_LANE) -> Any:
    """A uint32 whose bit `n` says whether lane `n` has this thread's `value`."""
    own = Value(outside_parallel("T.match_any_sync").let("own", scalar(widened(value))))
    bits = (scalars.cast(shfl_sync(own, lane, mask=mask) == own, "uint32") << lane for lane in range(_WARP))
    return functools.reduce(operator.or_, bits)


def match_all_sync(value: Any, mask: int = _EVERY_LANE) -> Any:
    """A uint32 of all ones if every lane has the same `value`, or else 0."""
    own = Value(outside_parallel("T.match_all_sync").let("own", scalar(widened(value))))
    return scalars.cast(-all_sync(shfl_sync(own, 0, mask=mask) == own, mask), "uint32")


def activemask() -> Any:
    """A uint64 with a bit for each lane of the warp, since all of them must reach this."""
    return ballot_sync(True)


def shuffle_elect(thread_extent: int) -> Value:
    """True in the first of each `thread_extent` threads; with 0, in the first of the block."""
    launch = in_kernel("T.shuffle_elect").launch("T.shuffle_elect").launch
    return Value(
        binary("==", launch.thread % (constant(thread_extent, "`thread_extent`", least=0) or launch.threads), 0)
    )


def sync_warp(mask: int | None = None) -> None:
    """Waits for the warp's other threads, and sees what they wrote before."""
    _lane("T.sync_warp", _EVERY_LANE if mask is None else mask)
    outside_parallel("T.sync_warp").emit(SyncWarp("T.sync_warp", (), (), None))


ballot = ballot_sync
