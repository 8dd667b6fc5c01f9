"""Mistakes that users make, and that the compiler must refuse. Every line of one has a name with the prefix `bad`.

Each planter gives the reason that the reference will find.
"""

from contextlib import ExitStack, nullcontext

from . import kernels, operands, roles, statements
from .reference import require


def plant(d, planter):
    """After legal work, and perhaps in a role or a loop."""
    kernels.extras(d, 0.3)
    statements.flush(d)
    with ExitStack() as around:
        if d.workers:
            members = d.choice(d.workers)
            if d.theme == "barriers":
                d.emit(f"{(barrier := d.name('full'))} = T.alloc_barrier([{len(members)}])")
            around.enter_context(roles.role(d, *roles.headers(d, [members], may_be_apart=True), members))
            if d.theme == "barriers":
                d.emit(f"T.barrier_arrive({barrier}[0])")
                d.emit(f"T.barrier_wait({barrier}[0], 0)")
            statements.load(d)
        if d.chance(0.2):
            around.enter_context(d.block(f"for {d.name('c')} in range(2):"))
        d.kinds = {planter.__name__}
        d.fault = planter(d, d.choice([size for size in (8, 32, 48, 64, 128) if size <= max(d.threads, 32)]))


def data(d, *shape):
    return d.tensor("BadIn", shape, "float32", (-50, 50))


def output(d, *shape):
    """A function from indices to a subscript in this block's own part of a tensor."""
    name = d.tensor("BadOut", [d.owner.bound, *shape], "float32", operands.SMALL)
    return lambda *indices: f"{name}[{', '.join(map(str, (d.owner, *indices)))}]"


def tile(d, size, scope=None, is_loaded=True):
    name = d.allocate([size], "float32", scope or operands.any_scope(d), "bad").name
    if is_loaded:
        d.emit(f"T.copy({data(d, size)}, {name})")
    return name


def show(d, name, size):
    d.emit(f"T.copy({name}, {output(d, size)(f'0:{size}')})")


def lines(d, header, *body):
    with d.block(header) if header else nullcontext():
        for line in body:
            d.emit(line)


def racing_iterations(d, size):
    r, x, out = tile(d, size), tile(d, size), output(d, size)
    bodies = [
        [f"{r}[i] = {r}[(i + 1) % {size}]"],
        [f"{r}[i // 2] = {x}[i]"],
        [f"{out('i % 4')} = {x}[i]"],
        [f"{r}[i] = {x}[i]", f"{out('i')} = {r}[{size - 1} - i]"],
        [f"{r}[0] += {x}[i]", f"{out('i')} = {r}[0]"],
        [f"{r}[i % 2] = {x}[i] - {r}[i % 2]"],
        [f"{r}[i % 2] += {x}[i]", f"{r}[i % 2] = T.max({r}[i % 2], {x}[i])"],
    ]
    lines(d, f"for i in T.Parallel({size}):", *d.choice(bodies))
    show(d, r, size)
    return "a race among iterations"


def racing_threads(d, size):
    thread, values, kind = d.thread(), data(d, d.threads), d.choice(["halves", "one", "exchange", "fragment", "tensor"])
    r = tile(d, size, "fragment" if kind == "fragment" else "shared")
    if kind == "exchange":
        read = f"{output(d, size)(thread)} = {r}[{size - 2} - {thread}]"
        lines(d, f"if {thread} < {size - 1}:", f"{r}[{thread}] = {values}[{thread}]", read)
    else:
        places = {"halves": f"{r}[{thread} // 2 % {size}]", "tensor": output(d, 4)(f"{thread} % 4")}
        d.emit(f"{places.get(kind, f'{r}[0]')} = {values}[{thread}]")
    show(d, r, size)
    return "a race among threads"


def racing_blocks(d, size):
    require(d.owner.bound > 1, "one block")
    values, out = data(d, d.owner.bound, size), d.tensor("BadOut", [(d.owner.bound + 1) * size], "float32", (1, 9))
    own, loop = f"{values}[{d.owner}, i]", f"for i in T.Parallel({size}):"
    match d.choice(["store", "add", "neighbour", "copy", "overlap", "scalar"]):
        case "store":
            lines(d, loop, f"{out}[i] = {own}")
        case "add":
            lines(d, loop, f"{out}[i] += {own}")
        case "neighbour":
            lines(d, loop, f"{out}[{d.owner} * {size} + i] = {out}[({d.owner} + 1) * {size} + i] + {own}")
        case "scalar":
            d.emit(f"{out}[0] = {d.owner}")
        case kind:
            held = tile(d, size, is_loaded=False)
            d.emit(f"T.copy({values}[{d.owner}, 0], {held})" if kind == "copy" else f"T.fill({held}, {d.owner})")
            d.emit(f"T.copy({held}, {out}[{0 if kind == 'copy' else f'{d.owner} * {size - 2}'}])")
    return "a race among blocks"


