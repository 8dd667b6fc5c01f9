"""Persistent matmuls whose blocks may pair into clusters and alternate consumers; and irregular reads and additions."""

from contextlib import nullcontext

from .reference import require

_VALUES = -2, 2


def persistent_launch(d):
    """Blocks differ in how many tiles they take, in the length of each, and in which of them they skip."""
    d.start_launch()
    d.threads, dtype = d.choice([128, 128, 256]), d.choice(["float16", "bfloat16", "float32"])
    tile_m, tile_n = d.choice([(128, 64), (128, 128), (64, 128), (128, 96)])
    tile_k, rows, columns, steps = 32 if dtype == "float32" else 64, d.randint(1, 3), d.randint(1, 3), d.randint(1, 4)
    m, n, k = (
        count * size - d.choice([0, 0, 8, 24, 3])
        for count, size in ((rows, tile_m), (columns, tile_n), (steps, tile_k))
    )
    transposed, workers, stages = (
        (d.chance(0.4), d.chance(0.6)),
        d.choice([1, 2, 2, 2, 3, 4, 4]),
        d.choice([2, 3, 5, 5]),
    )
    d.tf32, d.roughness = True, 0
    a = d.tensor("In", (k, m) if transposed[0] else (m, k), dtype, _VALUES)
    b = d.tensor("In", (n, k) if transposed[1] else (k, n), dtype, _VALUES)
    with d.block(f"with T.Kernel({_maybe_scalar(d, workers)}, threads={d.threads}) as worker:"):
        d.emit(f"a = T.alloc_shared({(tile_k, tile_m) if transposed[0] else (tile_m, tile_k)}, T.{dtype})")
        d.emit(f"b = T.alloc_shared({(tile_n, tile_k) if transposed[1] else (tile_k, tile_n)}, T.{dtype})")
        d.emit(f"c = T.alloc_fragment({(tile_m, tile_n)}, T.float32)")
        if carries := d.chance(0.1):
            d.emit("T.clear(c)")
        with d.block(f"for number in range(worker, {_maybe_scalar(d, rows * columns)}, {_maybe_scalar(d, workers)}):"):
            row, column = d.choice(
                [(f"number % {rows}", f"number // {rows}"), (f"number // {columns}", f"number % {columns}")]
            )
            d.emit(f"top = {row} * {tile_m}")
            shifts = d.chance(0.2) and d.tensor("Table", (9,), d.choice(["int32", "int64"]), (-9, 9))
            d.emit(f"source = top + {shifts}[number]" if shifts else "source = top")
            d.emit(f"left = {column} * {tile_n}")
            if not carries:
                d.emit("T.clear(c)")
            if is_ragged := d.chance(0.25):
                d.emit(f"end = {d.tensor('Table', (rows * columns,), 'int32', (0, k + 8))}[number]")
            first, last = (
                d.choice(["0", "0", "number % 2"]),
                d.choice([str(steps)] * 2 + [f"{steps} - number // 2 % 3", f"{steps} - number % 2"]),
            )
            with d.block(f"for step in T.Pipelined({first}, {last}, num_stages={stages}):"):
                depth = f"step * {tile_k}"
                with d.block("if (number + step) % 3 != 1:") if d.chance(0.15) else nullcontext():
                    of_a, of_b = (depth, "source"), (depth, "left")
                    if is_ragged:
                        of_a, of_b = (
                            (f"{depth}:end", f"source:source + {tile_m}"),
                            (f"{depth}:end", f"left:left + {tile_n}"),
                        )
                    d.emit(f"T.copy({a}[{', '.join(of_a if transposed[0] else of_a[::-1])}], a)")
                    d.emit(f"T.copy({b}[{', '.join(of_b[::-1] if transposed[1] else of_b)}], b)")
                    d.emit(f"T.gemm(a, b, c, transpose_A={transposed[0]}, transpose_B={transposed[1]})")
            for epilogue in d.sample(_EPILOGUES, d.randint(1, 2)):
                d.kinds.add(epilogue.__name__)
                epilogue(d, (m, n), (tile_m, tile_n), workers)


def _maybe_scalar(d, value):
    return d.scalar(value) if d.chance(0.5) else value


def _output(d, shape, dtypes=("float16", "float32")):
    return d.tensor("Out", shape, d.choice(dtypes), _VALUES)


def stored_tile(d, shape, tile, workers):
    d.emit(f"T.copy(c, {_output(d, shape)}[top, left])")


def overwritten_tile(d, shape, tile, workers):
    """Each block's last tile wins, which shows the order of its epilogues."""
    d.emit(f"T.copy(c, {_output(d, (workers, *tile))}[worker, 0, 0])")


