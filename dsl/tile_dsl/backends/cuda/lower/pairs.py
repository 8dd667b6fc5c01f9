"""Computes two 16-bit floats at once, each operation rounded just as it is alone.

This is what makes plainly written dequantisation fast: `(T.cast((word >> shift) & 15, dtype) - zero) * scale` becomes
one logic instruction and three packed ones for two weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tile_dsl.backends.cuda.context import Context
from tile_dsl.backends.cuda.lower.fields import Field
from tile_dsl.backends.cuda.memory.addressing import element_address
from tile_dsl.backends.cuda.nodes import site
from tile_dsl.ir.dtypes import DType, bfloat16, float16, float32, int32, uint8, uint32
from tile_dsl.ir.expr import (
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    all_of,
    as_expr,
    binary,
    bounds_checks,
    cast,
    const,
    known_int,
)
from tile_dsl.ir.linear import Linear

_OPERATIONS = {"+": "pair_add", "-": "pair_subtract", "*": "pair_multiply", "fma": "pair_fma"}

_FLOAT_MAGIC_BITS, _FLOAT_MAGIC = 0x4B400000, 3 * 2**22


@dataclass(frozen=True)
class _Format:
    mantissa: int
    bias: int

    @property
    def greatest_exponent(self) -> int:
        """Of the power of two that the least subnormal can become by one product."""
        return 1 - self.mantissa

    def power(self, exponent: Expr) -> Expr:
        """A pair of 2^`exponent`."""
        return binary("*", cast(exponent + self.bias, uint32), const(0x10001 << self.mantissa, uint32))


_FORMATS = {float16: _Format(10, 15), bfloat16: _Format(7, 127)}


def is_pairable(dtype: DType) -> bool:
    return dtype in _FORMATS


def gains_from_pairs(value: Expr) -> bool:
    return isinstance(value, Cast) or _is_reinterpreted(value) or _operation(value) is not None


def _is_reinterpreted(value: Expr) -> bool:
    return isinstance(value, Call) and value.function == "reinterpret"


def _operation(value: Expr) -> str | None:
    return _OPERATIONS.get(value.op if isinstance(value, Binary) else value.function if isinstance(value, Call) else "")


def pair(context: Context, first: Expr, second: Expr) -> Expr:
    """The word that holds both values."""
    dtype = first.dtype
    if first != second:
        if (operation := _operation(first)) and operation == _operation(second):
            if scaled := _scaled_integers(context, first, second):
                return scaled
            operands = (pair(context, *both) for both in zip(first.operands, second.operands, strict=True))
            return _call(operation, dtype, *operands)
        if isinstance(first, Cast) and isinstance(second, Cast):
            if first.value.dtype == second.value.dtype and first.value.dtype.is_float and first.value.dtype.bits == 8:
                types = dtype, first.value.dtype
                return Call("pair_widened", (_bits_of_both(context, first.value, second.value),), uint32, types)
            if (integers := _Integers.of(context, first, second)) and (result := _converted(context, integers, dtype)):
                return result
            if (low := _as_product(context, first)) and (high := _as_product(context, second)):
                return pair(context, low, high)
            return _call("pair_rounded", dtype, _widened(context, first.value), _widened(context, second.value))
        if word := _adjacent_bits(context, first, second):
            return _by_byte(context, word) or word
    return _call("pair_of", dtype, first, second)


def _as_product(context: Context, rounded: Cast) -> Expr | None:
    """A float32 product of a small integer and a 16-bit float is exact, so it rounds just as their 16-bit product."""
    dtype, product = rounded.dtype, rounded.value
    if not (isinstance(product, Binary) and product.op == "*" and product.dtype == float32):
        return None
    match [each.value if isinstance(each, Cast) else None for each in product.operands]:
        case [Expr() as left, Expr() as right]:
            integer, scale = (right, left) if left.dtype == dtype else (left, right)
            most = 2 ** (_FORMATS[dtype].mantissa + 1)
            if (
                scale.dtype == dtype
                and integer.dtype.is_integer
                and max(map(abs, context.ranges.bounds(integer))) <= most
            ):
                return binary("*", cast(integer, dtype), scale)
    return None


def _adjacent_bits(context: Context, first: Expr, second: Expr) -> Expr | None:
    """A word that starts with the bits of both floats, if they were taken from one in that order."""
    width = first.dtype.bits
    low, high = (
        Field.masked(context, value.operands[0], 2**width - 1) if _is_reinterpreted(value) else None
        for value in (first, second)
    )
    if not (low and high and low.is_followed_by(context, high, width)):
        return None
    return context.simplify(binary(">>", cast(low.word, uint32), cast(low.shift, uint32)))


def _bits_of_both(context: Context, first: Expr, second: Expr) -> Expr:
    low, high = (cast(Call("reinterpret", (value,), uint8), uint32) for value in (first, second))
    return _adjacent_bits(context, first, second) or binary("|", low, binary("<<", high, const(8, uint32)))


def _by_byte(context: Context, word: Expr) -> Expr | None:
    """A look-up in a shared table by one byte of a word: two instructions and the load, where C++ would get four."""
    if not (isinstance(word, Load) and word.buffer.scope == "shared" and len(word.indices) == 1):
        return None
    (index,) = word.indices
    if not context.ranges.is_exact(index) or not context.ranges.proves(all_of(bounds_checks(word.buffer, (index,)))):
        return None
    whole = Linear.of(index)
    for atom, stride in whole.terms.items():
        field = Field.of(context, atom)
        if field and field.mask == 255 and stride > 0 and context.ranges.is_multiple(field.shift, 8):
            start = element_address(context, word.buffer, (whole.without(atom).expr(),), word.location)
            arguments = start, as_expr(stride), cast(field.word, uint32), field.shift // 8, site(word, word.buffer)
            return Call("load_by_byte", arguments, uint32)
    return None


def _call(function: str, dtype: DType, *arguments: Expr) -> Expr:
    return Call(function, arguments, uint32, (dtype,))


def _widened(context: Context, value: Expr) -> Expr:
    """`value` as a float. The instruction that converts integers has an eighth of the adder's rate."""
    if value.dtype.is_integer and all(abs(end) < 2**22 for end in context.ranges.bounds(value)):
        bits = Call("reinterpret", (cast(value, int32) + _FLOAT_MAGIC_BITS,), float32)
        return bits - const(_FLOAT_MAGIC, float32)
    return cast(value, float32)


