"""Control flow, and the loops that real kernels are made of."""

from contextlib import contextmanager

from . import elements, operands, statements
from .draft import Index, Part
from .statements import multiply, operand, sum_dtype


def sequence(d, count):
    for _ in range(count):
        nests = d.depth < 5
        d.weighted({statements.simple: 20, loop: 5 * nests, branch: 2 * nests, matmul: nests, leave: 2 * d.can_leave})(
            d
        )


def extras(d, probability):
    while d.chance(probability):
        sequence(d, 1)


@contextmanager
def scope(d, header, **state):
    outer = list(d.tiles)
    with d.block(header, **state):
        yield
        statements.flush(d, outer)


def branch(d):
    with scope(d, f"if {operands.condition(d)}:"):
        sequence(d, d.randint(1, 2))
    if d.chance(0.4):
        with scope(d, "else:"):
            sequence(d, 1)


def leave(d):
    with d.block(f"if {operands.condition(d)}:"):
        d.emit(d.choice(["break", "continue"]))


@contextmanager
def turns(d, pipelined=0.7, least=0):
    """Opens a loop, and gives its counter and the counter's first value."""
    trips = max(least, d.choice([0, 1, 2, 2, 3, 3, 4, 5, 7] if len(d.counters) == 0 else [0, 1, 2, 3]))
    name, start, other = d.name("k"), d.choice([0, 0, 0, 0, 1, 2]), operands.index(d)
    stops = {start + trips: 4, f"T.min({other} + {start + max(least, trips - 2)}, {start + trips})": 2}
    stop = d.scalar(start + trips) if d.chance(0.3) else d.weighted(stops)
    counter, stages = Index(name, start + max(trips, 1)), d.stages
    if d.chance(pipelined):
        stages = d.choice([1, 1, 1, 2, 3] if d.is_thin else [0, 1, 1, 2, 2, 2, 2, 3, 3, 4])
        header = f"for {name} in T.Pipelined({f'{start}, ' * bool(start)}{stop}, num_stages={stages}):"
    elif d.chance(0.45):
        if d.chance(0.6):
            d.emit(f"{(upcoming := d.name('v'))} = T.alloc_var(T.int32, {start})")
        else:
            cell = d.allocate([d.choice([1, 40])], "int32", operands.any_scope(d)).name
            d.emit(f"T.fill({cell}, {start})")
            upcoming = f"{cell}[0]"
        header = f"while {upcoming} < {stop}:"
    elif d.chance(0.3):
        header, start = f"for {name} in range({stop} - 1, {start - 1}, -{d.randint(1, 2)}):", f"{stop} - 1"
    else:
        header = f"for {name} in {d.choice(['range', 'range', 'T.unroll'])}({start}, {stop}, {d.choice([1, 1, 2])}):"
    with scope(d, header, stages=stages, can_leave=True):
        if header.startswith("while"):
            d.emit(f"{name} = {upcoming}")
            d.emit(f"{upcoming} += 1")
        d.indices.append(counter)
        d.counters.append(counter)
        if d.chance(0.15):
            statements.new_index(d)
        yield counter, start


def loop(d):
    if not d.tiles or d.chance(0.3):
        statements.fill(d)
    with turns(d):
        if d.chance(0.7):
            operands.loaded(d, operands.any_shape(d), d.operand_dtype, "shared")
        sequence(d, d.randint(1, 3))


def stream(d):
    """Tiles pass through a pipeline with no product, in shapes that take several TMA boxes."""
    shapes = [(512, 16), (264, 8), (320, 32), (8, 512), (3, 320), (1024,), (384,), (2, 8, 64), (4, 3, 32), (16, 96)]
    shape, dtype = d.choice(shapes) if d.chance(0.6) else operands.any_shape(d), operands.any_dtype(d)
    d.sizes[1:] = shape[-1], shape[0]
    d.sizes = [min(size, 64) for size in d.sizes]
    total, axes = accumulator(d, shape), elements.axes_of(shape)
    d.tiles.append(total.tile)
    with turns(d, 1):
        part = operands.loaded(d, shape, dtype, "shared")
        for action in d.choices(["add", "add", "store", "leave", "refill", "other"], k=d.randint(1, 4)):
            if action == "add":
                with elements.parallel(d, axes):
                    d.emit(f"{total.at(*axes)} += {part.at(*axes)}")
            elif action == "store":
                statements.store(d, part, "copy")
            else:
                {"leave": leave, "refill": statements.refill, "other": statements.simple}[action](d)
    operands.wrote(d, total)