def leaking_variable(d, size):
    name, x, out = d.name("bad"), tile(d, size), output(d, size)
    d.emit(f"{name} = T.alloc_var(T.float32, 0)")
    with d.block(f"for i in T.Parallel({size}):"):
        match d.choice(["branch", "previous", "running", "loop"]):
            case "branch":
                lines(d, f"if {x}[i] > 0:", f"{name} = {x}[i]")
            case "previous":
                lines(d, None, f"{out('i')} = {name}", f"{name} = {x}[i]")
                return "a variable that leaks"
            case "running":
                d.emit(f"{name} += {x}[i]")
            case "loop":
                lines(d, f"for {d.name('c')} in range(i % 2):", f"{name} = {x}[i]")
        d.emit(f"{out('i')} = {name}")
    return "a variable that leaks"


def unwritten_read(d, size):
    r = tile(d, size, is_loaded=False)
    match d.choice(["copy", "add", "reduce", "half", "product", "local", "passed on"]):
        case "add":
            x = tile(d, size)
            lines(d, f"for i in T.Parallel({size}):", f"{r}[i] += {x}[i]")
        case "reduce":
            d.emit(f"T.copy({data(d, size, 8)}, {(x := d.allocate([size, 8], 'float32', 'fragment', 'bad').name)})")
            d.emit(f"T.reduce_{d.choice(['sum', 'max'])}({x}, {r}, dim=1, clear=False)")
        case "half":
            d.emit(f"T.fill({r}[0:{size // 2}], 1)")
        case "product":
            a, c = (
                d.allocate([64, 64], *kind, "bad").name for kind in (("float16", "shared"), ("float32", "fragment"))
            )
            lines(
                d, None, f"T.fill({a}, 1)", f"T.gemm({a}, {a}, {c})", f"T.reduce_sum({c}[0:{size}, 0:64], {r}, dim=1)"
            )
        case "local":
            d.emit(f"{(own := d.name('bad'))} = T.alloc_local((2,), T.float32)")
            lines(d, None, f"{own}[0] += 1", f"T.fill({r}, 1)", f"{output(d, d.threads)(d.thread())} = {own}[0]")
        case "passed on":
            d.emit(f"T.copy({tile(d, size, is_loaded=False)}, {r})")
    out = d.tensor("BadOut", [d.owner.bound, size], "float32", operands.SMALL, is_static=True)  # so all of it arrives
    d.emit(f"T.copy({r}, {out}[{d.owner}, 0:{size}])")
    return "a read of what nothing wrote"


def operands_of_one_thread(d, size):
    thread, values, out, r = d.thread(), data(d, d.threads, size), output(d, d.threads, size), tile(d, size)
    match d.choice(["copy", "run-time copy", "atomic", "fill", "run-time fill", "transpose", "scan", "loop"]):
        case "copy":
            d.emit(f"T.copy({values}[{thread}, 0], {r})")
        case "run-time copy":
            end = d.scalar(size)
            d.emit(f"T.copy({values}[{thread}, 0:{end}], {out(thread, f'0:{end}')})")
        case "atomic":
            d.emit(f"T.atomic_add({out(0, f'0:{size}')}, {values}[{thread}, 0:{size}])")
        case "fill":
            d.emit(f"T.fill({r}, {thread})")
        case "run-time fill":
            d.emit(f"T.fill({out(thread, f'0:{d.scalar(size)}')}, 1)")
        case "transpose":
            square = d.allocate([size, 2], "float32", "shared", "bad").name
            lines(
                d, None, f"T.transpose({values}[{thread}:{thread} + 2, 0:{size}], {square})", f"{r}[0] = {square}[0, 0]"
            )
        case "scan":
            d.emit(f"T.cummax({r}[{thread} % 4:{thread} % 4 + 4], dim=0)")
        case "loop":
            lines(d, f"for i in T.Parallel({size}):", f"{out(thread, 'i')} = {r}[i]")
    show(d, r, size)
    return "operands that differ between threads"


def atomic_of_unclear_owner(d, size):
    d.emit(f"{output(d, d.threads)(d.thread())} = 1")
    d.emit(f"T.atomic_add({output(d, 1)(0)}, {d.choice([data(d, size), tile(d, size, 'shared')])}[1])")
    return "an atomic that may be the block's or each thread's"


def index_from_the_end(d, size):
    values = d.choice([data(d, size), tile(d, size)])
    lines(d, f"for i in T.Parallel({size}):", f"{output(d, size)('i')} = {values}[-1 - i]")
    return "a run-time index from the end"


PLANTERS = [racing_iterations, racing_threads, racing_blocks, unwritten_read, operands_of_one_thread] * 2
PLANTERS += [leaking_variable, leaking_variable, atomic_of_unclear_owner, index_from_the_end, racing_iterations]
