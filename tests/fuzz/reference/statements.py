"""Runs statements. Those that hold others are generators, which yield while their role waits at a barrier."""

import ast
import copy
import itertools
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from . import arithmetic, tiles
from .barriers import Barrier, finish, together
from .expressions import Evaluator, kind_of, name_of, parts
from .races import Ledger
from .streams import Streams
from .syntax import assigned_names, calls, inlined, is_collective, private_fragments, update_in
from .values import FRAGMENT, INDEX, MEMORY, THREAD, VARIABLE, Fault, Illegal, Memory, Value, require

MOST_TURNS = 1000
ATOMICS = {"atomic_add": "Add", "atomic_max": "max", "atomic_min": "min"}


def interpret(function, tensors, scalars):
    """Runs the `ast.FunctionDef` on tensors that are pairs of an array and a dtype. The arrays change in place."""
    names = {name: Memory(data, dtype, "global") for name, (data, dtype) in tensors.items()}
    names |= {name: Value(value, "int32") for name, value in scalars.items()}
    try:
        with np.errstate(all="ignore"):
            for node in function.body:
                launch(inlined(node), names, bool(calls(function) & {"get_thread_binding", "ws"}))
    except (KeyError, ValueError, AttributeError, TypeError) as error:  # what shrinking makes of a program
        raise Illegal(repr(error)) from error


def launch(node, names, names_threads):
    (item,) = node.items
    host, blocks, private = Evaluator(names, 1, 0, None), Ledger("blocks"), private_fragments(node)
    threads = host.integer(item.context_expr.keywords[0].value)
    grid = itertools.product(*(range(host.integer(size)) for size in item.context_expr.args))
    for number, block in enumerate(grid):
        interpreter = Interpreter(names, threads, number, blocks)
        interpreter.private, interpreter.names_threads = private, names_threads
        finish(interpreter.block(node.body, bound(item.optional_vars, block)))
    blocks.check()


def bound(target, values, sources=INDEX):
    return {name.id: Value(value, "int32", sources) for name, value in zip(parts(target), values, strict=True)}


