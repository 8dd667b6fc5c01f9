"""Tile statements."""

from . import elements, operands, threads
from .draft import Index, Part
from .operands import SMALL


def sum_dtype(d):
    return "int32" if d.operand_dtype == "int8" else "float32"


def multiply(d, a, b, c, transpose_a=False, transpose_b=False, clear=None):
    options = ", transpose_A=True" * transpose_a + ", transpose_B=True" * transpose_b
    d.emit(f"T.gemm({a}, {b}, {c}{options}{f', clear_accum={clear}' if clear else ''})")
    a.tile.is_seen = b.tile.is_seen = True
    operands.wrote(d, c)


def transposes(d):
    """Tensor cores take only 16-bit operands in either order."""
    if d.friendly and d.operand_dtype in ("float32", "int8") and d.chance(0.85):
        return False, True
    return d.chance(0.2), d.chance(0.5)


def operand(d, shape, transposed, scope="shared", avoid=(), reuse=0.5):
    return operands.source(d, shape[::-1] if transposed else shape, d.operand_dtype, scope, avoid, reuse)


def product(d):
    rows, columns, depth = d.rows, d.choice(d.sizes), d.choice(d.sizes)
    dtype = "float16" if sum_dtype(d) == "float32" and d.chance(0.05) else sum_dtype(d)
    c, is_defined = operands.destination(d, (rows, columns), dtype, "fragment", reuse=0.75)
    transpose_a, transpose_b = transposes(d)
    if d.chance(0.3) and (earlier := operands.existing(d, (rows, depth), scope="fragment", avoid=[c.tile])):
        a, transpose_a = narrowed(d, earlier, d.choice(["fragment", "fragment", "shared"])), False
    else:
        a = operand(d, (rows, depth), transpose_a, "fragment" if d.chance(0.2) else "shared", [c.tile])
    b = operand(d, (depth, columns), transpose_b, "fragment" if d.chance(0.05) else "shared", [c.tile])
    clear = d.choice([None, None, None, "True", operands.condition(d)]) if is_defined else "True"
    if not is_defined and d.chance(0.5):
        d.emit(f"T.clear({c})")
        clear = None
    multiply(d, a, b, c, transpose_a, transpose_b, clear)


def narrowed(d, part, scope):
    """A result, made an operand of the next product."""
    result = Part.whole(d.allocate(part.shape, d.operand_dtype, scope))
    if d.operand_dtype == "int8" or d.chance(0.5):
        axes = elements.axes_of(part.shape)
        with elements.parallel(d, axes):
            d.emit(f"{result.at(*axes)} = {elements.wrapped(part.at(*axes))}")
    else:
        d.emit(f"T.copy({part}, {result})")
    part.tile.is_seen = True
    operands.wrote(d, result)
    return result


