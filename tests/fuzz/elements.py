"""Code on single elements: parallel loops, and what each thread does for itself."""

import math

from . import operands
from .draft import Index, Part
from .operands import SMALL, UNWRITTEN


def wrapped(text):
    """Brings a value back to -3..3 while keeping something of each of its bits."""
    return f"(T.cast({text}, T.int32) % 7 - 3)"


def widened(d, text, dtype):
    return text if dtype in ("float32", "int32") or d.chance(0.25) else f"T.cast({text}, T.float32)"


def position(d, axes):
    """An integer made of the loop's variables."""
    first, second, other = d.choice(axes), d.choice(axes), operands.index(d)
    return d.choice(
        [
            f"{first}",
            f"{first} - {second} + {other}",
            f"({first} * {d.randint(2, 9)} + {second}) // {d.choice([2, 3, 4, 8])}",
            f"{first} ^ {other}",
            f"({other} - {first}) % {d.choice([2, 3, 8, 16])}",
            f"{other} * {first.bound} + {first}",
        ]
    )


def test(d, axes):
    axis, step = d.choice(axes), operands.index(d)
    return d.choice(
        [
            f"{step} * {axis.bound} + {axis} < {d.randint(0, step.bound * axis.bound)}",
            f"{step} * {axis.bound} + {axis} <= {operands.index(d)} * {axes[0].bound} + {axes[0]}",
            f"({position(d, axes)}) % 3 == 0",
            f"{axis} >= {d.randint(0, axis.bound)}",
            operands.condition(d),
        ]
    )


def tile_element(d, axes, avoid):
    """A read of a tile: straight, transposed, broadcast, or at computed indices."""
    kind = d.weighted({"straight": 8, "transposed": 1.5, "broadcast": 4, "computed": 2})
    if kind == "computed":
        tile = operands.any_source(d).tile
        if tile not in avoid:
            indices = (d.choice([f"({position(d, axes)}) % {size}", str(d.randrange(size))]) for size in tile.shape)
            return widened(d, Part.whole(tile).at(*indices), tile.dtype)
    chosen = axes[::-1] if kind == "transposed" else [d.choice(axes)] if kind == "broadcast" else axes
    part = operands.source(d, [axis.bound for axis in chosen], avoid=avoid, reuse=0.95)
    return widened(d, part.at(*chosen), part.tile.dtype)


def global_element(d, axes):
    indices, sizes = [], []
    for axis in d.choice([axes, axes, axes[::-1], axes[-1:], axes[:1]]):
        step = operands.index(d)
        forms = {f"{step} * {axis.bound} + {axis}": 6, f"{axis}": 3, f"{axis} * 2": 0.5, f"{axis} // 2": 0.5}
        indices.append(d.weighted(forms))
        sizes.append(operands.ragged(d, min(step.bound, 3) * axis.bound, True))
    if d.chance(0.15):
        rows = d.tensor("Rows", [axes[0].bound], "int32", (-1, sizes[0]))
        indices[0] = f"{rows}[{axes[0]}]"
    dtype = operands.any_dtype(d)
    return widened(d, f"{d.tensor('In', sizes, dtype, SMALL)}[{', '.join(indices)}]", dtype)


def leaves(d, axes, avoid):
    """Reads for an expression. Any tiles that they need are loaded now, before the loop."""
    makers = {
        lambda: tile_element(d, axes, avoid): 6,
        lambda: global_element(d, axes): 2,
        lambda: wrapped(position(d, axes)): 1,
    }
    return [d.weighted(makers)() for _ in range(d.randint(1, 3))]


def expression(d, axes, terms):
    """Uses every term."""
    if len(terms) == 1:
        (term,) = terms
        forms = {term: 8, f"({term} * 2)": 1, f"({term} + 1.0)": 1, f"T.abs({term})": 1, f"T.max({term}, 0)": 1}
        return d.weighted(forms | {wrapped(term): 2, f"T.if_then_else({test(d, axes)}, {term}, -2)": 2})
    cut = d.randint(1, len(terms) - 1)
    left, right = expression(d, axes, terms[:cut]), expression(d, axes, terms[cut:])
    forms = {f"({left} + {right})": 6, f"({left} - {right})": 3, f"({left} * {wrapped(right)})": 2}
    forms |= {f"T.max({left}, {right})": 1, f"T.min({left}, {right})": 1}
    return d.weighted(forms | {f"({left} if {test(d, axes)} else {right})": 1, f"({left} if {right} > 0 else 1)": 1})


def fitted(text, dtype):
    return wrapped(text) if dtype in ("int8", "int16", "float8_e4m3fn") else text


def parallel(d, axes):
    """The loops may nest in another order than the tile's axes."""
    order = axes[::-1] if d.chance(0.12) else axes
    return d.block(f"for {', '.join(map(str, order))} in T.Parallel({', '.join(str(axis.bound) for axis in order)}):")