class Interpreter(Evaluator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.broken = self.continued = None
        self.has_diverged = False  # whether control flow depends on the thread, other than through roles
        self.named_barriers = {}

    def keywords(self, call):
        return {keyword.arg: self.integer(keyword.value) for keyword in call.keywords if keyword.arg != "barrier"}

    def block(self, body, bindings=()):
        with self.having(names={**self.names, **dict(bindings)}):
            for are_roles, nodes in itertools.groupby(body, lambda node: isinstance(node, ast.With)):
                if are_roles:
                    yield from together([self.role(node.body, self.warp_groups(node)) for node in nodes])
                    continue
                for node in nodes:
                    if self.mask.any():
                        yield from getattr(self, f"run_{kind_of(node).lower()}")(node) or ()

    def warp_groups(self, node):
        groups = [self.integer(group) for group in node.items[0].context_expr.args]
        return self.mask & np.isin(np.arange(self.threads) // 128, groups)

    def role(self, body, members):
        role = copy.copy(self)
        role.mask = members
        with role.among_threads(diverges=not is_collective(body)):
            yield from role.block(body)

    @contextmanager
    def among_threads(self, diverges):
        """No barrier orders the threads within a statement that they go through differently."""
        if not diverges or self.loop or self.has_diverged:
            yield
            return
        with self.having(ledger=Ledger("threads"), has_diverged=True):
            yield
            self.ledger.check()

    def run_pass(self, node):
        pass

    def run_functiondef(self, node):
        def macro(caller, values):
            names = dict(zip((parameter.arg for parameter in node.args.args), values, strict=True))
            finish(caller.block(node.body[:-1], names))
            with caller.having(names=caller.names | names):
                return caller.value(node.body[-1].value)

        self.names[node.name] = macro

    def run_if(self, node):
        test = self.value(node.test)
        entered, holds = self.mask, self.mask & (test.data != 0)
        if test.sources & THREAD and is_collective([node]):
            yield from together([self.role(node.body, holds), self.role(node.orelse, entered & ~holds)])
            return
        with self.among_threads(test.sources & THREAD):
            self.mask = holds
            yield from self.block(node.body)
            left, self.mask = self.mask, entered & ~holds
            yield from self.block(node.orelse)
            self.mask = self.mask | left

    def run_break(self, node):
        self.broken, self.mask = self.broken | self.mask, np.zeros_like(self.mask)

    def run_continue(self, node):
        self.continued, self.mask = self.continued | self.mask, np.zeros_like(self.mask)

    def repeat(self, body, start_turn):
        """`start_turn(n)` gives the lanes that run turn n, and its bindings."""
        with self.having(mask=self.mask, broken=None, continued=None):
            for turn in range(MOST_TURNS):
                self.broken = self.continued = np.zeros_like(self.mask)
                self.mask, bindings = start_turn(turn)
                if not self.mask.any():
                    return
                yield from self.block(body, bindings)
                self.mask = self.mask | self.continued
        raise Illegal("endless loop")

    def run_while(self, node):
        return self.repeat(node.body, lambda turn: (self.mask & (self.value(node.test).data != 0), ()))

    def run_for(self, node):
        kind, arguments = name_of(node.iter), node.iter.args
        if kind == "Parallel":
            self.parallel(node, [max(self.integer(extent), 0) for extent in arguments])
        elif kind == "Persistent":  # generated programs do not depend on which block gets which tile
            domain = itertools.product(*(range(self.integer(size)) for size in arguments[0].elts))
            for tile in list(domain)[self.integer(arguments[2]) :: self.integer(arguments[1])]:
                yield from self.block(node.body, bound(node.target, tile))
        else:
            values = [self.settled(self.value(argument)) for argument in arguments]
            bounds, sources = [value.data for value in values], arithmetic.sources_of(*values) & THREAD
            start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]

            def start_turn(turn):
                counter = start + turn * step
                return self.mask & ((stop - counter) * step > 0), bound(node.target, [counter], sources | INDEX)

            with self.among_threads(sources):
                yield from self.repeat(node.body, start_turn)

    def parallel(self, node, extents):
        """An iteration sees an outer variable that the loop changes only after it has set that itself."""
        indices = [index.ravel() for index in np.indices(extents)]
        changed = {name: self.names[name] for name in assigned_names(node) if isinstance(self.names.get(name), Memory)}
        own = {
            name: Memory(
                np.full(indices[0].size, np.nan), outer.dtype, "local", loop=node, unwritten="a variable that leaks"
            )
            for name, outer in changed.items()
        }
        state = {"team": self.mask, "mask": np.ones(indices[0].size, bool), "ledger": Ledger("iterations")}
        with self.having(loop=node, **state):
            partial = {f"outer {name}": outer for name, outer in changed.items()}
            finish(self.block(node.body, bound(node.target, indices) | own | partial))
            self.ledger.check()
        for name, outer in changed.items():
            outer.sources |= THREAD
            if not np.isnan(own[name].data).all():
                outer.data[:], outer.unwritten = np.nan, "a variable that leaks"

    def run_augassign(self, node):
        name = getattr(node.target, "id", None)
        if f"outer {name}" in self.names and np.isnan(self.names[name].data).all():
            # The loop adds to its threads' variables. Programs use only the total, so any thread will do.
            require(isinstance(node.op, ast.Add), "not a partial sum")
            self.names[f"outer {name}"].data[self.team.argmax()] += (self.value(node.value).data * self.mask).sum()
        else:
            self.assign(node.target, ast.BinOp(node.target, node.op, node.value))

    def run_assign(self, node):
        self.assign(node.targets[0], node.value)

    def assign(self, target, source):
        if isinstance(target, ast.Subscript):
            self.assign_element(target, source)
        elif isinstance(source, ast.Call) and name_of(source).startswith("alloc_"):
            self.names[target.id] = self.allocate(name_of(source).removeprefix("alloc_"), source)
        elif isinstance(variable := self.names.get(target.id), Memory):
            self.store(variable, [], self.value(source))
            variable.sources |= THREAD if self.has_diverged else frozenset()
        else:
            self.names[target.id] = self.settled(self.value(source))

    def assign_element(self, target, source):
        """Outside parallel loops, what all threads store alike is stored once."""
        memory, (op, term) = self.names[target.value.id], update_in(target, source)
        with self.having(ledger=self.ledger or Ledger("threads")):
            indices, value = self.indices(target), self.value(term)
            place = arithmetic.sources_of(*indices)
            varies = self.loop or self.has_diverged or (place | value.sources) & THREAD
            if varies and memory.scope == "fragment" and target.value.id in self.private and not place & THREAD:
                memory.data, memory.scope = np.stack([memory.data] * self.threads), "local"
                memory.padding, memory.sources = None, THREAD
            if (
                op
                and memory.scope != "local"
                and (self.loop or (place >= THREAD | MEMORY and memory.scope != "fragment"))
            ):
                self.update(op, memory, indices, value)
            elif op in tiles.EXTREMES and np.any(value.padding * self.mask):
                raise Illegal("perhaps padding")
            else:
                value = arithmetic.binary(op, self.load(memory, indices), value, self.mask) if op else value
                self.store(memory, indices, value)
            if varies and not (self.loop or self.has_diverged):
                self.ledger.check()

    def allocate(self, scope, call):
        if scope == "barrier":
            return [Barrier(count) for count in ast.literal_eval(call.args[0])]
        if scope == "var":
            memory = Memory(np.zeros(self.mask.size), call.args[0].attr, "local", loop=self.loop)
            self.store(memory, [], self.value(call.args[1]))
            return memory
        shape = (self.mask.size,) * (scope == "local") + ast.literal_eval(call.args[0])
        return Memory(np.full(shape, np.nan), call.args[1].attr, scope, loop=self.loop)

    def run_expr(self, node):
        call, name = node.value, name_of(node.value)
        if "barrier" in name or name == "sync_threads":
            return self.signal(name, call.args)
        if name in ("copy", "fill") and any(self.is_local(argument) for argument in call.args):
            self.move_in_each_thread(name, *call.args)
        elif name == "fill":
            view, value = self.view(call.args[0]), self.operand(call.args[1])
            view.write(arithmetic.converted(value, view.dtype, np.True_), view.dtype)
        elif name == "rng_init":
            sequences = np.broadcast_to(self.value(call.args[1]).data, self.threads)
            self.names["streams"] = Streams(self.integer(call.args[0]), sequences)
        elif name in ATOMICS:
            self.atomic(ATOMICS[name], *call.args)
        elif name.startswith("reduce_"):
            tiles.reduce(name.removeprefix("reduce_"), *map(self.view, call.args), **self.keywords(call))
        elif name != "use_swizzle":
            tiles.STATEMENTS[name](*map(self.view, call.args), **self.keywords(call))
        return None

    def signal(self, name, arguments):
        if name.startswith("barrier_"):
            barrier = self.names[arguments[0].value.id][self.integer(arguments[0].slice)]
            if name == "barrier_wait":
                yield from barrier.wait(self.integer(arguments[1]))
            else:
                barrier.arrive(self.mask.sum())
        elif arguments:
            number, count = map(self.integer, arguments)
            barrier = self.named_barriers.setdefault(number, Barrier(count))
            parity = barrier.phase % 2
            barrier.arrive(self.mask.sum())
            yield from barrier.wait(parity) if name == "sync_threads" else ()

    def is_local(self, node):
        found = self.names.get(getattr(node, "id", None))
        return isinstance(found, Memory) and found.scope == "local" and found.data.ndim == 2

    def move_in_each_thread(self, name, first, second):
        """A copy or fill of a local array of one axis. The other side is a slice along the last axis."""
        size = self.names[(first if self.is_local(first) else second).id].data.shape[1]

        def element(node, offset):
            if isinstance(node, ast.Name):
                return self.names[node.id], [arithmetic.literal(offset)]
            *outer, last = parts(node.slice)
            start = self.value(last.lower)
            return self.names[node.value.id], [*map(self.value, outer), replace(start, data=start.data + offset)]

        with self.among_threads(diverges=True):
            for offset in range(size):
                value = self.value(second) if name == "fill" else self.load(*element(first, offset))
                self.store(*element(first if name == "fill" else second, offset), value)

    def is_tile(self, node):
        if isinstance(node, ast.Subscript):
            return any(isinstance(part, ast.Slice) for part in parts(node.slice))
        return isinstance(found := self.names.get(getattr(node, "id", None)), Memory) and found.scope != "local"

    def atomic(self, op, target, source):
        if self.is_tile(target):
            origin = self.view(source)
            data, padding, view = tiles.paired(origin, self.view(target))
            offsets = np.indices([1 if extent is None else extent for extent in view.extents])
            indices = [Value(start + axis.ravel(), "int32") for start, axis in zip(view.starts, offsets, strict=True)]
            memory, mask = view.memory, np.ones(data.size, bool)
            value = Value(data.ravel(), origin.dtype, MEMORY, padding=padding.ravel())
        else:
            memory, indices, value = self.names[target.value.id], self.indices(target), self.value(source)
            mask = self.who_updates(op, arithmetic.sources_of(*indices), value.sources)
        with self.having(mask=mask, ledger=self.ledger or Ledger("threads")):
            self.update(op, memory, indices, value, is_atomic=True)
            if not (self.loop or self.has_diverged):
                self.ledger.check()

    def who_updates(self, op, place, term):
        """Each thread adds a literal or a value of its own. A value that is the block's is added once."""
        if op != "Add" or self.loop or self.has_diverged or (place | term) & THREAD or not term:
            return self.mask
        require(term & MEMORY and not term & VARIABLE, "neither a literal nor read from a tile or tensor")
        require(term & FRAGMENT or not self.names_threads, "an atomic that may be the block's or each thread's", Fault)
        return np.arange(self.threads) == self.mask.argmax()
