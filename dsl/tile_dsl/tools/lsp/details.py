"""Turns `explain`'s reports into hints, hovers and lenses."""

from __future__ import annotations

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.ir.errors import Location
from tile_dsl.ir.stmt import Copy, Program
from tile_dsl.ir.visit import find_all
from tile_dsl.jit.formulas.plans import Plan, shape_of
from tile_dsl.tools.buffers import BufferReport, find_buffers
from tile_dsl.tools.explanation import LaunchReport, ProgramReport
from tile_dsl.tools.lsp.answers import Details, LineNote, Listing
from tile_dsl.tools.lsp.pictures import picture_of
from tile_dsl.tools.lsp.problems import Placer
from tile_dsl.tools.notes import Note
from tile_dsl.tools.wording import counted, in_bytes, rounded

_HINTED = ("role", "pipeline", "instruction")  # the other notes are for the hover


def of_declarations(placer: Placer, program: Program) -> Details:
    """What holds on every target."""
    buffers = [
        *map(BufferReport.of, program.tensors),
        *(b for launch in program.launches for b in find_buffers(launch)),
    ]
    return Details(hints=tuple(_buffer_hints(placer, buffers)))


def of_program(placer: Placer, report: ProgramReport, program: Program) -> Details:
    buffers = [*report.tensors, *(buffer for launch in report.launches for buffer in launch.buffers)]
    notes = [note for launch in report.launches for note in launch.notes]
    hinted = [_briefly(note) for note in notes if note.kind in _HINTED]
    for launch, source in zip(report.launches, program.launches, strict=True):
        hinted += _plain_copies(launch, [copy.location for copy in find_all(source.body, Copy)])
    drawn = [(own[0].line, tile) for tile in buffers if tile.layout and (own := placer.own(tile.location))]
    return _of_build(placer, report, "") + Details(
        hints=(*_buffer_hints(placer, buffers), *_at_lines(placer, hinted, are_hints=True)),
        notes=tuple(_at_lines(placer, notes)),
        pictures=tuple(picture_of(line, tile) for line, tile in drawn),
    )


def of_plan(placer: Placer, report: ProgramReport, role: str) -> Details:
    """A formula's program has lines of its own, so a launch's notes go to the store that the launch computes."""
    schedule = [note for note in report.notes if note.kind == "schedule"]
    notes, hinted = list(schedule), []
    for note, launch in zip(reversed(schedule), reversed(report.launches), strict=False):
        worth = [each for each in launch.notes if each.kind in ("pipeline", "instruction")]
        notes += [Note(note.location, each.kind, each.text) for each in worth]
        matmuls = {each.text.partition(" on ")[0]: None for each in worth if "mma" in each.text.partition(" ")[0]}
        hinted.append(Note(note.location, "schedule", "; ".join([note.text, *matmuls])))
    notes += [note for note in report.notes if note.kind in ("saved", "recomputed")]
    notes = [Note(note.location, f"{role} {note.kind}".strip(), note.text) for note in notes]
    hints = () if role else tuple(_at_lines(placer, reversed(hinted), are_hints=True))
    remarks = (note for launch in report.launches for note in launch.notes if note.kind == "remark")
    prefix = f"In the {role} pass: " if role else ""
    return _of_build(placer, report, role) + Details(
        hints=hints,
        notes=tuple(_at_lines(placer, notes)),
        problems=tuple(placer.problem("Hint", prefix + note.text) for note in remarks),
    )


def of_outputs(function: ast.FunctionDef, plan: Plan, values: Values) -> Details:
    """A formula's graph keeps no place for a new tensor, so that is where its name is first assigned."""
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    lines = {name.id: name.lineno for name in reversed(names)}
    outputs = [(lines[each.name], each) for each in plan.formula.outputs if each.name in lines]
    hints = []
    for line, output in outputs:
        name = f"{output.name}: " if sum(line == other for other, _ in outputs) > 1 else ""
        hints.append(LineNote(line, "layout", f"{name}global {output.dtype}{shape_of(output, values)}"))
    return Details(hints=tuple(hints))


def of_tile_source(name: str, text: str) -> Details:
    return Details(listings=(Listing("tile source", f"{name}_tiles.py", text),))


