"""Python's control flow on traced values. Rewritten code calls these; on constants they do what Python does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tile_dsl.frontend.arms import evaluated_if, itemwise
from tile_dsl.frontend.builder import Builder, Frame
from tile_dsl.frontend.elements.vectors import Vector, lanewise
from tile_dsl.frontend.loops import DeviceLoop
from tile_dsl.frontend.source import here, refuse
from tile_dsl.frontend.values import Value, choose, describe, scalar, truth
from tile_dsl.ir.dtypes import boolean
from tile_dsl.ir.expr import TRUE, Const, Expr, binary, is_plain_constant, negate
from tile_dsl.ir.stmt import Assert, Block, Break, Continue, If, While


def run_time_condition(value: Any) -> Expr | None:
    """The condition as an expression, or None if Python can decide it."""
    if not isinstance(value, Value):
        return None
    condition = truth(value)
    return None if isinstance(condition, Const) else condition


def _is_true(value: Any) -> bool:
    return bool(Value(truth(value))) if isinstance(value, Value) else bool(value)


def _require_kernel(builder: Builder, condition: Value, what: str) -> None:
    if builder.open_launch is None:
        raise condition.not_constant(
            f"{what} outside T.Kernel is decided while compiling",
            "Move it into the T.Kernel block, decide it in the caller, or make the size a T.const.",
        )


class Branch:
    """`if branch.then(): ...`, `if branch.otherwise(): ...`, `branch.end()`."""

    def __init__(self, builder: Builder, test: Any) -> None:
        self.builder = builder
        self.condition = run_time_condition(test)
        self.taken = self.condition is None and _is_true(test)
        self.body: Block = ()
        if self.condition is not None:
            _require_kernel(builder, test, "an `if`")
            self.location = builder.open("branch").location

    def then(self) -> bool:
        return self.condition is not None or self.taken

    def otherwise(self) -> bool:
        if self.condition is None:
            return not self.taken
        self.body = self.builder.close()
        self.builder.open("branch").location = self.location
        return True

    def end(self) -> None:
        if self.condition is not None:
            self.builder.emit(If(self.condition, self.body, self.builder.close(), location=self.location))


class Loop:
    """What `for` and `while` share. `frame` is the body's, or None while the loop is unrolled by Python."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.outside = builder.frame
        self.frame: Frame | None = None
        self.is_parallel = self.is_nest = False
        self.is_broken_by_python = False

    def jump(self, keyword: str) -> bool:
        """Traces `break` or `continue`, and says whether Python should take it too."""
        if self.frame is None:
            if self.builder.frame is not self.outside:
                raise refuse(
                    f"`{keyword}` inside {self.builder.frame.describe()} cannot leave a loop that Python unrolls.",
                    "Loop with `range`, or put the rest of the body under an `if`.",
                )
            self.is_broken_by_python |= keyword == "break"
            return True
        if self.is_parallel:
            raise refuse(
                f"`{keyword}` cannot be used on T.Parallel, whose iterations have no order.",
                "Put the rest of the body under an `if`.",
            )
        if self.is_nest and keyword == "break":
            raise refuse(
                "`break` would leave only the last axis of this loop.", "Write one `range` loop for each axis."
            )
        if keyword == "break":
            self.builder.emit_break()
        else:
            self.builder.emit(Continue())
        return self.builder.frame is self.frame

    def runs_else(self) -> bool:
        if self.frame is not None and self.frame.has_break:
            raise refuse(
                "A device loop with a `break` cannot have an `else`.",
                "Record the break in a variable made by T.alloc_var, and test that after the loop.",
            )
        return not self.is_broken_by_python


