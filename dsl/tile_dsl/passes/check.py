"""The checks that every traced program must pass, whatever its target. Each refuses at the user's line."""

from __future__ import annotations

from dataclasses import replace

from tile_dsl.ir.errors import Location, TileError
from tile_dsl.ir.explicit import SyncWarp
from tile_dsl.ir.expr import Buffer, Expr, Var
from tile_dsl.ir.stmt import Program
from tile_dsl.ir.visit import bound_variables, expressions, variables, walk
from tile_dsl.passes.check_accesses import Facts
from tile_dsl.passes.check_bounds import check_bounds
from tile_dsl.passes.check_races import check_fragment_stores, check_races
from tile_dsl.passes.check_threads import check_threads
from tile_dsl.passes.private_fragments import localise_fragments
from tile_dsl.passes.teams import form_teams, has_signals
from tile_dsl.passes.uniformity import Uniformity


def checked(program: Program) -> Program:
    """The traced program with its private fragments made local, and its teams formed."""
    _check_variables(program)
    program = replace(program, launches=tuple(map(localise_fragments, program.launches)))
    launches = tuple(map(form_teams, program.launches))
    for traced, launch in zip(program.launches, launches, strict=True):
        uniformity, facts = Uniformity(launch), Facts(list(walk([traced])))
        check_threads(launch, uniformity)
        check_bounds(program, traced, facts)
        by_hand = has_signals(launch.body) or any(isinstance(stmt, SyncWarp) for stmt in walk(launch.body))
        if launch is traced and not by_hand:  # what the user orders by hand is the emulator's to check
            check_races(launch, facts, uniformity)
        else:
            check_fragment_stores(traced, launch, facts, uniformity)
    return replace(program, launches=launches)


def check_symbols(program: Program) -> None:
    """Every run-time size can be read off an input."""
    inputs = [parameter for position, parameter in enumerate(program.parameters) if position not in program.outputs]
    given = {size for buffer in inputs if isinstance(buffer, Buffer) for size in buffer.shape + buffer.strides}
    for buffer in program.tensors:
        _require(buffer.shape + buffer.strides, given | {*inputs}, buffer.location)


def _check_variables(program: Program) -> None:
    known: set[object] = {*program.symbols, *program.parameters}
    for buffer in program.tensors:
        _require(buffer.shape + buffer.strides, known, buffer.location)
    for stmt in walk(program.launches):
        _require(tuple(expressions(stmt)), known, stmt.location)
        known.update(bound_variables(stmt))


def _require(exprs: tuple[Expr, ...], known: set[object], location: Location | None) -> None:
    unknown: list[Var] = [var for var in variables(*exprs) if var not in known]
    if unknown:
        name = min(var.name for var in unknown)
        raise TileError(
            f"No argument gives the size `{name}` a value.",
            location,
            f"Write a bare `{name}` in the shape or strides of an input, or pass it as a T.int32 parameter.",
        )
