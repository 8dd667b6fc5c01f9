"""Code outside parallel loops: on the elements of fragments, and with operands of each thread's own."""

from . import operands
from .draft import Part
from .elements import test, wrapped
from .operands import SMALL


def private_fragment(d):
    """A fragment that only scalar code uses, so that each thread has its own."""
    size, thread, counter = d.choice([1, 2, 4, 6]), d.thread(), d.name("c")
    own = d.allocate([size], d.choice(["float32", "float32", "int32", "float16"]), "fragment").name
    table = d.tensor("In", [d.threads, size], "float32", SMALL)
    starts = [f"T.fill({own}, 2)", f"T.copy({table}[{operands.index_below(d, d.threads)}, 0:{size}], {own})"]
    d.emit(d.choice(starts))
    for action in d.choices(["store", "branch", "loop", "derive"], k=d.randint(1, 3)):
        element, other = (
            f"{own}[{operands.index_below(d, size) if d.chance(0.3) else d.randrange(size)}]" for _ in "ab"
        )
        if action == "store":
            d.emit(f"{element} {d.choice(['=', '+='])} {table}[{thread}, 0]")
        elif action == "branch":
            with d.block(f"if {test(d, [thread])}:"):
                d.emit(f"{element} = {other} + 1")
        elif action == "loop":
            with d.block(f"for {counter} in range({d.choice([size, f'{thread} % {size + 1}'])}):"):
                d.emit(f"{own}[{size - 1}] += {table}[{thread}, {counter}]")
        else:
            d.emit(f"{element} = {other} * 2 - {thread} % 3")
    out = operands.result(d, [size, d.threads], "float32")
    with d.block(f"for {counter} in T.unroll({size}):"):
        d.emit(f"{out(counter, thread)} = {own}[{counter}]")


def fragment_elements(d):
    """Scalar code on a fragment that stays one tile for the block."""
    part = operands.source(d, d.choice([(d.choice(d.sizes),), (4,), operands.any_shape(d)]), "float32", "fragment")
    if part.tile.is_frozen:
        return
    counter, length = d.name("c"), min(part.shape[-1], 8)

    def element(last=None):
        indices = [operands.index_below(d, size) if d.chance(0.3) else d.randrange(size) for size in part.shape]
        return part.at(*indices[:-1], last or indices[-1])

    for action in d.choices(["combine", "swap", "scan", "one thread", "each thread", "branch"], k=d.randint(1, 3)):
        if action == "combine":
            d.emit(f"{element()} {d.choice(['=', '+=', '-='])} {element()} + {operands.index(d)}")
        elif action == "swap":
            first, second, name = element(), element(), d.name("x")
            for line in (f"{name} = {first}", f"{first} = {second}", f"{second} = {name} + 1"):
                d.emit(line)
        elif action == "scan":
            with d.block(f"for {counter} in {d.choice(['range', 'T.unroll'])}(1, {length}):"):
                d.emit(f"{element(counter)} += {element(f'{counter} - 1')}")
        elif action == "branch":
            with d.block(f"if {element()} > 0:"):
                d.emit(d.choice([f"{element()} = 7", f"T.fill({part}, {element()})"]))
        else:
            thread, is_one = d.thread(), action == "one thread"
            with d.block(f"if {thread} == {d.randrange(d.threads)}:" if is_one else f"if {thread} < {part.shape[-1]}:"):
                d.emit(f"{element(None if is_one else thread)} {d.choice(['=', '+='])} {thread} % 5 + 4")
    d.emit(f"T.copy({part}, {operands.output_box(d, part.shape, 'float32')})")


def thread_operands(d):
    """Copies and fills of local arrays, whose other side differs between threads."""
    size, thread, local = d.choice([2, 3, 4, 8]), d.thread(), d.name("l")
    dtype, row = d.choice(["float32", "float16", "int32"]), d.choice([thread, f"{d.threads - 1} - {thread}"])
    d.emit(f"{local} = T.alloc_local(({size},), T.{dtype})")
    match d.weighted({"tensor": 4, "flat": 2, "tile": 2, "fill": 1}):
        case "tensor":
            table = d.tensor("In", [operands.ragged(d, d.threads, False), size], dtype, SMALL)
            d.emit(f"T.copy({table}[{row}, 0:{size}], {local})")
        case "flat":
            table, start = (
                d.tensor("In", [operands.ragged(d, d.threads * size, False)], dtype, SMALL),
                f"({row}) * {size}",
            )
            d.emit(f"T.copy({table}[{start}:{start} + {size}], {local})")
        case "tile":
            tile = d.allocate([d.choice(d.sizes), size], dtype, "shared")
            operands.load(d, tile)
            d.emit(f"T.copy({tile.name}[{thread} % {tile.shape[0]}, 0:{size}], {local})")
        case "fill":
            d.emit(f"T.fill({local}, {thread} % 7)")
    d.emit(f"{local}[{d.choice([0, f'{thread} % {size}'])}] += {wrapped(thread)}")
    if d.chance(0.5):
        d.emit(f"T.copy({local}, {operands.result(d, [d.threads, size], dtype)(thread, f'0:{size}')})")
    else:
        rows = Part.whole(d.allocate([d.threads, size], dtype, "shared"))
        d.emit(f"T.copy({local}, {rows.at(thread, f'0:{size}')})")
        operands.wrote(d, rows)


STATEMENTS = {private_fragment: 2, fragment_elements: 2, thread_operands: 1.5}
