"""Code that each thread runs for itself, and atomics on single elements."""

from . import operands
from .draft import Part
from .elements import axes_of, parallel, position, test, wrapped
from .operands import SMALL, UNWRITTEN


def atomic_op(d, dtype):
    return d.choice(["add", "add", "add", "max", "min"]) if dtype in ("float32", "int32") else "add"


def scatter(d):
    """Atomics on single elements, with collisions."""
    first = operands.any_source(d)
    axes, dtype, size = axes_of(first.shape), d.choice(["float32", "int32"]), d.choice(d.sizes)
    where = f"({position(d, axes)}) % {size}"
    if d.chance(0.5):
        name = d.tensor("Sum", [size], dtype, SMALL)
    else:
        target, is_defined = operands.destination(d, [size], dtype, "shared", avoid=[first.tile])
        name, where = target.at(where).removesuffix("]").split("[", 1)
        if not is_defined:
            d.emit(f"T.clear({target})")
        operands.wrote(d, target)
    with parallel(d, axes):
        d.emit(f"T.atomic_{atomic_op(d, dtype)}({name}[{where}], {wrapped(first.at(*axes))})")


def thread_code(d):
    """Each thread computes a value of its own, and passes it on through memory."""
    thread, value, counter = d.thread(), d.name("v"), d.name("c")
    tile, axes = operands.any_source(d, d.choice(["shared", "shared", None])).tile, [thread]
    element = Part.whole(tile).at(*(f"({position(d, axes)} + {counter}) % {size}" for size in tile.shape))
    d.emit(f"{value} = T.alloc_var(T.float32, {thread} % 5)")
    local = d.name("l")
    d.emit(f"{local} = T.alloc_local((4,), T.float32)")
    with d.block(f"for {counter} in T.unroll(4):"):
        d.emit(f"{local}[{counter}] = {element}")
    with d.block(f"for {counter} in range({d.choice([4, f'{thread} % 5'])}):"):
        if d.chance(0.4):
            with d.block(f"if {test(d, axes)}:"):
                d.emit(d.choice(["break", "continue"]))
        d.emit(f"{value} += {d.choice([element, f'{local}[{counter}]'])}")
    count = d.choice([d.threads, d.randint(1, d.threads)])
    kind = d.choice(["exchange", "exchange", "store", "atomic"])
    if kind == "exchange":
        shared = Part.whole(d.allocate([count], "float32", "shared"))
        with d.block(f"if {thread} < {count}:"):
            d.emit(f"{shared.at(thread)} = {value}")
        if d.chance(0.3):
            d.emit("T.sync_threads()")
        with d.block(f"if {thread} < {count}:"):
            d.emit(f"{value} = {shared.at(f'{count - 1} - {thread}')}")
        if count == d.threads:
            d.emit(f"{value} += {shared.at(f'({thread} + 33) % {count}')}")
            d.emit(f"{shared.at(thread)} = {value}")
        operands.wrote(d, shared)
    if kind == "atomic":
        d.emit(f"T.atomic_add({d.tensor('Sum', [3], 'float32', SMALL)}[{thread} % 3], {wrapped(value)})")
    else:
        slot = operands.output_slot(d)
        d.emit(f"{d.tensor('Out', [slot.bound, count], 'float32', UNWRITTEN)}[{slot}, {thread}] = {value}")


def scalar_update(d):
    """All threads change one element alike."""
    part, is_defined = operands.destination(d, [d.choice([1, 4, *d.sizes[:1]])], "float32", reuse=0.8)
    if not is_defined:
        d.emit(f"T.fill({part}, 1)")
    d.emit(f"{part.at(operands.index_below(d, part.shape[0]))} {d.choice(['=', '+='])} {operands.index(d)} + 2")
    operands.wrote(d, part)


def tickets(d):
    """Atomics whose old values choose where to write. The set of those does not depend on their order."""
    first, slot = operands.any_source(d), operands.output_slot(d)
    axes, key, ticket = axes_of(first.shape), d.name("x"), d.name("x")
    counts, taken = (d.tensor("Out", [slot.bound, 3, *rest], "int32", (0, 0)) for rest in ([], [200]))
    with parallel(d, axes):
        d.emit(f"{key} = T.cast({first.at(*axes)}, T.int32) % 3")
        d.emit(f"{ticket} = T.atomic_add({counts}[{slot}, {key}], 1, return_prev=True)")
        d.emit(f"T.atomic_add({taken}[{slot}, {key}, {ticket}], 1)")


def partial_sums(d):
    """Each thread sums the iterations that it happens to run."""
    first, total = operands.any_source(d), d.name("v")
    axes = axes_of(first.shape)
    d.emit(f"{total} = T.alloc_var(T.int32, 0)")
    with parallel(d, axes):
        d.emit(f"{total} += {wrapped(first.at(*axes))}")
    d.emit(f"T.atomic_add({d.tensor('Sum', [1], 'int32', SMALL)}[0], {total})")
