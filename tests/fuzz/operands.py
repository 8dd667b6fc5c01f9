"""Chooses the scalars, tiles and boxes of tensors that statements work on."""

from .draft import BYTES, Index, Part, plus, span

UNWRITTEN = (101, 101)
SMALL = (-3, 3)
DTYPES = {"float16": 6, "bfloat16": 3, "float32": 8, "int32": 3, "int8": 1, "int16": 0.4, "int64": 0.4, "float64": 0.4}
DTYPES["float8_e4m3fn"] = 1


def any_dtype(d):
    return d.weighted(DTYPES)


def any_scope(d):
    return d.choice(["shared", "fragment"])


def any_shape(d):
    rank = d.weighted({1: 2, 2: 12, 3: 1})
    shape = (d.rows if d.chance(0.5) else d.choice(d.sizes), d.choice(d.sizes))
    return shape[:rank] if rank < 3 else (d.choice([1, 2, 3]), min(shape[0], 32), shape[1])


def index(d):
    """The same in all threads. Inner loops' counters are the most likely."""
    if not d.indices:
        return Index("0", 1)
    first, second = d.choice(d.indices[-2:] if d.chance(0.6) else d.indices), d.choice(d.indices)
    forms = {
        first: 8,
        Index(f"({first} + {second})", first.bound + second.bound - 1): 2,
        Index(f"(({first} * 2 + {second}) % 3)", 3): 1,
        Index(f"({first} // 2)", (first.bound + 1) // 2): 0.5,
        Index(f"({first.bound - 1} - {first})", first.bound): 1,
    }
    return d.weighted(forms)


def index_below(d, bound):
    chosen = index(d)
    return str(chosen) if chosen.bound <= bound else f"({chosen} % {bound})"


def condition(d):
    chosen = index(d)
    limit = d.randint(0, chosen.bound)
    forms = [f"{chosen} % 2 == {limit % 2}", f"{chosen} < {limit}", f"{chosen} != {limit}", f"{chosen} > 0"]
    text = d.choice(forms) if d.chance(0.8) else f"{chosen} >= {d.scalar(d.randint(0, 2))}"
    return f"({text} {d.choice(['and', 'or'])} {condition(d)})" if d.chance(0.12) else text


def ragged(d, size, is_last):
    """A size that cuts the last tile short, at times."""
    if d.chance(0.5):
        return size
    cut = 16 if is_last and not d.chance(d.roughness) else d.randint(1, 20)
    return size - cut if size > cut else size


def _spell(d, name, starts, extents, may_mask, may_be_point):
    axes = [axis for axis, extent in enumerate(extents) if extent]
    spans = [span(start, extent) for start, extent in zip(starts, extents, strict=True)]
    if may_mask and d.chance(0.15):
        axis = d.choice([axes[0], *axes])
        start, extent = starts[axis], extents[axis]
        end = d.scalar(d.randint(0, d.tensors[name][1][axis] + 2))
        ends = [end, f"T.min({end}, {plus(start, extent)})", plus(start, d.scalar(d.randint(0, extent)))]
        spans[axis] = f"{start}:{d.choice(ends)}"
    elif may_be_point and axes == list(range(len(extents)))[-len(axes) :] and d.chance(0.4):
        spans = starts
    return f"{name}[{', '.join(spans)}]"


def input_box(d, shape, dtype, plain=False):
    """A box of a new tensor, or of one that an earlier launch wrote. `plain` is for a source that needs its extents."""
    starts, sizes, extents = [], [], list(shape)
    for axis, extent in enumerate(shape):
        step, is_last = index(d) if d.chance(0.7) else Index("0", 1), axis == len(shape) - 1
        step = step if step.bound <= 6 else Index(f"({step} % 5)", 5)
        start = "0" if step.text == "0" else f"{step} * {extent}"
        if d.chance(0.08 + d.roughness / 3):
            unit = 1 if d.chance(d.roughness) or not is_last else 16
            start = plus(start, d.choice([unit * d.randint(1, 3), f"{d.scalar(d.randint(-2, 2))} * {unit}"]))
        starts.append(start)
        sizes.append(ragged(d, step.bound * extent, is_last))
    for _ in range(d.weighted({0: 6, 1: 3, 2: 1})):
        axis = d.randint(0, len(sizes) - (not d.chance(d.roughness / 4)))
        size = d.randint(1, 2)
        for values, value in ((starts, index_below(d, size + d.chance(0.1))), (sizes, size), (extents, None)):
            values.insert(axis, value)
    earlier = [name for name in d.finished if len(d.tensors[name][1]) == len(sizes)]
    name = d.choice(earlier) if earlier and d.chance(0.5) else d.tensor("In", sizes, dtype, SMALL)
    may_mask = not plain and 1 not in shape
    return _spell(d, name, starts, extents, may_mask, not plain)


def output_slot(d):
    """Without a loop's counter in it, each turn overwrites the last."""
    slot = d.owner
    for counter in d.counters:
        slot = slot.then(counter) if slot.bound * counter.bound <= 24 and d.chance(0.85) else slot
    return slot


def output_box(d, shape, dtype, slot=None, values=UNWRITTEN, plain=False):
    slot, starts, sizes, extents = slot or output_slot(d), ["0"] * len(shape), list(shape), list(shape)
    axis = d.randrange(len(shape))
    if d.chance(0.6):
        starts[axis], sizes[axis] = f"{slot} * {shape[axis]}", slot.bound * shape[axis]
    sizes = [ragged(d, size, position == len(shape) - 1) for position, size in enumerate(sizes)]
    if starts[axis] == "0":
        for held, value in ((starts, str(slot)), (sizes, slot.bound), (extents, None)):
            held.insert(axis, value)
    if d.chance(0.05 + d.roughness / 4):
        axis = d.choice([axis for axis, extent in enumerate(extents) if extent])
        starts[axis] = plus(starts[axis], d.choice([1, 16, d.scalar(d.randint(-2, 2))]))
    name = d.tensor("Out", sizes, dtype, values)
    d.written.append(name)
    return _spell(d, name, starts, extents, not plain and 1 not in shape, not plain)


def part_of(d, tile, shape):
    """A box of this shape somewhere in the tile, which must be large enough."""
    extents = (None,) * (len(tile.shape) - len(shape)) + tuple(shape)
    starts = []
    for size, extent in zip(tile.shape, extents, strict=True):
        room = size - (extent or 1)
        if room and size % (extent or 1) == 0 and d.chance(0.4):
            starts.append(f"{index_below(d, size // (extent or 1))} * {extent or 1}")
        else:
            unit = 1 if d.chance(d.roughness + 0.05) or not extent else d.choice([8, 32 // BYTES[tile.dtype], extent])
            starts.append(str(d.randint(0, room // unit) * unit))
    return Part(tile, tuple(starts), extents)


def existing(d, shape, dtype=None, scope=None, avoid=(), writes=False):
    """Part of a tile in scope, or None."""
    tiles = [
        tile
        for tile in d.tiles
        if dtype in (None, tile.dtype) and scope in (None, tile.scope) and tile not in avoid
        if len(tile.shape) >= len(shape) and not (writes and tile.is_frozen)
    ]
    equal = [tile for tile in tiles if tile.shape == tuple(shape)]
    larger = [t for t in tiles if all(a >= b for a, b in zip(t.shape[::-1], shape[::-1], strict=False))]
    choices = equal if equal and d.chance(0.9) else larger if d.chance(0.3) else []
    return part_of(d, d.choice(choices), shape) if choices else None


def load(d, tile):
    dtype = any_dtype(d) if d.chance(0.06 + d.roughness / 4) else tile.dtype
    if len(tile.shape) == 2 and d.chance(0.06):  # the same copy, written as a loop
        (rows, columns), step = tile.shape, index(d)
        name = d.tensor("In", [ragged(d, min(step.bound, 6) * rows, False), columns], dtype, SMALL)
        with d.block(f"for i, j in T.Parallel({rows}, {columns}):"):
            d.emit(f"{tile.name}[i, j] = {name}[{step} * {rows} + i, j]")
    else:
        d.emit(f"T.copy({input_box(d, tile.shape, dtype)}, {tile.name})")
    tile.is_seen = False


def loaded(d, shape, dtype, scope):
    """Part of a new tile, which is at times larger than asked."""
    full = list(shape)
    if d.chance(0.1):
        full[d.randrange(len(full))] *= 2
    elif len(full) < 3 and d.chance(0.04):
        full.insert(0, 2)
    tile = d.allocate(full, dtype, scope)
    load(d, tile)
    d.tiles.append(tile)
    return part_of(d, tile, shape)


def source(d, shape, dtype=None, scope=None, avoid=(), reuse=0.8):
    part = existing(d, shape, dtype, scope, avoid) if d.chance(reuse) else None
    part = part or loaded(d, shape, dtype or any_dtype(d), scope or any_scope(d))
    part.tile.is_seen = True
    return part


def any_source(d, scope=None):
    """A whole tile, by choice one whose value nothing has used yet."""
    tiles = [tile for tile in d.tiles if scope in (None, tile.scope)]
    tiles = [tile for tile in tiles if not tile.is_seen and d.chance(0.8)] or tiles
    if not tiles or d.chance(0.15):
        return source(d, any_shape(d), scope=scope)
    tile = d.choice(tiles)
    tile.is_seen = True
    return Part.whole(tile)


def destination(d, shape, dtype=None, scope=None, avoid=(), reuse=0.4):
    """A part to write, and whether it holds values already. Call `wrote` after."""
    if d.chance(reuse) and (part := existing(d, shape, dtype, scope, avoid, writes=True)):
        return part, True
    return Part.whole(d.allocate(shape, dtype or any_dtype(d), scope or any_scope(d))), False


def wrote(d, part):
    part.tile.is_seen = False
    if part.tile not in d.tiles:
        d.tiles.append(part.tile)


def result(d, shape, dtype, values=UNWRITTEN):
    """A new tensor with a box for each piece of work. Gives a function from indices in the box to the subscript."""
    slot = output_slot(d)
    name = d.tensor("Out", [slot.bound, *shape], dtype, values)
    return lambda *indices: f"{name}[{', '.join(map(str, (slot, *indices)))}]"


def whole(shape):
    return [f"0:{size}" for size in shape]
