"""The types and values of scalar operations. `live` is the mask of the lanes whose results count."""

from dataclasses import replace

import numpy as np

from .values import CAST, EXACT, INDEX, LARGEST, MEMORY, RANKING, WIDENED, Value, cast, doubted, fits, limits, require

OPERATIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "FloorDiv": np.floor_divide,  # numpy too gives 0 for a divisor of 0
    "Mod": np.mod,
    "BitXor": np.bitwise_xor,
    "BitAnd": np.bitwise_and,
    "BitOr": np.bitwise_or,
    "LShift": np.left_shift,
    "RShift": np.right_shift,
    "max": np.maximum,
    "min": np.minimum,
}
COMPARISONS = {"Lt": np.less, "LtE": np.less_equal, "Gt": np.greater, "GtE": np.greater_equal, "Eq": np.equal}
COMPARISONS["NotEq"] = np.not_equal
NARROW = {"int8": 8, "uint8": 8, "int16": 16, "uint16": 16}
BITWISE = ("BitXor", "BitAnd", "BitOr", "LShift", "RShift")
INTEGER_FUNCTIONS = {
    "pow": np.power,
    "fmod": np.fmod,
    "fma": lambda a, b, c: a * b + c,
    "copysign": lambda a, b: np.where(b < 0, -np.abs(a), np.abs(a)),
}


def literal(number):
    if isinstance(number, float):
        return Value(np.float32(number), "float32", frozenset(), np.float64(number))
    return Value(number, "int32" if -(2**31) <= number < 2**31 else "int64", frozenset())


def sources_of(*values):
    return frozenset().union(*(value.sources for value in values))


def is_exact(dtype, sources):
    """int32 arithmetic that reads no memory is Python's."""
    return dtype == "int32" and not sources & MEMORY


def converted(value, dtype, live):
    """The numbers that a store or a cast gives."""
    is_reworked = value.precise is not None and (dtype == "float64" or dtype not in EXACT)
    data = value.precise if is_reworked else value.data
    origin = "int64" if is_exact(value.dtype, value.sources) else value.dtype
    return cast(np.where(live, data, 0) if np.ndim(data) else data * live.any(), dtype, origin)


def explicit_cast(value, dtype, live):
    data = converted(value, dtype, live)
    require(not is_exact(dtype, value.sources) or value.dtype in EXACT or (data == value.data) | ~live, "may be exact")
    return Value(data, dtype, value.sources | CAST, padding=value.padding)


def unified(values, live, sources, dtype=None):
    """The common type, and the operands in it."""
    dtype = dtype or max((value.dtype for value in values), key=RANKING.index)
    if is_exact(dtype, sources):
        return dtype, [value.data for value in values]
    arrays = [converted(value, dtype, live) for value in values]
    if dtype in ("float8_e4m3fn", "bfloat16", "float16"):
        require(all(np.all((a == v.data) | ~live) for a, v in zip(arrays, values, strict=True)), "an operand rounds")
    return dtype, arrays


def precise_operands(dtype, values):
    """None unless a float is made of literals and integers alone."""
    if dtype == "float32" and all(value.precise is not None or value.dtype not in EXACT for value in values):
        return [value.data if value.precise is None else value.precise for value in values]
    return None


def integer_result(data, dtype, sources, live):
    if is_exact(dtype, sources) or dtype == "int64":
        require((np.abs(data) <= LARGEST) | ~live, "too large to hold")
        require(dtype == "int64" or not sources & CAST or fits(data, dtype) | ~live, "may be exact")
        return Value(data, dtype, sources)
    require(dtype != "int32" or not sources & WIDENED or fits(data, dtype) | ~live, "may keep more than 32 bits")
    return Value(np.asarray(data).astype(dtype), dtype, sources)


def integer_type(op, left, right):
    dtypes = [left.dtype, right.dtype]
    for side, (value, other) in enumerate(((left, right), (right, left))):
        if op in BITWISE and not value.sources and other.dtype != "bool":
            low, high = limits(other.dtype)
            dtypes[side] = other.dtype if -(high - low + 1) // 2 <= value.data <= high - low else value.dtype
    widened = op == "LShift" or dtypes == ["bool", "bool"]
    return max(dtypes + ["int32"] * widened, key=RANKING.index)


