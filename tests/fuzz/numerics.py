"""Arithmetic at the limits of its types. Results go straight to tensors, as other statements need small integers."""

from contextlib import contextmanager, nullcontext

from . import operands
from .draft import Index, Part
from .elements import parallel
from .operands import whole
from .reference.values import limits

INTEGERS = {"int8": 3, "uint8": 3, "int16": 3, "uint16": 3, "int32": 4, "uint32": 2, "int64": 1}


@contextmanager
def lanes(d):
    """Gives an index and a list. The pairs of a dtype and a value put in the list are stored, for each index."""
    is_parallel, results = d.chance(0.75), []
    lane = Index("i", d.choice([32, 48, 64, 100])) if is_parallel else d.thread()
    yield lane, results
    targets = [operands.result(d, [lane.bound], dtype)(lane) for dtype, _ in results]
    with parallel(d, [lane]) if is_parallel else nullcontext():
        for target, (_, value) in zip(targets, results, strict=True):
            d.emit(f"{target} = {value}")


def element(d, lane, dtype, values):
    name = d.tensor("In", [lane.bound], dtype, values)
    if d.chance(0.25):
        tile = d.allocate([lane.bound], dtype, operands.any_scope(d) if lane.text == "i" else "shared").name
        d.emit(f"T.copy({name}, {tile})")
        name = tile
    return f"{name}[{lane}]"


def any_integer(d, lane):
    dtype = d.weighted(INTEGERS)
    low, high = (-(2**34), 2**34) if dtype == "int64" else limits(dtype)
    return element(d, lane, dtype, d.choice([(low, high), (low, high), (high - 3, high), (low, low + 3), (0, 5)]))


def integer_expression(d, terms, depth):
    if not depth:
        return d.choice(terms)
    left, right = (integer_expression(d, terms, d.randrange(depth)) for _ in "ab")
    count = f"(T.cast({right}, T.int32) & {d.choice([7, 15, 31, 63])})"
    forms = {
        f"({left} {d.choice('+-*&|^')} {right})": 6,
        f"({left} {d.choice(['//', '%'])} {d.choice([right, 3, 8, 10, -4])})": 2,
        f"({left} {d.choice('+-*')} {d.choice([1, 3, 100, 300])})": 2,
        f"({left} {d.choice('&|^')} {d.choice([15, 128, 255, 4095, -2])})": 1,
        f"({left} << {d.choice([1, 4, 7, 8, 12, 15])})": 4,
        f"({left} >> {d.choice([1, 4, 7, 9, 20])})": 2,
        f"({left} {d.choice(['<<', '>>'])} {count})": 3,
        f"T.{d.choice(['max', 'min'])}({left}, {right})": 1,
        f"({left} if {left} {d.choice(['<', '>=', '=='])} {right} else {right})": 1,
        d.choice([f"(-{left})", f"(~{left})", f"T.abs({left})"]): 1,
        f"T.cast({left}, T.{d.weighted(INTEGERS)})": 2,
    }
    return d.weighted(forms)


def integer_widths(d):
    with lanes(d) as (lane, results):
        terms = [any_integer(d, lane) for _ in range(d.randint(1, 3))]
        for _ in range(d.randint(1, 3)):
            dtype = d.choice(["int64", "int64", "int32", d.weighted(INTEGERS)])
            results.append((dtype, integer_expression(d, terms, d.randint(1, 3))))


def large_indices(d):
    """Arithmetic on indices and sizes that passes 2**31 on its way."""
    with lanes(d) as (lane, results):
        factor = d.choice([2**26, 2**30, 1_000_000_007, 123_456_789])
        large = d.choice(
            [
                f"({lane} * {factor} + {d.choice(d.indices[:1])})",
                f"({lane} * {d.scalar(factor)} - 5)",
                f"(({d.indices[0]} + 3) * {factor} * 2 + {lane})",
                f"(({lane} - 9) << 28)",
                f"({lane} + {d.scalar(2**31 - 7)})",
            ]
        )
        for kind in d.sample(["divide", "remainder", "compare", "store", "index", "past the end", "meet"], 2):
            table = d.tensor("In", [61], "int32", (1, 99)) if kind in ("index", "past the end", "meet") else None
            forms = {
                "divide": ("int32", f"{large} {d.choice(['// 1000003', '>> 20'])}"),
                "remainder": ("int32", f"{large} % {d.choice([1000, 61])}"),
                "compare": ("int32", f"(1 if {large} > {d.choice([0, 2**30])} else 2)"),
                "store": (d.choice(["int64", "int32", "float64"]), large),
                "index": ("int32", f"{table}[{large} % 61]"),
                "past the end": ("int32", f"{table}[{lane} % 2 * {2**30} * 4 + {lane} // 2]"),
                "meet": ("int32", f"{large} {d.choice('+^')} {table}[{lane} % 61]"),
            }
            results.append(forms[kind])