class ForLoop(Loop):
    """`for item in loop: ...`, `loop.end()`."""

    def __init__(self, builder: Builder, iterable: Any) -> None:
        super().__init__(builder)
        self.iterable = iterable
        self.device: AbstractContextManager[Sequence[Expr]] | None = None
        if isinstance(iterable, DeviceLoop):
            self.device = iterable.enter()
            indices = [Value(index) for index in self.device.__enter__()]
            self.frame = builder.frame
            self.is_parallel = self.frame.kind == "parallel" or isinstance(iterable, Value)  # a thread's binding
            self.is_nest = (
                sum(frame.kind == "loop" for frame in self.frame.chain() if frame.depth > self.outside.depth) > 1
            )
            self.iterable = [indices[0] if len(indices) == 1 else tuple(indices)]
        elif isinstance(iterable, Value):
            raise refuse(f"Cannot loop over {describe(iterable)}.", "Loop over `range(...)` of it.")

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            self.builder.count_step()
            yield item

    def end(self) -> None:
        if self.device is not None:
            self.device.__exit__(None, None, None)


class WhileLoop(Loop):
    """`while loop.begin() and loop.test(condition): ...`, `loop.end()`."""

    def __init__(self, builder: Builder, is_endless: bool, carry_counters: Callable[[], None]) -> None:
        super().__init__(builder)
        self.is_endless = is_endless  # it is written `while True`
        self.condition: Expr = TRUE
        self._carry_counters = carry_counters

    def jump(self, keyword: str) -> bool:
        if self.frame is None and self.builder.frame is not self.outside:
            self._carry_counters()
        return super().jump(keyword)

    def begin(self) -> bool:
        """Opens the body before the condition is evaluated, since each iteration evaluates it again."""
        if self.frame is not None:
            return False
        self.builder.count_step()
        self.builder.open("loop")
        return True

    def test(self, test: Any) -> bool:
        builder = self.builder
        condition = run_time_condition(test)
        if condition is None and not (self.is_endless and builder.open_launch):
            taken = _is_true(test)
            for stmt in builder.close():
                builder.emit(stmt)
            return taken
        if condition is not None:
            _require_kernel(builder, test, "a `while`")
            if builder.frame.statements or builder.frame.late:
                builder.emit(If(negate(condition), (Break(location=builder.frame.location),)))
            else:
                self.condition = condition
        self.frame = builder.frame
        return True

    def end(self) -> None:
        if self.frame is None:
            return
        if self.is_endless and not self.frame.has_break:
            raise refuse("This loop never ends.", "Give it a condition or a `break`.")
        self.builder.emit(While(self.condition, self.builder.close(), location=self.frame.location))


def conditional(builder: Builder, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if (condition := run_time_condition(test)) is None:
        result = if_true() if _is_true(test) else if_false()
        is_folded = isinstance(test, Value) and not is_plain_constant(truth(test))
        return choose(test, result, result) if is_folded and type(result) is int else result
    taken = Value(condition)
    first = evaluated_if(builder, lambda: taken, if_true, may_run_anyway=False)
    second = evaluated_if(builder, lambda: logical_not(taken), if_false, may_run_anyway=False)
    return itemwise(lambda a, b: (lanewise(choose) if isinstance(a, Vector) else choose)(taken, a, b), first, second)


def logical(builder: Builder, op: str, left: Any, *others: Callable[[], Any]) -> Any:
    for other in others:
        if run_time_condition(left) is None:
            if _is_true(left) == (op == "or"):
                break
            left = other()
            continue
        first = Value(scalar(left))
        guard = partial(logical_not, first) if op == "or" else partial(Value.astype, first, boolean)
        second = evaluated_if(builder, guard, other, may_run_anyway=False)
        operands = first.use(), scalar(second)
        for operand in operands:
            if operand.dtype != boolean:
                raise refuse(f"A run-time `{op}` takes booleans, not {operand.dtype}.", "Compare it: `x != 0`.")
        left = Value(binary(op, *operands))
    return left


def logical_not(value: Any) -> Any:
    """`not value`."""
    condition = run_time_condition(value)
    return not _is_true(value) if condition is None else Value(negate(condition))


def assertion(builder: Builder, test: Any, message: Callable[[], Any]) -> None:
    condition = run_time_condition(test)
    if condition is None:
        if not _is_true(test):
            raise refuse(f"Assertion failed: {message()}", "Call the kernel with arguments that meet it.")
    elif builder.open_launch is not None:
        builder.emit(Assert(condition, str(message())))
    elif not builder.unknown_sizes:  # otherwise the trace will start again, once it knows them
        builder.requirements.append(Assert(condition, str(message()), location=here()))
