"""Side effects that show who ran a statement, and how often."""

from contextlib import nullcontext

from . import operands
from .draft import Part
from .elements import axes_of, parallel, test, wrapped
from .operands import SMALL


def block_atomic(d):
    """A value that is the same in all threads is added once if it is the block's, and by each thread if a literal."""
    dtype = d.choice(["float32", "int32"])
    match kind := d.weighted({"sum": 4, "tile": 3, "tensor": 2, "literal": 2}):
        case "sum":
            line, total = operands.source(d, [d.choice(d.sizes)], dtype), d.allocate([1], dtype, "fragment").name
            d.emit(f"T.reduce_sum({line}, {total}, dim={len(line.extents) - 1})")
            value = d.choice([f"{total}[0]", f"{total}[0] * 2 + 1"])
        case "tile":
            part = operands.any_source(d)
            value = f"{wrapped(part.at(*(operands.index_below(d, size) for size in part.shape)))} + 4"
        case "tensor":
            value = f"{d.tensor('In', [3], dtype, (1, 3))}[{operands.index_below(d, 3)}]"
        case "literal":
            value = "2"
    d.must_not_name_threads |= kind == "tensor" or (kind == "tile" and part.tile.scope == "shared")
    if d.chance(0.2):
        d.emit(f"{(name := d.name('x'))} = {value}")
        value = name
    shared = Part.whole(d.allocate([3], dtype, "shared")) if d.chance(0.25) else None
    if shared:
        d.emit(f"T.clear({shared})")
        operands.wrote(d, shared)
    target = f"{shared or d.tensor('Sum', [3], dtype, SMALL)}[{operands.index_below(d, 3)}]"
    chosen = d.block(f"if {d.thread()} < {d.choice([1, 5])}:") if d.chance(0.15) else nullcontext()
    with chosen:
        d.emit(f"T.atomic_add({target}, {value})")


def conditional_effects(d):
    """Atomics, and macros that store, in the arms of conditional expressions."""
    first = operands.any_source(d) if d.chance(0.7) else None
    axes = axes_of(first.shape[:2]) if first else [d.thread()]
    shape = [axis.bound for axis in axes]
    element = first.at(*axes, *["0"] * (len(first.shape) - 2)) if first else wrapped(axes[0])

    def condition():
        return d.choice([test(d, axes), f"{element} > 0"])

    def effect():
        kind = d.choice(["own counter", "one counter", "macro"])
        if kind == "own counter":
            return f"T.atomic_add({operands.result(d, shape, 'int32', SMALL)(*axes)}, 2, return_prev=True)"
        if kind == "one counter":
            return f"T.min(T.atomic_add({operands.result(d, [1], 'int32', (5, 9))(0)}, 1, return_prev=True), 5)"
        name, places = d.name("m"), [f"at{position}" for position in range(len(axes))]
        d.emit("@T.macro")
        with d.block(f"def {name}({', '.join(places)}, value):"):
            d.emit(f"{operands.result(d, shape, 'int32', SMALL)(*places)} {d.choice(['=', '+='])} value + 9")
            d.emit("return value + 1")
        return f"{name}({', '.join(map(str, axes))}, {wrapped(element)})"

    def choice(depth):
        def arm():
            return choice(depth - 1) if depth and d.chance(0.25) else effect()

        match d.choice(["call", "call", "python", "and", "or"]):
            case "and" | "or" as word:
                return f"(4 if ({condition()}) {word} {arm()} > 0 else 6)"
            case form:
                a, b = d.sample([arm(), arm() if d.chance(0.3) else "-1"], 2)
                return (
                    f"T.if_then_else({condition()}, {a}, {b})" if form == "call" else f"({a} if {condition()} else {b})"
                )

    value, out = choice(1), operands.result(d, shape, "int32")
    with parallel(d, axes) if first else nullcontext():
        d.emit(f"{out(*axes)} = {value}")


def conditional_draws(d):
    """A draw in an arm that is not taken leaves the thread's stream where it was."""
    thread = d.thread()
    out = operands.result(d, [2, d.threads], "int64")
    d.emit(f"T.rng_init({d.randint(1, 99)}, {thread} + {d.owner} * 1024)")
    forms = [
        "T.if_then_else({}, T.rng_rand(), 7)",
        "7 if {} else T.rng_rand()",
        "1 if ({}) and T.rng_rand() % 2 == 0 else 0",
    ]
    d.emit(f"{out(0, thread)} = {d.choice(forms).format(test(d, [thread]))}")
    d.emit(f"{out(1, thread)} = T.rng_rand()")


STATEMENTS = {block_atomic: 2, conditional_effects: 2, conditional_draws: 0.7}
