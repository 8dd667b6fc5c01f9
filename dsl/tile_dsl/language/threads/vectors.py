"""Short vectors: making them, taking them apart, and moving them as raw words."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.elements.coded import CodedTensor
from tile_dsl.frontend.elements.conversions import reinterpreted
from tile_dsl.frontend.elements.vector_tensors import as_scalars
from tile_dsl.frontend.elements.vectors import Vector, as_vector, lanewise
from tile_dsl.frontend.loops import guarded
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Element, Slice, Tensor
from tile_dsl.frontend.values import Lanes, ScalarType, Value, choose, constant, describe, integer, named, scalar, truth
from tile_dsl.ir.expr import TRUE, known_int
from tile_dsl.language.threads import functions, scalars


def Ramp(base: Any, stride: Any, lanes: int) -> Vector:
    """`base`, `base + stride` and so on. As an index it gives a vector, and as in TileLang any negative lane wraps."""
    first = Value(named("base", scalar(base)))
    steps = range(constant(lanes, "`lanes`", least=1))
    return Vector((first + stride * lane for lane in steps), known_int(scalar(stride)))


def Broadcast(value: Any, lanes: int) -> Vector:
    """`value` in every lane."""
    return as_vector(Value(named("each", scalar(value))), constant(lanes, "`lanes`", least=1))


def Shuffle(vectors: Sequence[Any], indices: Sequence[int]) -> Any:
    """The lanes at `indices`, counted through all of `vectors`. One index gives a scalar."""
    joined = Vector(lane for vector in vectors for lane in as_vector(vector))
    return joined[indices[0]] if len(indices) == 1 else Vector(joined[index] for index in indices)


def extract_lane(vector: Any, lane: int) -> Value:
    """One lane of a vector."""
    if not isinstance(vector, Lanes):
        raise refuse(f"T.extract_lane takes a vector, not {describe(vector)}.", "Make one, as in T.float16x2(a, b).")
    return as_vector(vector)[lane]


add2, sub2, mul2 = (lanewise(function) for function in (operator.add, operator.sub, operator.mul))
fma2, max2, min2, abs2 = functions.fma, scalars.max, scalars.min, scalars.abs


def _run_of(place: Any, bits: int, scope: str, what: str) -> Slice:
    """The elements that fill `bits` from `place` on."""
    place = as_scalars(place)
    place = place.whole() if isinstance(place, Tensor) else place
    if not isinstance(place, Slice | Element) or place.tensor.buffer.scope != scope or not place.tensor.ndim:
        raise refuse(f"{what} takes a place in {scope} memory, not {describe(place)}.", "Pass an element or a slice.")
    tensor = place.tensor
    *outer, last = place.point if isinstance(place, Element) else (span.start for span in place.spans)
    if isinstance(tensor, CodedTensor):
        if tensor.is_packed and in_kernel(what).ranges.is_multiple(integer(last + 1, "An index"), 2):
            raise refuse(f"{what} starts in the middle of a byte of `{tensor.name}`.", "Start at an even element.")
        tensor, last = tensor.bytes, last // 2 if tensor.is_packed else last
    count, size = bits // tensor.dtype.bits, known_int(tensor.buffer.shape[-1])
    if not count or (outer and size is not None and size % count):
        raise refuse(
            f"A row of `{tensor.name}` is not made of {bits}-bit words.", "Use T.reshape, or a narrower access."
        )
    run: Slice = tensor[(*outer, slice(last, last + count))]
    return run


def _loader(name: str, scope: str, bits: int) -> Callable[..., Any]:
    """Loads so many bits from `src` on, as uint32 lanes; zeros where `pred` is false."""

    def load(src: Any, pred: Any = None) -> Any:
        in_kernel(f"T.{name}")
        words = ScalarType("uint32" if bits == 32 else f"uint32x{bits // 32}")
        run = _run_of(src, bits, scope, f"T.{name}")
        if pred is None:
            return reinterpreted(run, words)
        wanted = Value(named("wanted", truth(pred)))
        lanes = (
            run.tensor[(*(span.start for span in run.spans[:-1]), run.spans[-1].start + lane)]
            for lane in range(run.shape[-1])
        )
        return reinterpreted(Vector(choose(wanted, lane, lane.dtype(0)) for lane in lanes), words)

    load.__name__ = load.__qualname__ = name
    load.__doc__ = f"The {bits} bits of {scope} memory from `src` on, as uint32 lanes; zeros where `pred` is false."
    return load


def _storer(name: str, scope: str, bits: int) -> Callable[..., None]:
    """Stores so many bits from `dst` on, unless `pred` is false."""

    def store(dst: Any, value: Any, pred: Any = None) -> None:
        builder, run = in_kernel(f"T.{name}"), _run_of(dst, bits, scope, f"T.{name}")
        stored = "uint8" if run.tensor.dtype == "bool" else run.dtype
        lanes = reinterpreted(value, ScalarType(f"{stored}x{run.shape[-1]}"))
        with guarded(builder, TRUE if pred is None else truth(pred)):
            run.write(lanes)

    store.__name__ = store.__qualname__ = name
    store.__doc__ = f"Writes the {bits} bits of `value` to {scope} memory from `dst` on, unless `pred` is false."
    return store


ldg32, ldg64, ldg128, ldg256 = (_loader(f"ldg{bits}", "global", bits) for bits in (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = (_storer(f"stg{bits}", "global", bits) for bits in (32, 64, 128, 256))
lds32, lds64, lds128 = (_loader(f"lds{bits}", "shared", bits) for bits in (32, 64, 128))
sts32, sts64, sts128 = (_storer(f"sts{bits}", "shared", bits) for bits in (32, 64, 128))


def read_only_load(load_or_buf: Any, index: Any = None) -> Any:
    """An element. Which cache it comes through is the compiler's choice."""
    return load_or_buf if index is None else load_or_buf[index]
