"""What lies past a tensor's edges: indices below 0, and padding that meets a maximum."""

from contextlib import nullcontext

from . import operands
from .draft import Index, Part
from .elements import axes_of, parallel
from .operands import whole

NONZERO = (1, 9)


def shifted_index(d):
    """`X[row - 1]` is out of range at row 0, also where a size of 1 leaves no other row."""
    rows, columns = d.choice([1, 1, 1, 2, 3]), d.choice([4, *d.sizes[1:]])
    kind = d.weighted({"parallel": 3, "serial": 2, "outer": 4, "folded": 3, "literal": 1})
    row = {"parallel": Index("i", rows), "serial": Index(d.name("c"), rows)}.get(kind) or d.choice(d.indices)
    if kind == "folded":
        row = Index(d.choice([f"{row} % 1", f"{row} // {row.bound}", f"{row} * 0", f"({row} - {row})"]), 1)
    size, j = row.bound + d.choice([0, 0, 2]), Index("j", columns)
    before = f"-{d.randint(1, size)}" if kind == "literal" else f"{row} - {d.choice([1, 1, 1, 2])}"
    dtype, own = d.choice(["float32", "float16", "int32"]), row if kind in ("parallel", "serial") else 0
    table, out = d.tensor("In", [size, columns], dtype, NONZERO), operands.result(d, [max(size, rows), columns], dtype)
    action = d.weighted({"load": 4, "store": 2, "atomic": dtype != "float16", "copy": 3 * (kind != "parallel")})
    with d.block(f"for {row} in range({rows}):") if kind == "serial" else nullcontext():
        if action == "copy":
            tile = d.allocate([columns], dtype, operands.any_scope(d)).name
            d.emit(f"T.copy({table}[{before}, {d.choice(['0', f'0:{columns}'])}], {tile})")
            d.emit(f"T.copy({tile}, {out(d.choice([own, own, before]), f'0:{columns}')})")
            return
        with parallel(d, [row, j] if kind == "parallel" else [j]):
            if d.chance(0.25):
                d.emit(f"{(name := d.name('x'))} = {before}")
                before = name
            lines = {
                "load": f"{out(own, j)} = {table}[{row}, j] - {table}[{before}, j]",
                "store": f"{out(before, j)} = {table}[{row}, j]",
                "atomic": f"T.atomic_add({out(before, j)}, {table}[{row}, j])",
            }
            d.emit(lines[action])


def short_box(d, shape, dtype, values, step, axes):
    """Box `step` along the last axis of a tensor, whose edges or run-time ends cut it short on some of `axes`."""
    sizes, starts = [*shape[:-1], shape[-1] * step.bound], [*["0"] * (len(shape) - 1), f"{step} * {shape[-1]}"]
    spans = [f"{start}:{start} + {extent}" for start, extent in zip(starts, shape, strict=True)]
    is_masked = False
    for axis in sorted({d.choice(axes), d.choice(axes)}):
        end = max(sizes[axis] - d.choice([1, 8, 16, d.randint(1, shape[axis] + 1)]), 1)
        if d.chance(0.3):
            spans[axis], is_masked = f"{starts[axis]}:{d.scalar(end)}", True
        else:
            sizes[axis] = end
    name = d.tensor("In", sizes, dtype, values)
    return name, starts, f"{name}[{', '.join(spans if is_masked or d.chance(0.5) else starts)}]"


def padded_extreme(d):
    """All values lie on the losing side of 0, so that padding would win."""
    op, dtype = d.choice(["max", "max", "min"]), d.weighted({"float32": 5, "float16": 3, "bfloat16": 1, "int32": 2})
    shape = [max(size, 2) for size in (d.choice([4, d.rows]), d.choice(d.sizes))][d.chance(0.15) :]
    uses = {"reduce": 6, "twice": 2 * (len(shape) == 2), "scan": 2 * (op == "max"), "atomic": 2, "running": 4}
    use, axes, dim = d.weighted(uses), axes_of(shape), d.randrange(len(shape))
    steps = d.choice([1, 1, 2, 3]) if use in ("reduce", "atomic", "running") else 1
    step = Index(d.name("k") if steps > 1 else "0", steps)
    values, worst = ((-90, -1), -100) if op == "max" else ((1, 90), 100)
    name, starts, box = short_box(d, shape, dtype, values, step, [dim] if use == "scan" else [0, dim, len(shape) - 1])
    kept = axes if use in ("scan", "atomic") or (use == "running" and d.chance(0.3)) else axes[:dim] + axes[dim + 1 :]
    result_shape, wide = [axis.bound for axis in kept] or [1], "int32" if dtype == "int32" else "float32"
    out = operands.result(d, result_shape, wide, (worst, worst))
    best = None if use == "atomic" else Part.whole(d.allocate(result_shape, wide, operands.any_scope(d)))
    keeps = use == "running" or (use == "reduce" and (steps > 1 or d.chance(0.3)))
    if keeps:
        d.emit(f"T.fill({best}, {worst})")
    header = d.choice([f"for {step} in range({steps}):", f"for {step} in T.Pipelined({steps}, num_stages=2):"])
    with d.block(header, stages=2) if steps > 1 else nullcontext():
        if use == "running" and d.chance(0.25):
            element = f"{name}[{', '.join(f'{start} + {axis}' for start, axis in zip(starts, axes, strict=True))}]"
        else:
            tile = passed_on(d, box, shape, dtype, wide)
            element = tile.at(*axes)
        if use in ("reduce", "twice"):
            d.emit(f"T.reduce_{op}({tile}, {best}, dim={dim}{', clear=False' * keeps})")
        elif use == "scan":
            d.emit(f"T.cummax({tile}, {best}, dim={dim}, reverse={d.chance(0.3)})")
        elif use == "atomic" and d.chance(0.5):
            d.emit(f"T.atomic_{op}({out(*whole(shape))}, {tile})")
        else:
            with parallel(d, axes):
                top = best and best.at(*kept or "0")
                d.emit(f"{top} = T.{op}({top}, {element})" if best else f"T.atomic_{op}({out(*axes)}, {element})")
    if best:
        d.emit(f"T.copy({best}, {out(*whole(result_shape))})")
    if use == "twice":
        d.emit(f"T.reduce_{op}({best}, {(last := d.allocate([1], wide, 'fragment').name)}, dim=0)")
        d.emit(f"{operands.result(d, [1], wide)(0)} = {last}[0]")


def passed_on(d, box, shape, dtype, wide):
    """A tile with the box in it, perhaps after further copies, and perhaps changed so that its padding is data."""
    tile = Part.whole(d.allocate(shape, dtype, operands.any_scope(d)))
    d.emit(f"T.copy({box}, {tile})")
    while d.chance(0.3):
        earlier, tile = tile, Part.whole(d.allocate(shape, d.choice([dtype, wide]), operands.any_scope(d)))
        d.emit(f"T.copy({earlier}, {tile})")
    if d.chance(0.2):
        with d.block(f"if {operands.condition(d)}:") if d.chance(0.4) else nullcontext():
            axes = axes_of(shape)
            with parallel(d, axes):
                d.emit(f"{tile.at(*axes)} = {tile.at(*axes)} * 2")
    return tile


STATEMENTS = {shifted_index: 2, padded_extreme: 3}
