"""Evaluates expressions, and the accesses to single elements that they and stores make."""

import ast
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from . import arithmetic, tiles
from .arithmetic import converted, sources_of
from .values import (
    EXACT,
    FRAGMENT,
    INDEX,
    MEMORY,
    OTHER_AXIS,
    THREAD,
    VARIABLE,
    Fault,
    Value,
    View,
    cast,
    doubted,
    fits,
    require,
)

DIFFERS = "operands that differ between threads"


def name_of(call):
    return call.func.attr if isinstance(call.func, ast.Attribute) else call.func.id


def parts(node):
    return node.elts if isinstance(node, ast.Tuple) else [node]


def kind_of(op):
    return type(op).__name__


class Evaluator:
    def __init__(self, names, threads, number, blocks):
        self.names, self.threads, self.number, self.blocks = dict(names), threads, number, blocks
        self.mask = self.team = np.ones(threads, bool)  # `team`: the threads that entered the parallel loop
        self.loop = None  # the parallel loop
        self.ledger = None  # of that loop, or of the threads in a statement

    @contextmanager
    def having(self, **state):
        saved = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        yield
        vars(self).update(saved)

    def settled(self, value):
        """Idle lanes take an active one's value, so that what a role's threads agree on is one number."""
        if not value.data.ndim or self.mask.all():
            return value
        return replace(value, data=np.where(self.mask, value.data, value.data[self.mask.argmax()]))

    def operand(self, node):
        """Of something that all threads do together."""
        value = self.settled(self.value(node))
        require(value.data.ndim == 0, DIFFERS, Fault)
        return value

    def integer(self, node):
        return int(self.operand(node).data)

    def index(self, node, size):
        """Only a negative Python constant counts from the end."""
        value = self.value(node)
        match node:
            case ast.BinOp(left=ast.UnaryOp(op=ast.USub(), operand=ast.Constant()), op=ast.Sub()) if value.sources:
                raise Fault("a run-time index from the end")
        return replace(value, data=value.data + size) if not value.sources and value.data < 0 else value

    def indices(self, node):
        memory = self.names[node.value.id]
        sizes = memory.data.shape[memory.scope == "local" :]
        return [self.index(part, size) for part, size in zip(parts(node.slice), sizes, strict=True)]

    def view(self, node):
        if isinstance(node, ast.Name):
            memory = self.names[node.id]
            return View(memory, [0] * memory.data.ndim, list(memory.data.shape), self.note_for_block)
        view = View(self.names[node.value.id], [], [], self.note_for_block)
        for part, size in zip(parts(node.slice), view.memory.data.shape, strict=True):
            start = self.settled(self.index(part.lower if isinstance(part, ast.Slice) else part, size)).data
            require(start.ndim == 0, DIFFERS, Fault)
            view.starts.append(int(start))
            view.extents.append(max(self.integer(part.upper) - int(start), 0) if isinstance(part, ast.Slice) else None)
        return view

    def note_for_block(self, memory, where, kind, values=0.0):
        if memory.scope == "global":
            self.blocks.note(memory, where, self.number, kind, values)

    def note(self, memory, live, where, kind, values=0.0):
        """A plain update is one among the lanes of a block. To other blocks it is a read and a store."""
        if self.ledger and memory.scope != "local":
            self.ledger.note(memory, where, np.flatnonzero(live), kind, values)
        if kind in arithmetic.OPERATIONS:
            self.note_for_block(memory, where, "read")
            kind, values = "store", memory.data[where]
        self.note_for_block(memory, where, kind, values)

    def locate(self, memory, indices):
        """The lanes that reach the buffer, and their indices."""
        arrays = [index.data for index in indices]
        if memory.scope == "local" and memory.loop is self.loop:
            arrays.insert(0, np.arange(self.mask.size))
        elif memory.scope == "local":
            require(not memory.sources & THREAD, DIFFERS, Fault)
            arrays.insert(0, self.team.argmax())
        live = self.mask
        for index, size in zip(arrays, memory.data.shape, strict=True):
            live = live & (index >= 0) & (index < size)
        require(memory.scope == "global" or live == self.mask, "past the edge of a tile")
        return live, tuple(np.broadcast_to(index, live.shape)[live].astype(np.int64) for index in arrays)

    def load(self, memory, indices):
        live, where = self.locate(memory, indices)
        data, padding = np.zeros(live.shape), np.where(live, 0, OTHER_AXIS)
        data[live] = memory.data[where]
        require(~np.isnan(data), memory.unwritten, Fault)
        if memory.padding is not None:
            padding[live] = memory.padding[where]
        self.note(memory, live, where, "read")
        sources = {"fragment": FRAGMENT, "local": VARIABLE | memory.sources}.get(memory.scope, MEMORY)
        return Value(data, memory.dtype, MEMORY | sources | sources_of(*indices), padding=padding)

    def store(self, memory, indices, value):
        live, where = self.locate(memory, indices)
        data = np.broadcast_to(converted(value, memory.dtype, live), live.shape)[live]
        require(~np.isnan(data), "not a number")
        memory.data[where] = data
        memory.sources |= value.sources & THREAD
        memory.mark(where, doubted(np.broadcast_to(value.padding, live.shape)[live]))
        self.note(memory, live, where, "store", data)

    def update(self, op, memory, indices, value, is_atomic=False):
        """Each lane in turn combines its value with an element. A maximum or minimum skips padding."""
        live, where = self.locate(memory, indices)
        terms = np.broadcast_to(converted(value, memory.dtype, live), live.shape)[live]
        require(~np.isnan(memory.data[where]), memory.unwritten, Fault)
        require(terms == np.broadcast_to(value.data, live.shape)[live], "a term rounds")
        op, terms = ("Add", -terms) if op == "Sub" else (op, terms)
        wraps = memory.dtype not in EXACT and value.dtype not in EXACT

        def fold(terms, start=memory.data):
            result = start.astype(np.int64 if wraps and op not in tiles.EXTREMES else np.float64)
            arithmetic.OPERATIONS[op].at(result, where, terms.astype(result.dtype))
            return result[where]

        old = doubted(0 if memory.padding is None else memory.padding)
        if op in tiles.EXTREMES:
            neutral, padding = tiles.identity(op, memory.dtype), np.broadcast_to(value.padding, live.shape)[live]
            result = tiles.skipping(fold, terms, padding, neutral)
            if old.any():
                other = fold(np.where(padding, neutral, terms), np.where(old, neutral, memory.data))
                require(result == other, "perhaps padding")
        else:
            result = fold(terms)
            require(wraps or fits(result, "float32" if "16" in memory.dtype else memory.dtype), "a sum rounds")
            require(wraps or memory.dtype in EXACT or fits(result, memory.dtype), "may wrap or saturate")
            result = result.astype(memory.dtype) if wraps else cast(result, memory.dtype, "float64")
        require(np.isinf(result) | (np.abs(result) < 2**53), "too large to hold")
        memory.data[where] = result
        memory.mark(where, old[where] if op in tiles.EXTREMES and old.ndim else 0)
        self.note(memory, live, where, f"atomic {op}" if is_atomic else op, terms)

    def fetch_and_add(self, target, term):
        """Gives the old values as if lanes came in order. Programs do not depend on that."""
        memory, indices, value = self.names[target.value.id], self.indices(target), self.value(term)
        live, where = self.locate(memory, indices)
        previous, running = np.zeros(live.shape), memory.data.copy()
        terms = np.broadcast_to(value.data, live.shape)
        for lane, element in zip(np.flatnonzero(live), zip(*where, strict=True), strict=True):
            previous[lane] = running[element]
            running[element] += terms[lane]
        self.update("Add", memory, indices, value, is_atomic=True)
        return Value(previous, memory.dtype, MEMORY if self.loop else MEMORY | THREAD)

    def choose(self, test, first, second):
        """Only the lanes that take an arm run it."""
        test = self.value(test)
        with self.having(mask=self.mask & (test.data != 0)):
            first = self.value(first)
        with self.having(mask=self.mask & (test.data == 0)):
            second = self.value(second)
        return arithmetic.select(test, first, second, self.mask)

    def extreme(self, op, first, second):
        """Outside a running maximum, it is left open whether padding competes with other values from memory."""
        result = arithmetic.binary(op, first, second, self.mask)
        for padded, other in ((first, second), (second, first)):
            wins = (padded.padding != 0) & (other.padding == 0) & (result.data != other.data)
            require(not other.sources & MEMORY or ~(wins & self.mask), "perhaps padding")
        return replace(result, padding=doubted(first.padding | second.padding))

    def value(self, node):
        match node:
            case ast.Constant():
                return arithmetic.literal(node.value)
            case ast.Name():
                found = self.names[node.id]
                if not isinstance(found, Value):
                    return self.load(found, [])
                require(not (self.loop and found.sources & THREAD), DIFFERS, Fault)
                return found
            case ast.Subscript():
                return self.load(self.names[node.value.id], self.indices(node))
            case ast.BinOp():
                return arithmetic.binary(kind_of(node.op), self.value(node.left), self.value(node.right), self.mask)
            case ast.UnaryOp(op=ast.Not()):
                operand = self.value(node.operand)
                return Value(operand.data == 0, "bool", operand.sources)
            case ast.UnaryOp():
                return arithmetic.unary(kind_of(node.op), self.value(node.operand), self.mask)
            case ast.Compare(ops=[op], comparators=[right]):
                return arithmetic.compare(kind_of(op), self.value(node.left), self.value(right), self.mask)
            case ast.BoolOp(values=[left, right]):
                arms = (right, ast.Constant(0)) if isinstance(node.op, ast.And) else (ast.Constant(1), right)
                return replace(self.choose(left, *arms), dtype="bool")
            case ast.IfExp():
                return self.choose(node.test, node.body, node.orelse)
        return self.call(name_of(node), node.args)

    def call(self, name, arguments):
        match name:
            case "if_then_else":
                return self.choose(*arguments)
            case "get_thread_binding":
                return Value(np.arange(self.threads), "int32", THREAD)
            case "rng_rand":
                return self.names["streams"].draw(self.mask)
            case "infinity":
                return Value(np.inf, arguments[0].attr, INDEX)
            case "atomic_add":
                return self.fetch_and_add(*arguments)
            case "cast":
                return arithmetic.explicit_cast(self.value(arguments[0]), arguments[1].attr, self.mask)
        values = [self.value(argument) for argument in arguments]
        match name:
            case "max" | "min":
                return self.extreme(name, *values)
            case "abs":
                return arithmetic.unary(name, *values, self.mask)
            case "sqrt":
                return arithmetic.square_root(*values, self.mask)
        if name in arithmetic.INTEGER_FUNCTIONS:
            return arithmetic.integer_function(name, values, self.mask)
        return self.names[name](self, values)  # a macro
