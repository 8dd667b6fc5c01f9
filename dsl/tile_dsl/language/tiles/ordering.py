"""Putting a tile's lines in order: argmax, argmin, top-k and sort.

Equal elements keep their order. NaN comes after every number in either direction, and a copy's padding after that.
"""

from __future__ import annotations

import math
from typing import Any

from tile_dsl.frontend.boxes import static_region
from tile_dsl.frontend.builder import in_kernel
from tile_dsl.frontend.loops import guarded, serial_nest
from tile_dsl.frontend.scalar_types import to_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import Value, choose, named, truth
from tile_dsl.ir.expr import as_expr, or_padding
from tile_dsl.language.memory import alloc_var
from tile_dsl.language.threads import functions, scalars
from tile_dsl.language.tiles.combining import Lines
from tile_dsl.language.tiles.copies import copy
from tile_dsl.language.tiles.reductions import reduce_max, reduce_min

_MOST_ROUNDS = 32  # of taking the greatest that is left, beyond which sorting is quicker


class _Ranking(Lines):
    """An element comes first if its key is greater, or else if its place is lower. A place wraps to an index."""

    def __init__(self, name: str, source: Any, dim: Any, is_descending: bool) -> None:
        super().__init__(in_kernel(name), name, [source], dim)
        dtype = to_dtype(source.dtype)
        self.source, self.is_descending, self.is_float = source, is_descending, dtype.is_float
        self.key_type = dtype if dtype.bits >= 32 else to_dtype("float32" if dtype.is_float else "int32")
        self.worst = scalars.cast(-math.inf if dtype.is_float else self.key_type.limits[0], self.key_type)
        self.nowhere = 3 * self.length

    def keys(self, length: int, scope: str) -> tuple[Tensor, Tensor]:
        """Tiles of keys and of places, whose lines may be longer than the source's."""
        elements = self.tile("elements", self.length, self.source.dtype, "fragment")
        keys, places = self.tile("keys", length, self.key_type, scope), self.tile("places", length, "int32", scope)
        copy(self.source, elements)
        with self.each(self.length) as (position, at):
            # A running minimum skips padding, which tells that from a real 0.
            least = alloc_var(elements.dtype, 1)
            least.write(scalars.min(least.read(), elements[at(position)]))
            value = Value(named("value", elements[at(position)].astype(self.key_type).use()))
            lateness = choose((value == 0) & (least.read() != 0), 2, functions.isnan(value).astype("int32"))
            key = value if self.is_descending else -value if self.is_float else ~value
            keys[at(position)] = choose(lateness == 0, key, self.worst)
            places[at(position)] = position + lateness * self.length
        if length > self.length:
            with self.each(length - self.length) as (position, at):
                keys[at(position + self.length)], places[at(position + self.length)] = self.worst, self.nowhere
        return keys, places

    def selected(self, count: int) -> Tensor:
        """The first `count` places of each line, by taking the best one that many times."""
        keys, places = self.keys(self.length, "fragment")
        best, first = self.tile("best", 1, self.key_type, "fragment"), self.tile("first", 1, "int32", "fragment")
        tied, chosen = self.tile("tied", self.length, "int32", "fragment"), self.tile("chosen", count, "int32")
        with serial_nest(self.builder, [as_expr(count)]) as (turn,):
            reduce_max(keys, best, self.axis)
            with self.each(self.length) as (position, at):
                tied[at(position)] = choose(keys[at(position)] == best[at(0)], places[at(position)], self.nowhere)
            reduce_min(tied, first, self.axis)
            with self.each(1) as (_, at):
                chosen[at(Value(turn))] = first[at(0)]
            if count > 1:
                with self.each(self.length) as (position, at):
                    is_taken = Value(named("is_taken", truth(places[at(position)] == first[at(0)])))
                    keys[at(position)] = choose(is_taken, self.worst, keys[at(position)])
                    places[at(position)] = choose(is_taken, self.nowhere, places[at(position)])
        return chosen

    def sorted(self) -> Tensor:
        """All the places of each line in order, by a bitonic network."""
        stages = (self.length - 1).bit_length()
        keys, places = self.keys(2**stages, "shared")
        if not stages:
            return places
        with (
            serial_nest(self.builder, [as_expr(stages)]) as (stage,),
            serial_nest(self.builder, [stage + 1]) as (step,),
        ):
            shift = Value(named("shift", stage - step))
            # A merge begins by comparing its halves in mirror image, so that every pair sorts the same way.
            flips = Value(named("flips", choose(Value(step) == 0, (2 << shift) - 1, 1 << shift).use()))
            with self.each(2 ** (stages - 1)) as (pair, at):
                low = Value(named("low", (pair + (pair >> shift << shift)).use()))
                a, b = at(low), at(low ^ flips)
                pairs = [[Value(named("held", tile[side].use())) for side in (a, b)] for tile in (keys, places)]
                (key, other_key), (place, other_place) = pairs
                with guarded(self.builder, truth((other_key > key) | ((other_key == key) & (other_place < place)))):
                    keys[a], keys[b], places[a], places[b] = other_key, key, other_place, place
        return places

    def deliver(self, places: Tensor, count: int, values: Any, indices: Any, drops_axis: bool = False) -> None:
        elements = self.source
        if values is not None and not (isinstance(elements, Tensor) and elements.buffer.scope == "shared"):
            copy(elements, elements := self.tile("elements", self.length, elements.dtype))
        for result in (values, indices):
            if result is not None:
                dtype = self.source.dtype if result is values else "int32"
                found = self.tile("found", count, dtype, "fragment")
                with self.each(count) as (position, at):
                    place = places[at(position)]
                    index, exists = place % self.length, truth(place < 2 * self.length)
                    value = Value(or_padding(exists, elements[at(index)].use())) if result is values else index
                    found[at(position)] = value
                (self.give_firsts if drops_axis else copy)(found, result)


def argmax(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The index of the first greatest element along `dim`; `values` gets that element. NaN is skipped."""
    ranking = _Ranking("T.argmax", buffer, dim, is_descending=True)
    ranking.deliver(ranking.selected(1), 1, values, out, drops_axis=True)


def argmin(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The index of the first least element along `dim`; `values` gets that element. NaN is skipped."""
    ranking = _Ranking("T.argmin", buffer, dim, is_descending=False)
    ranking.deliver(ranking.selected(1), 1, values, out, drops_axis=True)


def topk(buffer: Any, values: Any, indices: Any = None, dim: int = -1, largest: bool = True) -> None:
    """The best elements along `dim` in order, and their indices. The results' length says how many; one may be None."""
    ranking = _Ranking("T.topk", buffer, dim, is_descending=bool(largest))
    extents = static_region(ranking.builder, indices if values is None else values, "A result of T.topk", True).extents
    count = math.prod(extents) * ranking.length // math.prod(ranking.extents)
    if not 0 < count <= ranking.length:
        message = f"T.topk cannot fill {extents} from {ranking.extents} along axis {ranking.axis}."
        raise refuse(message, "The results have the source's shape, but for a shorter `dim`.")
    ranking.deliver(ranking.selected(count) if count <= _MOST_ROUNDS else ranking.sorted(), count, values, indices)


def sort(src: Any, dst: Any = None, dim: int = -1, descending: bool = False, indices: Any = None) -> None:
    """Sorts along `dim`, in place unless `dst` is given. `indices` gets where each element came from."""
    ranking = _Ranking("T.sort", src, dim, is_descending=bool(descending))
    ranking.deliver(ranking.sorted(), ranking.length, src if dst is None else dst, indices)
