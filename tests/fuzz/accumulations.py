"""Updates of elements that several iterations or threads share: `r[g] += v` and its kin."""

from contextlib import ExitStack

from . import operands
from .elements import axes_of, flat, parallel, position, test, wrapped
from .operands import SMALL

OPERATORS = {"+": 8, "-": 2, "*": 1.5, "&": 1, "|": 1, "^": 1.5, "max": 3, "min": 2}


def dtype_for(d, op):
    if op in "&|^":
        return d.weighted({"int32": 4, "int16": 1, "int64": 1})
    narrow = 1 if op in ("max", "min", "*") else 0.3
    return d.weighted({"float32": 6, "int32": 4, "float64": 0.5, "int64": 0.5, "float16": narrow, "int16": 0.5})


def term_for(d, op, element, axes):
    """Few lanes give a term that decides the result, so that one that is lost shows."""
    small, lane = wrapped(element), flat(axes)
    rare = f"{lane} % {lane.bound // 6 + 2} == 1"
    if op == "*":
        return f"(({small} % 2 * 2 - 1) * (2 if {lane} == {d.randrange(lane.bound)} else 1))"
    if op in "&|":
        return f"{'~' * (op == '&')}((1 << ({small} + {lane}) % 10) if {rare} else 0)"
    if op == "^":
        return f"(({small} * 37 + {lane}) & 255)"
    if op in ("max", "min"):
        return d.choice([f"({small} * 20 + {lane} * 7 % 19)", f"(({lane} * 37 + {small}) % 251 - 125)"])
    return d.choice([small, small, f"T.cast({element}, T.float32)", "1"])


def update(d, op, target, term):
    """In one of the ways to spell it."""

    def combined(left, right):
        left, right = (right, left) if op != "-" and d.chance(0.25) else (left, right)
        return f"T.{op}({left}, {right})" if op in ("max", "min") else f"{left} {op} {right}"

    name, form = d.name("x"), d.weighted({"short": 8 * (len(op) == 1), "long": 4, "term": 1, "old": 1, "new": 1})
    lines = {
        "short": [f"{target} {op}= {term}"],
        "long": [f"{target} = {combined(target, term)}"],
        "term": [f"{name} = {term}", f"{target} = {combined(target, name)}"],
        "old": [f"{name} = {target}", f"{target} = {combined(name, term)}"],
        "new": [f"{name} = {combined(target, term)}", f"{target} = {name}"],
    }
    for line in lines[form]:
        d.emit(line)


def grouping(d, axes, element):
    """The shape of the result, and the element of it that an iteration updates."""
    size, (first, *_, last) = d.choice([3, 8, *d.sizes]), (axes[0], *axes)
    match d.weighted({"axes": 6, "one": 2, "computed": 3, "table": 3, "data": 2, "holder": 2, "runs": 2}):
        case "axes" if len(axes) > 1:
            kept = sorted(d.sample(axes, len(axes) - 1), key=axes.index)
            return [axis.bound for axis in kept], kept
        case "computed":
            return [size], [f"({position(d, axes)}) % {size}"]
        case "table":
            axis = d.choice(axes)
            row = f"{d.tensor('Table', [axis.bound], 'int32', (0, size - 1))}[{axis}]"
            return ([size, last.bound], [row, last]) if axis is not last and d.chance(0.5) else ([size], [row])
        case "data":
            return [size], [f"T.cast({element}, T.int32) % {size}"]
        case "holder":  # the thread that holds the element in a product's accumulator
            return [-(-first.bound // 16) * 32], [f"{first} // 16 * 32 + {first} % 8 * 4 + {last} % 8 // 2"]
        case "runs":
            run = d.choice([2, 4, 8])
            return [*(axis.bound for axis in axes[:-1]), -(-last.bound // run)], [*axes[:-1], f"{last} // {run}"]
    return [1], ["0"]


def total(d, op, shape, scope, avoid):
    """A function from indices to an element of a result that holds values, and the tile's part, if it is a tile."""
    dtype = dtype_for(d, op)
    if scope == "global":
        return operands.result(d, shape, dtype, (1000, 1023) if op == "&" else SMALL), None
    part, is_defined = operands.destination(d, shape, dtype, scope, avoid, reuse=0.3)
    if not is_defined and op != "&" and d.chance(0.3):
        operands.load(d, part.tile)
    elif not is_defined:
        d.emit(f"T.fill({part}, {({'*': 1, '&': 1023, 'max': -100, 'min': 100}).get(op, d.choice([0, 0, 2]))})")
    return part.at, part


def parallel_accumulation(d):
    first, updates = operands.any_source(d), []
    axes, avoid = axes_of(first.shape), [first.tile]
    for _ in range(d.weighted({1: 5, 2: 1})):
        op, (shape, indices) = d.weighted(OPERATORS), grouping(d, axes, first.at(*axes))
        at, part = total(d, op, shape, d.weighted({"fragment": 5, "shared": 3, "global": 2}), avoid)
        avoid += [part.tile] if part else []
        updates.append((op, at(*indices), part))
    is_nested = len(axes) > 1 and d.chance(0.15)
    with parallel(d, axes[:-1] if is_nested else axes), ExitStack() as inner:
        if is_nested:
            inner.enter_context(d.block(f"for {axes[-1]} in range({axes[-1].bound}):"))
        elif d.chance(0.12):
            inner.enter_context(d.block(f"for {d.name('c')} in range({d.choice([2, f'{axes[0]} % 3'])}):"))
        if d.chance(0.25):
            inner.enter_context(d.block(f"if {d.choice([test(d, axes), f'{first.at(*axes)} > 0'])}:"))
        for op, target, _ in updates * d.weighted({1: 8, 2: 1}):
            update(d, op, target, term_for(d, op, first.at(*axes), axes))
    for _, _, part in updates:
        if part:
            operands.wrote(d, part)


def thread_accumulation(d):
    """A histogram, as per-thread code has it."""
    op, size, thread, count = d.weighted(OPERATORS), d.choice([1, 5, *d.sizes]), d.thread(), d.randint(1, 3)
    at, part = total(d, op, [size], d.choice(["shared", "shared", "global"]), ())
    keys, values = (
        d.tensor("Table", [count, d.threads], "int32", (0, size - 1)),
        d.tensor("In", [d.threads], "int32", SMALL),
    )
    with ExitStack() as inner:
        turn = d.name("c") if count > 1 else "0"
        if count > 1:
            inner.enter_context(d.block(f"for {turn} in range({count}):"))
        if d.chance(0.3):
            inner.enter_context(d.block(f"if {test(d, [thread])}:"))
        update(d, op, at(f"{keys}[{turn}, {thread}]"), term_for(d, op, f"{values}[{thread}]", [thread]))
    if part:
        operands.wrote(d, part)


STATEMENTS = {parallel_accumulation: 5, thread_accumulation: 1}