def axes_of(shape):
    return [Index(name, extent) for name, extent in zip("ijk", shape, strict=False)]


def assign(d, axes, target, dtype, terms, is_defined):
    """The body of a parallel loop."""

    def value():
        return fitted(expression(d, axes, terms), dtype)

    kind = d.weighted({"plain": 10, "let": 2, "branch": 2, "partial": 2 * is_defined, "twice": 1, "count": 1})
    if kind == "let":
        name = d.name("x")
        d.emit(f"{name} = {value()}")
        d.emit(f"{target} = {name}")
    elif kind in ("branch", "partial"):
        with d.block(f"if {test(d, axes) if d.chance(0.7) else terms[0] + ' > 0'}:"):
            d.emit(f"{target} = {value()}")
        if kind == "branch":
            with d.block("else:"):
                d.emit(f"{target} = {value()}")
    elif kind == "count":
        name = d.name("v")
        d.emit(f"{name} = T.alloc_var(T.int32, {wrapped(value())})")
        with d.block(f"while {name} < 4:"):
            d.emit(f"{name} += 1 + ({position(d, axes)}) % 3")
            with d.block(f"if {test(d, axes)}:"):
                d.emit(d.choice(["break", "continue"]))
            d.emit(f"{name} += 2")
        d.emit(f"{target} = {name}")
    else:
        d.emit(f"{target} = {value()}")
        if kind == "twice":
            d.emit(f"{target} += {wrapped(terms[-1])}")


def elementwise(d):
    first = operands.any_source(d)
    axes = axes_of(first.shape)
    in_place = not first.tile.is_frozen and d.chance(0.45)
    target, is_defined = (first, True) if in_place else operands.destination(d, first.shape, avoid=[first.tile])
    terms = [widened(d, first.at(*axes), first.tile.dtype)]
    terms += leaves(d, axes, [target.tile]) if d.chance(0.8) else []
    terms += [widened(d, target.at(*axes), target.tile.dtype)] * (is_defined and not in_place)
    second = operands.destination(d, first.shape, reuse=0)[0] if d.chance(0.1) else None
    with parallel(d, axes):
        assign(d, axes, target.at(*axes), target.tile.dtype, terms, is_defined)
        if second:
            d.emit(f"{second.at(*axes)} = {wrapped(target.at(*axes))}")
    for part in filter(None, (target, second)):
        operands.wrote(d, part)


def narrow_arithmetic(d):
    """All in one 16-bit float type, so that it can be done in pairs."""
    first, dtype = operands.any_source(d), d.choice(["float16", "bfloat16"])
    axes = axes_of(first.shape)
    target, _ = operands.destination(d, first.shape, dtype, avoid=[first.tile])
    counted = f"({position(d, axes)}) % {d.choice([5, 16, 100])} - {d.choice([0, 3, 130, operands.index(d)])}"
    value = f"T.cast({d.choice([first.at(*axes), wrapped(first.at(*axes))])}, T.{dtype})"
    for term in d.sample([*leaves(d, axes, [target.tile]), counted], d.randint(0, 2)):
        value = f"({value} {d.choice('++-*')} T.cast({term}, T.{dtype}))"
    with parallel(d, axes):
        d.emit(f"{target.at(*axes)} = {value}")
    operands.wrote(d, target)


