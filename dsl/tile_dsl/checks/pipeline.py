"""The checks that every traced program must pass, whatever its target. Each refuses at the user's line."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tile_dsl.analysis.sampling import Facts
from tile_dsl.analysis.subscripts import Subscripts
from tile_dsl.analysis.uniformity import Uniformity
from tile_dsl.checks.blocks import checked_for_block_races
from tile_dsl.checks.bounds import check_bounds
from tile_dsl.checks.divergence import check_threads
from tile_dsl.checks.races import check_races
from tile_dsl.checks.thread_groups import check_groups
from tile_dsl.checks.unwritten import check_unwritten
from tile_dsl.checks.variables import check_variables_in_loops
from tile_dsl.ir.errors import Location, ProgramError
from tile_dsl.ir.expr import Expr, Var
from tile_dsl.ir.passes import PassRunner
from tile_dsl.ir.sizes import given_sizes
from tile_dsl.ir.stmt import Barrier, Launch, Program
from tile_dsl.ir.visit import bound_variables, contains, expressions, nodes_of, variables, walk
from tile_dsl.transforms.accumulations import find_accumulations, lower_accumulations
from tile_dsl.transforms.block_atomics import settle_atomics
from tile_dsl.transforms.idle_stores import skip_idle_stores
from tile_dsl.transforms.joint_barriers import join_barriers
from tile_dsl.transforms.padding import skip_padding
from tile_dsl.transforms.private_fragments import localise_fragments
from tile_dsl.transforms.temporaries import name_temporaries
from tile_dsl.transforms.thread_groups import form_thread_groups


def checked(program: Program) -> Program:
    """The traced program, with what its statements mean made explicit for the back ends."""
    _check_variables(program)
    program = replace(program, launches=tuple(_accepted(program, launch) for launch in program.launches))
    check_unwritten(program)
    program = checked_for_block_races(program)
    return replace(program, launches=tuple(_explicit(program, launch) for launch in program.launches))


def _accepted(program: Program, launch: Launch) -> Launch:
    """Two readings cost speed, and are taken only where the plain one is refused.

    A fragment's element may be each iteration's own temporary, and whole warps in a branch may wait for each other.
    """
    try:
        return _checked(program, launch)
    except ProgramError:
        named = name_temporaries(launch)
        if launch.style == "thread_index" or contains(launch.body, Barrier):
            with suppress(ProgramError):
                return _checked(program, named, for_exchanges=True)
        if named is launch:
            raise
    return _checked(program, named)


def _checked(program: Program, launch: Launch, for_exchanges: bool = False) -> Launch:
    run = PassRunner("traced", program, launch)
    traced = run(localise_fragments, launch)
    launch = run(form_thread_groups, traced, for_exchanges)
    launch = run(join_barriers, launch, for_exchanges)
    uniformity = Uniformity(launch)
    check_threads(launch, uniformity)
    check_variables_in_loops(launch, uniformity)
    check_bounds(program, traced, Facts(list(walk([traced]))))
    run = PassRunner("checked", program, launch)
    launch = run(find_accumulations, launch, Subscripts(program, launch), uniformity)
    facts = Facts(list(walk([launch])), program.requirements)
    check_races(launch, facts, uniformity)
    check_groups(launch, facts)
    return run(settle_atomics, launch, uniformity)


def _explicit(program: Program, launch: Launch) -> Launch:
    uniformity, subscripts = Uniformity(launch), Subscripts(program, launch)
    run = PassRunner("checked", program, launch)
    launch = run(lower_accumulations, run(skip_padding, launch, subscripts), subscripts, uniformity)
    return run(skip_idle_stores, launch)


def check_symbols(program: Program) -> None:
    """Every run-time size can be read off an input."""
    given: set[object] = {*given_sizes(program.inputs), *program.inputs}
    for buffer in program.tensors:
        _require(buffer.shape + buffer.strides, given, buffer.location)


def _check_variables(program: Program) -> None:
    known: set[object] = {*program.symbols, *program.parameters}
    for buffer in program.tensors:
        _require(buffer.shape + buffer.strides, known, buffer.location)
    for check in program.requirements:
        if any(node.dtype.is_float for node in nodes_of(check)):
            remedy = "Move it into the T.Kernel block, or check it in the caller."
            raise ProgramError("Outside T.Kernel, an `assert` takes only sizes and integers.", check.location, remedy)
    for stmt in walk((*program.requirements, *program.launches)):
        _require(tuple(expressions(stmt)), known, stmt.location)
        known.update(bound_variables(stmt))


def _require(exprs: tuple[Expr, ...], known: set[object], location: Location | None) -> None:
    unknown: list[Var] = [var for var in variables(*exprs) if var not in known]
    if unknown:
        name = min(var.name for var in unknown)
        raise ProgramError(
            f"No argument gives the size `{name}` a value.",
            location,
            f"Write `{name}`, or such as `2 * {name} + 1`, in an input's shape; or pass it as a T.int32 parameter.",
        )