def placed_tile(d, shape, tile, workers):
    """Memory says where it goes, so a block's tiles overlap anyhow. Each plane is written by a copy of its own."""
    rows, planes, dtype = tile[0], d.randint(1, 2), d.choice(["int32", "int64"])
    out = _output(d, (workers, planes, 2 * rows, shape[1]))
    d.emit(f"begin = {d.tensor('Table', (9,), dtype, (-8, rows + 16))}[number]")
    d.emit(f"stop = begin + {d.tensor('Table', (9,), dtype, (rows - 20, rows + 30))}[number]")
    for plane in (*range(planes), *[0] * d.chance(0.2)):
        place = d.choice(["begin, left", f"begin:stop, left:left + {tile[1]}"])
        d.emit(f"T.copy(c, {out}[worker, {plane}, {place}])")
        with d.block(f"for i, j in T.Parallel{tile}:"):
            d.emit("c[i, j] = -c[i, j]")


def added_tile(d, shape, tile, workers):
    d.emit(f"T.atomic_add({_output(d, (tile[0], shape[1]), ['float32'])}[0, left], c)")


def tile_through_shared(d, shape, tile, workers):
    d.emit(f"held = T.alloc_shared({(tile[0], 16)}, T.float32)")
    with d.block(f"for i, j in T.Parallel({tile[0]}, 16):"):
        d.emit("held[i, j] = c[i, j]")
    with d.block(f"for i, j in T.Parallel({tile[0]}, 16):"):
        d.emit(f"{_output(d, shape)}[top + i, left + j] = held[{tile[0] - 1} - i, j]")


def neighbours_of_tile(d, shape, tile, workers):
    with d.block(f"for i, j in T.Parallel{tile}:"):
        d.emit(f"{_output(d, shape)}[top + i, left + j] = c[i, j] - {_neighbour(d, 'c', tile)}")


_EPILOGUES = *[stored_tile, placed_tile] * 2, overwritten_tile, added_tile, neighbours_of_tile, tile_through_shared


def _neighbour(d, name, shape):
    distance, (rows, columns) = d.choice([1, 1, 2, 3, 8]), shape
    return d.choice(
        [
            f"{name}[i, (j + {distance}) % {columns}]",
            f"{name}[i, T.max(j - {distance}, 0)]",
            f"T.if_then_else(j + {distance} < {columns}, {name}[i, j + {distance}], 0)",
            f"{name}[(i + {distance}) % {rows}, j]",
            f"{name}[i, j // 2 * 2 + 1 - j % 2]",
            f"{name}[i, {columns - 1} - j]",
        ]
    )


def irregular_launch(d):
    """A pipelined loop that loads fragments, shifted rows and strided vectors, and adds to rows that a table names."""
    d.start_launch()
    d.threads, dtype = d.choice([32, 64, 128, 256]), d.choice(["float16", "bfloat16", "float32", "int8"])
    shape = rows, columns = d.choice([4, 8, 16, 32]), d.choice([16, 32, 64, 128, 48])
    steps, width, shift = d.randint(1, 4), columns + d.choice([0, 0, 8, 3, -5]), d.choice([0, 0, 1, 5, -2])
    require(rows * columns <= 64 * d.threads, "too large")
    source, gates = (
        d.tensor("In", (2, steps * rows - d.randint(0, 1), width), dtype, _VALUES),
        d.tensor("In", (steps * rows, 3), d.choice([dtype, "float32"]), _VALUES),
    )
    table, out = (
        d.tensor("Table", (2, steps * rows), "int32", (-1, 9)),
        _output(d, (9, width), ["float16", "bfloat16", "float32"]),
    )
    with d.block(f"with T.Kernel(2, threads={d.threads}) as block:"):
        d.emit(f"x = T.alloc_{d.choice(['shared', 'fragment', 'fragment'])}({shape}, T.{d.choice([dtype, 'float32'])})")
        d.emit(f"g = T.alloc_{d.choice(['shared', 'fragment'])}(({rows},), T.float32)")
        with d.block(f"for step in T.Pipelined({_maybe_scalar(d, steps)}, num_stages={d.randint(2, 3)}):"):
            d.emit(f"T.copy({gates}[step * {rows}:step * {rows} + {rows}, block], g)")
            if d.chance(0.6):
                start = _maybe_scalar(d, shift) if shift >= 0 else d.scalar(shift)
                d.emit(f"T.copy({source}[block, step * {rows}, {start}], x)")
            else:
                row = d.choice([f"step * {rows} + i", f"{table}[1 - block, step * {rows} + i]"])
                with d.block(f"for i, j in T.Parallel{shape}:"):
                    d.emit(f"x[i, j] = {source}[block, {row}, j + {d.scalar(shift)}]")
            with d.block(f"for i, j in T.Parallel{shape}:"):
                value = d.choice(["x[i, j]", _neighbour(d, "x", shape)])
                d.emit(f"T.atomic_add({out}[{table}[block, step * {rows} + i], j], {value} + g[i])")