def accumulator(d, shape, value=0):
    part = Part.whole(d.allocate(shape, sum_dtype(d), "fragment"))
    if value is not None:
        d.emit(f"T.fill({part}, {value})")
    return part


@contextmanager
def maybe_branch(d, probability):
    if d.chance(probability):
        with scope(d, f"if {operands.condition(d)}:"):
            yield
    else:
        yield


def matmul(d):
    rows, columns, depth = d.rows, d.choice(d.sizes), d.choice(d.sizes[1:])
    clears_first, busy = d.chance(0.2), d.choice([0, 0.15, 0.35])
    results = [accumulator(d, (rows, columns), None if clears_first else 0) for _ in range(d.choice([1, 1, 1, 2]))]
    if not clears_first:
        d.tiles += [c.tile for c in results]
    for _ in range(1 if clears_first else d.weighted({1: 6, 2: 1})):
        with turns(d, 0.92, least=clears_first) as (counter, first), maybe_branch(d, 0.1 * (not clears_first)):
            transpose_a, _ = statements.transposes(d)
            avoid = [c.tile for c in results]
            if d.chance(0.25):
                a, transpose_a = elements.unpack(d, (rows, depth), d.choice(["fragment"] * 3 + ["shared"])), False
            else:
                a = operand(d, (rows, depth), transpose_a, "fragment" if d.chance(0.15) else "shared", avoid, 0.1)
            for position, c in enumerate(results * d.weighted({1: 6, 2: 1})):
                _, transpose_b = statements.transposes(d)
                b = operand(d, (depth, columns), transpose_b, avoid=avoid, reuse=0.1)
                extras(d, busy)
                if d.chance(0.05):
                    leave(d)
                clear = f"{counter} == {first}" if clears_first and position < len(results) else None
                multiply(d, a, b, c, transpose_a, transpose_b, clear)
                c.tile.is_seen = True
            extras(d, busy)
    for c in results:
        operands.wrote(d, c)


def mask(d, step, columns):
    """Which keys a row sees, as causal, ragged and windowed attention have it."""
    key, row = f"{step} * {columns} + j", f"{d.choice(d.indices[:2])} * {d.rows} + i"
    length = d.randint(1, step.bound * columns)
    length = d.scalar(length) if d.chance(0.5) else length
    shift = d.choice([0, columns, 2 * columns + 5, d.rows])
    forms = [
        f"{key} <= {row} + {shift}",
        f"{key} < {length}",
        f"{key} <= T.min({row} + {shift}, {length} - 1)",
        f"{key} <= {row} + {shift} and {key} < {length}",
        f"{key} <= {row} + {shift} and {key} > {row} - {d.randint(1, 3 * columns)}",
        f"{key} >= {row} - {shift}",
        f"not ({key} >= {length} or {row} + {shift} < {key})",
    ]
    return d.choice(forms)