@dataclass(frozen=True)
class _Integers:
    """Two integers, each a part of its own from 0 to `greatest`, plus a part that both share.

    If their own parts are the same field of a word's two halves, `field` is the first.
    """

    own: tuple[Expr, ...]
    greatest: int
    shared: Linear
    field: Field | None

    @staticmethod
    def of(context: Context, first: Expr, second: Expr) -> _Integers | None:
        """Of two casts from integers."""
        ranges = context.ranges
        values = [value.value for value in (first, second) if isinstance(value, Cast) and value.value.dtype.is_integer]
        if len(values) < 2 or not all(map(ranges.is_exact, values)):
            return None
        sums = [Linear.of(value) for value in values]
        common = {atom: factor for atom, factor in sums[0].terms.items() if sums[1].terms.get(atom) == factor}
        shared = Linear(common, sums[0].constant)
        shared += min(ranges.linear_bounds(whole - shared)[0] for whole in sums)
        dtype = int32 if shared.terms or shared.constant else values[0].dtype
        own = tuple((whole - shared).expr(dtype) for whole in sums)
        low, high = (Field.of(context, part) for part in own)
        field = low if low and high and low.is_followed_by(context, high, 16) else None
        return _Integers(own, max(ranges.linear_bounds(whole - shared)[1] for whole in sums), shared, field)