def unpack(d, shape, scope):
    """An operand made of bit fields, with a zero point and a scale for each row, as quantised weights are."""
    (rows, columns), dtype, step = shape, d.operand_dtype, operands.index(d)
    word, size = d.choice([("int32", 32), ("int32", 32), ("uint8", 8), ("int8", 8)])
    bits, steps = d.choice([2, 4, 4]), min(step.bound, 6)
    count = size // bits
    width, low = -(-columns // count), 0 if word == "uint8" else -(2 ** (size - 1))
    words = d.tensor("Words", [rows, steps * width], word, (low, low + 2**size - 1))
    if d.chance(0.7):
        tile = d.allocate([rows, width], word, d.choice(["shared", "shared", "fragment"]))
        d.emit(f"T.copy({words}[0, {step} * {width}], {tile.name})")
        held = f"{tile.name}[i, j // {count}]"
    else:
        held = f"{words}[i, {step} * {width} + j // {count}]"
    place = d.choice([f"j % {count}", f"(j % 2 * {count // 2} + j % {count} // 2)"])
    field = f"(T.cast({held}, T.int32) >> {place} * {bits} & {2**bits - 1})"

    def factor(dtype):
        name = d.tensor("In", [steps, operands.ragged(d, rows, False)], dtype, SMALL)
        return f"{name}[{d.choice([step, step, f'{step} // 2'])}, {d.choice(['i', 'i', 'i // 4', 'j // 16', 0])}]"

    value = d.choice(
        [
            lambda: f"T.cast({field} - {2 ** (bits - 1)}, T.{dtype})",
            lambda: f"(T.cast({field}, T.{dtype}) - {factor(dtype)})",
            lambda: f"T.cast({field} - ({factor('int32')} & 15), T.{dtype})",
        ]
    )()
    value += f" * {factor(dtype)}" if d.chance(0.7) else ""
    result = Part.whole(d.allocate(shape, dtype, scope))
    with parallel(d, axes_of(shape)):
        d.emit(f"{result.at('i', 'j')} = {value}")
    operands.wrote(d, result)
    return result


def transpose(d):
    first = operands.any_source(d)
    axes = axes_of(first.shape)
    target, _ = operands.destination(d, first.shape[::-1], d.choice([d.operand_dtype, None]), avoid=[first.tile])
    if len(axes) == len(target.extents) == 2 and d.chance(0.3):
        d.emit(f"T.transpose({first}, {target})")
    else:
        with parallel(d, axes):
            d.emit(f"{target.at(*axes[::-1])} = {fitted(first.at(*axes), target.tile.dtype)}")
    operands.wrote(d, target)


def flat(axes):
    index = axes[0]
    for axis in axes[1:]:
        index = index.then(axis)
    return index


def reshape(d):
    """The same elements in another shape, reached by division."""
    first = operands.any_source(d)
    size = math.prod(first.shape)
    width = d.choice([count for count in range(1, min(size, 256) + 1) if size % count == 0])
    axes = axes_of(d.choice([(size,), (size // width, width)]))
    target, _ = operands.destination(d, [axis.bound for axis in axes], first.tile.dtype, avoid=[first.tile])
    digits = (f"{flat(axes)} // {math.prod(first.shape[k + 1 :])} % {count}" for k, count in enumerate(first.shape))
    with parallel(d, axes):
        d.emit(f"{target.at(*axes)} = {first.at(*digits)}")
    operands.wrote(d, target)


def update_flat(d):
    """Changes a tensor of one axis in place, so that padding past a row's end would reach the next row."""
    first, dtype = operands.any_source(d), d.choice(["float32", "float32", "float16", "int32"])
    axes = axes_of(first.shape)
    index = flat([operands.output_slot(d), *axes])
    target = f"{d.tensor('Out', [operands.ragged(d, index.bound, True)], dtype, SMALL)}[{index}]"
    with parallel(d, axes):
        assign(d, axes, target, dtype, [widened(d, target, dtype), wrapped(first.at(*axes))], True)


def serial_fold(d):
    """A serial loop inside a parallel one, along an axis of a tile."""
    first = operands.any_source(d)
    axes = axes_of(first.shape)
    if len(axes) < 2:
        return
    along = d.choice(axes)
    rest = [axis for axis in axes if axis is not along]
    target, _ = operands.destination(d, [axis.bound for axis in rest], "float32", avoid=[first.tile])
    count = min(along.bound, d.choice([2, 5, 16, 64]))
    stop = d.choice([count, count, f"{rest[0]} % {count + 1}", d.scalar(count)])
    total = d.name("v") if d.chance(0.5) else target.at(*rest)
    with parallel(d, rest):
        d.emit(f"{total} = {'0' if '[' in total else 'T.alloc_var(T.float32, 0)'}")
        with d.block(f"for {along} in {d.choice(['range', 'T.unroll'])}({stop}):"):
            d.emit(f"{total} += {expression(d, axes, [widened(d, first.at(*axes), first.tile.dtype)])}")
        d.emit(f"{target.at(*rest)} = {total} + 1")
    operands.wrote(d, target)


def store_elements(d, part):
    """Writes a tile out through a parallel loop, as an epilogue does."""
    axes, slot = axes_of(part.shape), operands.output_slot(d)
    dtype = d.choice([part.tile.dtype, "float16", "bfloat16", "float32"])
    terms = [widened(d, part.at(*axes), part.tile.dtype), *(leaves(d, axes, ()) if d.chance(0.4) else [])]
    order = axes[::-1] if d.chance(0.15) else axes
    sizes = [slot.bound * order[0].bound, *(axis.bound for axis in order[1:])]
    name = d.tensor("Out", [operands.ragged(d, size, True) for size in sizes], dtype, UNWRITTEN)
    d.written.append(name)
    row = f"{slot} * {order[0].bound} + {order[0]}"
    named = d.name("x") if d.chance(0.3) else None
    target = f"{name}[{', '.join([named or row, *map(str, order[1:])])}]"
    terms += [widened(d, target, dtype)] * d.chance(0.1)
    if d.chance(0.08):  # of run-time extent
        extents = [d.scalar(d.randint(0, axis.bound)) if d.chance(0.6) else str(axis.bound) for axis in axes]
        loop = d.block(f"for {', '.join(map(str, axes))} in T.Parallel({', '.join(extents)}):")
    else:
        loop = parallel(d, axes)
    with loop:
        if named:
            d.emit(f"{named} = {row}")
        assign(d, axes, target, dtype, terms, True)