def integer_functions(d):
    """Their results need more bits than float32 has."""
    with lanes(d) as (lane, results):
        dtype, bits = d.choice([("int32", 30), ("int64", 45)])
        for function in d.sample(["pow", "fmod", "fma", "copysign"], d.randint(1, 2)):
            reach = 2 ** {"pow": bits // 3, "fma": bits // 2}.get(function, bits)
            first = element(d, lane, dtype, (-reach, reach))
            if function in ("pow", "fmod"):
                others = d.choice(["3", element(d, lane, "int32", (0, 3) if function == "pow" else (1, 1000))])
            else:
                others = f"{first} + 1, {lane}" if function == "fma" else f"{lane} % 3 - 1"
            results.append((dtype, f"T.{function}({first}, {others})"))


def saturating_casts(d):
    with lanes(d) as (lane, results):
        dtype, reach = d.choice([("float32", 2**33), ("float32", 400), ("float64", 2**33), ("float16", 60000)])
        value = element(d, lane, dtype, (-reach, reach))
        if d.chance(0.3):  # infinities and NaN
            value = f"{element(d, lane, 'float32', (-2, 2))} / {element(d, lane, 'float32', (0, 1))}"
        for target in d.sample([name for name in INTEGERS if name != "int64"], 2):
            results.append(d.choice([(target, value), ("int64", f"T.cast({value}, T.{target})")]))


def literal_floats(d):
    """Floats made of literals and integers keep float64's digits where they meet one.

    So they do where they become an integer, if float32 holds their literals.
    """
    with lanes(d) as (lane, results):
        wide = element(d, lane, "float64", (-9, 9))
        for _ in range(d.randint(1, 3)):
            a, b = d.sample([0.1, 0.2, 0.7, 1e-3, 3.3, 16777217.0], 2)
            test = d.choice([f"{wide} > 0", f"{lane} % 3 == 0"])
            products = [f"({lane} * {a})", f"(({lane} + 16777217) * {a})"]
            others = [f"({a} if {test} else {b})", f"T.if_then_else({test}, {a}, -{b})", f"({lane} / {a})", str(a)]
            value = d.choice([*products, *others, f"T.sqrt({d.choice([2.0, f'{lane} % 7 + 2'])})"])
            uses = {
                ("float64", f"{wide} * {value}"): 4,
                ("float64", f"{wide} + {value}"): 2 * (value not in products),
                ("float64", f"T.max({wide}, {value})"): 1,
                ("float64", value): 2,
                ("float64", f"(1e100 if {test} else {b})"): 0.5,
                ("float32", value): "/" not in value and "sqrt" not in value,  # which a GPU may approximate
                ("int64", f"T.cast(({lane} + 16777217) * 1.5, T.int64)"): 2,
            }
            results.append(d.weighted(uses))


def narrow_scan(d):
    """Sums that outgrow the integers that a 16-bit float holds."""
    dtype, values = d.choice([("bfloat16", (1, 40)), ("float16", (1, 255))])
    shape = d.choice([(d.choice([40, 128, 200, 256]),), (d.choice([2, 8]), d.choice([33, 64, 128])), (48, 4)])
    dim, tile = shape.index(max(shape)), d.allocate(shape, d.choice([dtype, dtype, "float32"]), operands.any_scope(d))
    d.emit(f"T.copy({d.tensor('In', shape, tile.dtype, values)}, {tile.name})")
    if tile.dtype == dtype and d.chance(0.4):
        result = Part.whole(tile)
        d.emit(f"T.cumsum({result}, dim={dim}, reverse={d.chance(0.3)})")
    elif d.chance(0.5):
        result = Part.whole(d.allocate(shape, dtype, operands.any_scope(d)))
        d.emit(f"T.cumsum({tile.name}, {result}, dim={dim}, reverse={d.chance(0.3)})")
    else:
        result = Part.whole(d.allocate(shape[:dim] + shape[dim + 1 :] or (1,), dtype, operands.any_scope(d)))
        if keeps := d.chance(0.3):
            d.emit(f"T.fill({result}, 3)")
        d.emit(f"T.reduce_sum({tile.name}, {result}, dim={dim}{', clear=False' * keeps})")
    d.emit(f"T.copy({result}, {operands.result(d, result.shape, 'float32')(*whole(result.shape))})")


STATEMENTS = {integer_widths: 4, large_indices: 2, integer_functions: 1.5, saturating_casts: 1.5}
STATEMENTS |= {literal_floats: 2, narrow_scan: 2}
