"""The order of a grid's blocks, for the back ends that launch them along one axis."""

from __future__ import annotations

from collections.abc import Sequence

from tile_dsl.ir.dtypes import int64
from tile_dsl.ir.expr import Expr, Var, binary, cast, product
from tile_dsl.ir.stmt import Launch, Let

UNEVEN_GROUP = 8  # for blocks that differ in length, if the program asks for no rasterisation group


class BlockOrder:
    """Works out block indices from a block's number. `lets` binds the values that several of them share."""

    def __init__(self) -> None:
        self.lets: list[Let] = []

    def named(self, name: str, value: Expr) -> Expr:
        self.lets.append(Let(var := Var(name), value))
        return var

    def bound(self, launch: Launch, indices: Sequence[Expr]) -> tuple[Let, ...]:
        """`lets`, and then the launch's block indices."""
        pairs = zip(launch.blocks, indices, strict=False)
        return *self.lets, *(Let(var, cast(index, var.dtype)) for var, index in pairs)

    def rasterised(self, place: Expr, width: Expr, height: Expr, raster_group: int, order: str) -> tuple[Expr, Expr]:
        """A column and a row. Blocks that run together share a few of each, rather than one row and every column."""
        along, across = (width, height) if order == "row" else (height, width)
        band, place = divide(place, along * binary("min", across, raster_group))
        first = self.named("first", band * raster_group)
        step, offset = divide(place, self.named("band", binary("min", across - first, raster_group)))
        return (step, first + offset) if order == "row" else (first + offset, step)


def divide(number: Expr, by: Expr | int) -> tuple[Expr, Expr]:
    """`divmod`, where neither is negative."""
    return binary("quot", number, by), binary("rem", number, by)


def block_count(launch: Launch) -> Expr:
    """For the launcher, which skips an empty grid and refuses one of 2**31 blocks or more."""
    return product(cast(binary("max", size, 0), int64) for size in launch.grid)