def attention(d):
    """Online softmax, with a ramp for the exponential so that every value is an integer."""
    rows, columns, depth, width = d.rows, d.choice(d.sizes), d.choice(d.sizes[1:]), d.choice(d.sizes[1:])
    busy, lowest = d.choice([0, 0, 0, 0.15]), "-T.infinity(T.float32)" if sum_dtype(d) == "float32" else "-1000"
    q = operand(d, (rows, depth), False, d.choice(["shared", "shared", "fragment"]), reuse=0)
    out, top, total = accumulator(d, (rows, width)), accumulator(d, (rows,), -100), accumulator(d, (rows,))
    scores, shrink, part = (accumulator(d, shape, None) for shape in ((rows, columns), (rows,), (rows,)))
    i, j = both = elements.axes_of((rows, columns))
    with turns(d, 0.95) as (step, _), maybe_branch(d, 0.06):
        transpose_k, transpose_v = d.chance(0.85), statements.transposes(d)[1] and d.chance(0.7)
        k = operand(d, (depth, columns), transpose_k, reuse=0.03)
        v = operand(d, (columns, width), transpose_v, reuse=0) if d.chance(0.4) else None
        style = d.choice(["before", "after", "after", "branch", "none"])
        if style == "before":
            with elements.parallel(d, both):
                d.emit(f"{scores.at(i, j)} = T.if_then_else({mask(d, step, columns)}, 0, {lowest})")
        multiply(d, q, k, scores, False, transpose_k, None if style == "before" else "True")
        d.tiles.remove(scores.tile)
        extras(d, busy)
        if style == "after":
            with elements.parallel(d, both):
                d.emit(f"{scores.at(i, j)} = T.if_then_else({mask(d, step, columns)}, {scores.at(i, j)}, {lowest})")
        elif style == "branch":
            with elements.parallel(d, both), d.block(f"if not ({mask(d, step, columns)}):"):
                d.emit(f"{scores.at(i, j)} = {lowest}")
        d.emit(f"T.copy({top}, {shrink})")
        d.emit(f"T.reduce_max({scores}, {top}, dim=1, clear=False)")
        with elements.parallel(d, [i]):
            d.emit(f"{shrink.at(i)} = T.if_then_else({shrink.at(i)} < {top.at(i)}, -1, 1)")
        with elements.parallel(d, both):
            d.emit(f"{scores.at(i, j)} = T.max({scores.at(i, j)} - {top.at(i)} + 60, 0)")
        d.emit(f"T.reduce_sum({scores}, {part}, dim=1)")
        with elements.parallel(d, [i]):
            d.emit(f"{total.at(i)} = {total.at(i)} * {shrink.at(i)} + {part.at(i)}")
        weights = statements.narrowed(d, scores, "fragment" if d.chance(0.85) else "shared")
        extras(d, busy)
        with elements.parallel(d, elements.axes_of(out.shape)):
            d.emit(f"{out.at(i, j)} *= {shrink.at(i)}")
        multiply(d, weights, v or operand(d, (columns, width), transpose_v, reuse=0.03), out, False, transpose_v)
        out.tile.is_seen = True
        extras(d, busy)
    with elements.parallel(d, elements.axes_of(out.shape)):
        d.emit(f"{out.at(i, j)} += {total.at(i)} - {top.at(i)}")
    operands.wrote(d, out)


def chained(d):
    """Several products a turn, feeding one another within the turn and from one turn to the next."""
    rows, columns, depth = d.rows, d.choice(d.sizes), d.choice(d.sizes[1:])
    kept = operand(d, (rows, depth), False, d.choice(["shared", "shared", "fragment"]), reuse=0)
    outs = out, *_ = [accumulator(d, (rows, depth)) for _ in range(d.choice([1, 1, 1, 2]))]
    d.tiles += [target.tile for target in outs]
    busy = d.choice([0, 0, 0.2])
    with turns(d, 0.95) as (step, _):
        b = operand(d, (depth, columns), True, reuse=0)
        early = operand(d, (columns, depth), False, reuse=0) if d.chance(0.3) else None
        scores = accumulator(d, (rows, columns), None)
        multiply(d, kept, b, scores, False, True, "True")
        if d.chance(0.4):
            other = accumulator(d, (rows, columns), None)
            multiply(d, kept, operand(d, (depth, columns), True, reuse=0.3), other, False, True, "True")
            with elements.parallel(d, elements.axes_of(scores.shape)):
                d.emit(f"{scores.at('i', 'j')} += T.if_then_else({mask(d, step, columns)}, {other.at('i', 'j')}, 0)")
            other.tile.is_seen = True
        extras(d, busy)
        weights = statements.narrowed(d, scores, d.choice(["fragment", "fragment", "fragment", "shared"]))
        for target in outs:
            reused = b if d.chance(0.25) else None
            multiply(d, weights, early or reused or operand(d, (columns, depth), False, reuse=0.1), target)
        if d.chance(0.25):
            gradient = accumulator(d, (columns, depth), None)
            multiply(d, statements.narrowed(d, scores, "shared"), kept, gradient, True, False, "True")
            statements.store(d, gradient, d.choice(["atomic", None]))
        if d.chance(0.1):  # the next turn's first product needs this turn's last
            with elements.parallel(d, elements.axes_of(out.shape)):
                d.emit(f"{kept.at('i', 'j')} = {elements.wrapped(out.at('i', 'j'))}")
        extras(d, busy)
    operands.wrote(d, out)