def _by_magic_number(context: Context, integers: _Integers, dtype: DType) -> Expr | None:
    """Puts each integer's own part into the last places of a power of two, and subtracts that."""
    form, field = _FORMATS[dtype], integers.field
    magic, (low, high) = 2**form.mantissa, context.ranges.linear_bounds(integers.shared)
    if integers.greatest >= magic or low < -magic or high > 3 * magic:
        return None
    # A field that lies higher in its byte goes into a smaller power as it is, which saves a shift.
    offset = field.offset_in_byte(context) if field and form.mantissa >= 8 and high <= magic else as_expr(0)
    bits = form.power(form.mantissa - offset)
    if field:
        biased: Expr = Call("mask_and_set", (*field.in_both_halves(context, offset), bits), uint32)
    elif spread := _spread(context, integers):
        biased = Call("mask_and_set", (*spread, bits), uint32)
    else:
        first, second = (cast(part, uint32) for part in integers.own)
        biased = binary("|", binary("|", first, binary("<<", second, const(16, uint32))), bits)
    bias = _twice(context, binary(">>", magic, offset) - integers.shared.expr(), dtype)
    return _call("pair_subtract", dtype, biased, bias)


def _spread(context: Context, integers: _Integers) -> tuple[Expr, Expr] | None:
    """For neighbouring fields of one byte: a word that has each at the start of a half, and their mask."""
    low = Field.of(context, integers.own[0])
    if not low or low.word.dtype != uint8 or not integers.greatest <= low.mask <= 255:
        return None
    width, second = low.mask.bit_length(), integers.own[1]
    high = Field.of(context, second) or Field.masked(context, second, low.mask)  # a byte's last field needs no mask
    if not (high and low.is_followed_by(context, high, width)):
        return None
    word = context.simplify(binary(">>", cast(low.word, uint32), cast(low.shift, uint32)))
    return word * const(1 + 2 ** (16 - width), uint32), const(low.mask * 0x10001, uint32)


def _by_subnormals(context: Context, integers: _Integers, exponent: int, dtype: DType) -> Expr | None:
    """The integers times 2^`exponent`. A byte's bits, read as a float, are that many of the least subnormal."""
    form, field = _FORMATS[dtype], integers.field
    is_exact = max(map(abs, context.ranges.linear_bounds(integers.shared))) <= 2 ** (form.mantissa + 1)
    if field is None or field.mask > 255 or not is_exact or not 1 - form.bias <= exponent <= form.greatest_exponent:
        return None
    offset = field.offset_in_byte(context)
    tiny = binary("&", *field.in_both_halves(context, offset))
    shared = _call(
        "pair_multiply", dtype, _twice(context, integers.shared.expr(), dtype), form.power(as_expr(exponent))
    )
    return _call("pair_fma", dtype, tiny, form.power(form.bias + form.mantissa - 1 + exponent - offset), shared)


def _converted(context: Context, integers: _Integers, dtype: DType) -> Expr | None:
    if result := _by_magic_number(context, integers, dtype):
        return result
    form = _FORMATS[dtype]
    lowered = _by_subnormals(context, integers, form.greatest_exponent, dtype)
    return lowered and _call("pair_multiply", dtype, lowered, form.power(as_expr(-form.greatest_exponent)))


def _scaled_integers(context: Context, first: Expr, second: Expr) -> Expr | None:
    """Converts integers and multiplies them by a constant power of two, in one operation."""
    if not (isinstance(first, Binary) and isinstance(second, Binary) and first.op == "*"):
        return None
    if not isinstance(first.right, Const) or first.right != second.right:
        return None
    fraction, exponent = math.frexp(first.right.value)
    integers = _Integers.of(context, first.left, second.left) if fraction == 0.5 else None
    return _by_subnormals(context, integers, exponent - 1, first.dtype) if integers else None


def _twice(context: Context, integer: Expr, dtype: DType) -> Expr:
    known = known_int(integer := context.simplify(integer))
    value = cast(_widened(context, integer), dtype) if known is None else const(known, dtype)
    return _call("pair_of", dtype, value, value)