def binary(op, left, right, live):
    function, sources = OPERATIONS[op], sources_of(left, right)
    if left.dtype in EXACT or right.dtype in EXACT:
        return float_binary(op, left, right, live)
    require(op != "Div", "needs a float")
    dtype = integer_type(op, left, right)
    is_signed = any(v.dtype.startswith("int") and (v.sources or v.data < 0) for v in (left, right))
    if op in ("max", "min") and dtype.startswith("uint") and is_signed:
        data = function(*(np.asarray(value.data, np.int64) for value in (left, right)))
        return integer_result(data, dtype if op == "max" else dtype[1:], sources, live)
    if op in BITWISE and dtype in NARROW and any(not v.sources and v.data > limits(dtype)[1] for v in (left, right)):
        dtype, sources = "int32", sources | WIDENED  # an int8 & 0xFF is not negative
    dtype, (a, b) = unified((left, right), live, sources, dtype)
    if op in ("LShift", "RShift"):
        require((right.data >= 0) | ~live, "a negative shift")
        require(not is_exact(dtype, sources) or (right.data < 32) | ~live, "may be exact")
        b = right.data
    if op in ("Mult", "LShift") and (is_exact(dtype, sources) or dtype == "int64"):
        factor = b if op == "Mult" else np.where(b < 64, np.exp2(b), 0)
        require((np.abs(a * factor) <= LARGEST) | ~live, "too large to hold")
    data = function(a.astype(np.int64), b.astype(np.int64))
    if op == "LShift" and left.dtype in NARROW and dtype == "int32":
        require(fits(a * np.exp2(b), dtype) | ~live, "may keep more than 32 bits")
        sources |= WIDENED
    if op == "LShift" and left.dtype in NARROW and not right.sources:
        counts = range(int(b), NARROW[left.dtype] * (left.dtype[0] == "i"))
        return replace(integer_result(data, dtype, sources | WIDENED, live), extending_shifts=counts)
    require(op != "RShift" or right.sources or int(b) not in left.extending_shifts, "may extend a field's sign")
    return integer_result(data, dtype, sources, live) if sources else literal(int(data))


def float_binary(op, left, right, live):
    """Only float64 and literals may round. A GPU may fuse a product into a sum, so no rounded one is added."""
    function, sources = OPERATIONS[op], sources_of(left, right)
    require(op not in (*BITWISE, "FloorDiv", "Mod"), "needs integers")
    require(op not in ("Add", "Sub") or not (left.is_rounded_product or right.is_rounded_product), "may be fused")
    dtype, arrays = unified((left, right), live, sources)
    data, precise = function(*arrays), precise_operands(dtype, (left, right))
    is_whole = np.all(fits(data, dtype) & fits(arrays[0], dtype) & fits(arrays[1], dtype) | ~live)
    require(op == "Div" or ~np.isnan(data) | ~live, "not a number")
    if precise and not sources:
        return literal(float(function(*precise)))
    if precise:
        return Value(np.float32(data), dtype, sources, function(*precise), 0, op == "Mult" and not is_whole)
    require(
        is_whole or dtype == "float64" or (op == "Div" and (arrays[1] == 0) | (arrays[1] == 1)), f"not exact in {dtype}"
    )
    return Value(data, dtype, sources, is_rounded_product=op == "Mult" and not is_whole)


def unary(op, value, live):
    function = {"USub": np.negative, "abs": np.abs, "Invert": np.invert}[op]
    if value.dtype in EXACT:
        precise = None if value.precise is None else function(value.precise)
        return Value(function(value.data), value.dtype, value.sources, precise, 0, value.is_rounded_product)
    data = function(value.data.astype(np.int64))
    return integer_result(data, value.dtype, value.sources, live) if value.sources else literal(int(data))


def compare(op, left, right, live):
    sources = sources_of(left, right)
    dtype, sides = unified((left, right), live, sources)
    if dtype.startswith("uint") and op not in ("Eq", "NotEq"):
        sides = [np.where(value.data < 0, -1, side) for value, side in zip((left, right), sides, strict=True)]
    return Value(COMPARISONS[op](*sides), "bool", sources)


def select(test, first, second, live):
    holds, sources = test.data != 0, sources_of(test, first, second)
    dtype = max(first.dtype, second.dtype, key=RANKING.index)
    (a,), (b,) = (unified([arm], live & where, sources, dtype)[1] for arm, where in ((first, holds), (second, ~holds)))
    precise = precise_operands(dtype, (first, second))
    is_product = first.is_rounded_product or second.is_rounded_product
    padding = doubted(np.where(holds, first.padding, second.padding))
    return Value(np.where(holds, a, b), dtype, sources, precise and np.where(holds, *precise), padding, is_product)


def square_root(value, live):
    (precise,) = precise_operands("float32", [value])
    require((precise >= 0) | ~live, "not a number")
    return Value(np.sqrt(np.float32(value.data)), "float32", value.sources | INDEX, np.sqrt(precise))


def integer_function(name, values, live):
    """Generated programs give the result to an integer, so it is exact."""
    sources = sources_of(*values) | INDEX
    dtype, arrays = unified(values, live, sources)
    require(
        dtype not in EXACT and all(np.all((a == v.data) | ~live) for a, v in zip(arrays, values, strict=True)), "wraps"
    )
    require((arrays[1] > 0) | ~live | (name in ("fma", "copysign")) | (name == "pow") & (arrays[1] == 0), "undefined")
    estimate = INTEGER_FUNCTIONS[name](*arrays)
    require(fits(estimate, dtype) | ~live, "wraps")
    return Value(INTEGER_FUNCTIONS[name](*(array.astype(np.int64) for array in arrays)), dtype, sources)
