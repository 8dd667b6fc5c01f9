"""Recognises bit fields of a word, however their shifts, masks and casts are written."""

from __future__ import annotations

from dataclasses import dataclass

from tile_dsl.backends.cuda.context import Context
from tile_dsl.ir.dtypes import int32, uint32
from tile_dsl.ir.expr import Binary, Cast, Expr, as_expr, binary, cast, const, known_int


@dataclass(frozen=True)
class Field:
    """`(word >> shift) & mask`, within the low 32 bits of `word`."""

    word: Expr
    shift: Expr
    mask: int

    @staticmethod
    def of(context: Context, value: Expr) -> Field | None:
        value = _without_casts(context, value)
        if (
            not isinstance(value, Binary)
            or (known := known_int(value.right)) is None
            or value.op not in ("&", "%", "rem")
        ):
            return None
        mask = known if value.op == "&" else known - 1
        if mask <= 0 or mask & (mask + 1):
            return None
        return Field.masked(context, value.left, mask)

    @staticmethod
    def masked(context: Context, word: Expr, mask: int) -> Field | None:
        shift = as_expr(0)
        if not word.dtype.is_integer:
            return None
        while isinstance(word, Cast) and word.value.dtype.is_integer and word.dtype.bits >= mask.bit_length():
            word = word.value  # the mask keeps only bits that the cast did
        if (inner := Field.of(context, word)) and inner.mask == mask:
            return inner
        if isinstance(word, Binary) and word.op == ">>":
            shift = cast(_without_casts(context, word.right), int32)
            word = word.left
        elif isinstance(word, Binary) and word.op in ("//", "quot") and (by := known_int(word.right) or 0) > 0:
            word, shift = (word, shift) if by & (by - 1) else (word.left, as_expr(by.bit_length() - 1))
        low, high = context.ranges.bounds(shift)
        return (
            Field(_without_casts(context, word), shift, mask) if low >= 0 and high + mask.bit_length() <= 32 else None
        )

    def is_followed_by(self, context: Context, other: Field, distance: int) -> bool:
        """Whether `other` is as wide, and `distance` bits further up the same word."""
        same = (self.word, self.mask) == (other.word, other.mask)
        return same and known_int(context.simplify(other.shift - self.shift)) == distance

    def offset_in_byte(self, context: Context) -> Expr:
        """The field's first bit within its byte; 0 unless it is known to end in the same one."""
        width = self.mask.bit_length()
        is_inside = 8 % width == 0 and context.ranges.is_multiple(self.shift, width)
        return context.simplify(self.shift % 8) if is_inside else as_expr(0)

    def in_both_halves(self, context: Context, offset: Expr) -> tuple[Expr, Expr]:
        """A word and a mask that have this field and its follower `offset` bits up their halves."""
        word = binary(">>", cast(self.word, uint32), cast(context.simplify(self.shift - offset), uint32))
        return word, binary("<<", const(self.mask * 0x10001, uint32), cast(offset, uint32))


def _without_casts(context: Context, value: Expr) -> Expr:
    """Drops the integer casts that change no value."""
    while isinstance(value, Cast) and value.value.dtype.is_integer:
        low, high = context.ranges.bounds(value.value)
        if low < value.dtype.limits[0] or high > value.dtype.limits[1]:
            break
        value = value.value
    return value