def some_part(d, part):
    """At times a smaller box of a whole tile."""
    if d.chance(0.8) or part.extents != part.tile.shape:
        return part
    shape = [d.choice([size, (size + 1) // 2, d.randint(1, size)]) for size in part.shape]
    return operands.part_of(d, part.tile, shape)


def reduce(d):
    source = some_part(d, operands.any_source(d))
    if None in source.extents:
        return
    dim = d.randrange(len(source.shape))
    shape = source.shape[:dim] + source.shape[dim + 1 :]
    op = d.choice(["sum", "sum", "sum", "max", "max", "min", "absmax", "abssum"])
    dtype = d.choice(["float32", "float32", "int32", source.tile.dtype])
    scope = d.choice(["fragment", "fragment", "shared"])
    target, is_defined = operands.destination(d, shape or (1,), dtype, scope, [source.tile], 0.7)
    keeps = is_defined and op != "abssum" and bool(shape) and d.chance(0.7)
    d.emit(f"T.reduce_{op}({source}, {target}, dim={dim}{', clear=False' * keeps})")
    operands.wrote(d, target)


def cumsum(d):
    source = some_part(d, operands.any_source(d))
    if None in source.extents:
        return
    options = f"dim={d.randrange(len(source.shape))}, reverse={d.chance(0.4)}"
    if source.tile.is_frozen or d.chance(0.5):
        target, _ = operands.destination(d, source.shape, "float32", avoid=[source.tile])
        d.emit(f"T.cumsum({source}, {target}, {options})")
    else:
        target = source
        d.emit(f"T.cumsum({source}, {options})")
    operands.wrote(d, target)


def move(d):
    source = some_part(d, operands.any_source(d))
    dtype = d.choice([source.tile.dtype, d.operand_dtype, None])
    target, _ = operands.destination(d, source.shape, dtype, avoid=[source.tile] * d.chance(0.8))
    d.emit(f"T.copy({source}, {target})")
    operands.wrote(d, target)


def changeable(d):
    tiles = [tile for tile in d.tiles if not tile.is_frozen]
    return d.choice([tile for tile in tiles if tile.is_seen] or tiles) if tiles else None


def refill(d):
    if not (tile := changeable(d)):
        return
    part = some_part(d, Part.whole(tile))
    if d.chance(0.25):
        with d.block(f"if {operands.condition(d)}:"):
            d.emit(f"T.copy({operands.input_box(d, part.shape, tile.dtype)}, {part})")
    else:
        d.emit(f"T.copy({operands.input_box(d, part.shape, tile.dtype)}, {part})")
    operands.wrote(d, part)


def fill(d):
    tile = changeable(d)
    part = (
        some_part(d, Part.whole(tile)) if tile and d.chance(0.6) else operands.destination(d, operands.any_shape(d))[0]
    )
    d.emit(d.choice([f"T.clear({part})", f"T.fill({part}, 2)", f"T.fill({part}, {operands.index(d)} - 1)"]))
    operands.wrote(d, part)


def load(d):
    operands.loaded(d, operands.any_shape(d), d.choice([d.operand_dtype, operands.any_dtype(d)]), operands.any_scope(d))


def unpack(d):
    elements.unpack(d, (d.rows, d.choice(d.sizes)), operands.any_scope(d))


def store(d, part=None, kind=None):
    part = part or some_part(d, operands.any_source(d))
    part.tile.is_seen = True
    dtype = d.choice([part.tile.dtype, part.tile.dtype, "float16", "bfloat16"])
    kinds = {"copy": 10, "loop": 4, "atomic": 3, "staged": 3 * (part.tile.scope == "fragment"), "again": 1}
    kind = kind or d.weighted(kinds)
    if kind == "loop":
        elements.store_elements(d, part)
    elif kind == "atomic":
        dtype = d.choice(["float32", "float32", "float32", "int32", "float16"])
        slot = operands.index(d)
        box = operands.output_box(d, part.shape, dtype, slot if slot.bound < 8 else Index("0", 1), SMALL, plain=True)
        d.emit(f"T.atomic_{threads.atomic_op(d, dtype)}({box}, {part})")
    elif kind == "again":
        read_back(d, part)
    else:
        if kind == "staged":
            staged = Part.whole(d.allocate(part.shape, dtype, "shared"))
            d.emit(f"T.copy({part}, {staged})")
            part = staged
        d.emit(f"T.copy({part}, {operands.output_box(d, part.shape, dtype)})")


def read_back(d, part):
    """Reads global memory that this block has just changed."""
    dtype = d.choice([part.tile.dtype, "float32"])
    box = operands.output_box(d, part.shape, dtype, values=SMALL, plain=True)
    d.emit(f"T.atomic_add({box}, {part})" if dtype == "float32" and d.chance(0.5) else f"T.copy({part}, {box})")
    again = d.allocate(part.shape, dtype, operands.any_scope(d))
    d.emit(f"T.copy({box}, {again.name})")
    d.emit(f"T.copy({again.name}, {operands.output_box(d, part.shape, dtype)})")


def between_tensors(d):
    shape, dtype = operands.any_shape(d), operands.any_dtype(d)
    source = operands.input_box(d, shape, dtype, plain=True)
    d.emit(f"T.copy({source}, {operands.output_box(d, shape, dtype, plain=True)})")


def new_index(d):
    """An index that is loaded from a tensor, read from a tile, or kept in a variable."""
    name, bound = d.name("x"), d.randint(2, 4)
    kind = d.weighted({"tensor": 6, "tile": 2, "variable": 2, "update": 4 * len(d.variables)})
    if kind == "tensor":
        where = operands.index(d)
        d.emit(f"{name} = {d.tensor('Table', [where.bound], 'int32', (0, bound - 1))}[{where}]")
    elif kind == "tile":
        part = operands.any_source(d)
        element = part.at(*(operands.index_below(d, size) for size in part.shape))
        d.emit(f"{name} = T.cast({element}, T.int32) % {bound}")
    elif kind == "variable":
        d.emit(f"{name} = T.alloc_var(T.int32, {operands.index_below(d, bound)})")
        d.variables.append(Index(name, bound))
    else:
        variable = d.choice(d.variables)
        d.emit(f"{variable} = ({variable} + {operands.index(d)} + 1) % {variable.bound}")
        return
    d.indices.append(Index(name, bound))


def flush(d, kept=()):
    """Shows every value that nothing has used, but those of the tiles in `kept`."""
    for tile in list(d.tiles):
        if tile not in kept and not tile.is_seen:
            store(d, Part.whole(tile))


SIMPLE = {
    product: 5,
    reduce: 4,
    cumsum: 1.3,
    move: 2.5,
    refill: 2.5,
    fill: 1,
    load: 1,
    store: 2,
    between_tensors: 0.3,
    new_index: 2,
    elements.elementwise: 6,
    elements.transpose: 1,
    elements.reshape: 1,
    elements.update_flat: 1,
    elements.narrow_arithmetic: 1.5,
    unpack: 0.7,
    elements.serial_fold: 1,
    threads.scatter: 0.7,
    threads.thread_code: 0.9,
    threads.scalar_update: 0.9,
    threads.tickets: 0.5,
    threads.partial_sums: 0.5,
}


def simple(d):
    d.write(d.weighted(d.statements))