def _of_build(placer: Placer, report: ProgramReport, role: str) -> Details:
    launches, totals = report.launches, []
    for number, launch in enumerate(launches, 1):
        heading = f"{report.name} on {report.target}" + (f", launch {number}" if launches[1:] else "")
        totals.append("\n".join([heading, *(f"{label:<16}{text}" for label, text in launch.totals)]))
    registers = max(each.registers or (each.estimate.registers if each.estimate else 0) for each in launches)
    parts = [f"{len(launches)} launches"] if launches[1:] else []
    parts.append(f"{'about ' * any(each.registers is None for each in launches)}{registers} registers")
    parts += [f"{spilled} bytes spilled"] if (spilled := max(each.spilled_bytes or 0 for each in launches)) else []
    parts.append(f"{in_bytes(max(each.shared_bytes for each in launches))} shared")
    if estimates := [each.estimate for each in launches if each.estimate]:
        seconds, flops = sum(each.seconds for each in estimates), sum(each.flops for each in estimates)
        rate = f" ({rounded(flops / seconds / 1e12, 3)} TFLOP/s)" if flops else ""
        parts.append(f"about {rounded(seconds * 1e6, 3)} us{rate}")
    title = f"{role or report.target}: {', '.join(parts)}"
    suffix = ".cu" if report.target.startswith("cuda") else "_triton.py"
    remarks = (note for note in report.notes if note.kind == "remark")
    prefix = f"In the {role} pass: " if role else ""
    return Details(
        totals=tuple(totals),
        listings=(Listing(title, report.name + suffix, report.source),),
        problems=tuple(placer.problem("Hint", prefix + note.text, note.location) for note in remarks),
    )


def _buffer_hints(placer: Placer, buffers: Iterable[BufferReport]) -> Iterator[LineNote]:
    """A buffer is named only where its line has several, or does not declare it."""
    lines: dict[int, dict[tuple[str, str], bool]] = defaultdict(dict)
    for buffer in buffers:
        shape = f"[{', '.join(map(str, buffer.shape))}]" if buffer.shape else ""
        stages = counted(buffer.stages, "stage") if buffer.stages > 1 else None
        text = ", ".join(filter(None, [f"{buffer.scope} {buffer.dtype}{shape}", stages, buffer.layout_in_words]))
        for place in placer.own(buffer.location)[:1] if _is_declared(buffer) else ():
            lines[place.line][buffer.name, text] = place is buffer.location
    for line, found in lines.items():
        are_named = len({name for name, _ in found}) > 1
        for (name, text), is_declared_here in found.items():
            yield LineNote(line, "layout", f"{name}: {text}" if are_named or not is_declared_here else text)


def _is_declared(buffer: BufferReport) -> bool:
    """By the user, unlike the table of a list of tensors, or a variable that a search needs."""
    text = linecache.getline(buffer.location.file, buffer.location.line) if buffer.location else ""
    return bool(re.search(rf"\b{re.escape(buffer.name)}\b|\.alloc_|\.empty", text)) and "TensorList" not in text


def _briefly(note: Note) -> Note:
    """The rest of a rotation's note is the same every time."""
    return Note(note.location, note.kind, "rotated") if note.text.startswith("rotated:") else note


def _plain_copies(launch: LaunchReport, copies: list[Location | None]) -> Iterator[Note]:
    """Copies that are no TMA instruction are told by their widest accesses."""
    told = {note.location for note in launch.notes if note.kind == "instruction" and note.text.startswith("TMA")}
    for where in (where for where in copies if where not in told and launch.estimate):
        widest: dict[str, int] = {}
        for access in (access for access in launch.accesses if access.location == where):
            name = access.instruction or f"{access.scope} {'loads' if access.verb == 'reads' else 'stores'}"
            widest[name] = max(access.bytes, widest.get(name, 0))
        text = ", ".join(f"{name} of {counted(size, 'byte')}" for name, size in widest.items())
        yield Note(where, "instruction", text or "in registers")


def _at_lines(placer: Placer, notes: Iterable[Note], are_hints: bool = False) -> Iterator[LineNote]:
    """A hover also has the notes of the macros that its line calls."""
    for note in notes:
        for place in placer.own(note.location)[: 1 if are_hints else None]:
            yield LineNote(place.line, note.kind, note.text)
