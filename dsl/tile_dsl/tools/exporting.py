"""An explanation, or a refusal, as the JSON of `tile-ops explain --json`. Fields are named here, and nowhere else."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tile_dsl.ir.errors import Location, TileError
from tile_dsl.tools.buffers import BufferReport
from tile_dsl.tools.explanation import Explanation, LaunchReport, ProgramReport

VERSION = 1  # rises when a field goes or changes its meaning, not when one is added

_ACCESS = ("buffer", "scope", "verb", "instruction", "bytes", "is_reached", "ways", "efficiency")
_ESTIMATE = ("blocks", "resident", "waves", "flops", "memory_bytes", "seconds", "bound", "is_guess")


def explanation_as_json(explanation: Explanation) -> dict[str, Any]:
    return {"version": VERSION, "target": explanation.target, "programs": list(map(_program, explanation.programs))}


def refusal_as_json(error: TileError) -> dict[str, Any]:
    return {"version": VERSION, "error": _placed([error], "message", "remedy")[0]}


def _fields(item: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(item, name) for name in names}


def _location(location: Location | None) -> dict[str, Any] | None:
    if location is None:
        return None
    return _fields(location, "file", "line", "column", "end_column") | {"caller": _location(location.caller)}


def _placed(items: Iterable[Any], *names: str) -> list[dict[str, Any]]:
    return [_fields(item, *names) | {"location": _location(item.location)} for item in items]


def _buffer(buffer: BufferReport) -> dict[str, Any]:
    return _placed([buffer], "name", "shape", "dtype", "scope", "stages")[0] | {"layout": buffer.layout_in_words}


def _launch(launch: LaunchReport) -> dict[str, Any]:
    return _placed([launch], "threads", "shared_bytes", "registers", "spilled_bytes")[0] | {
        "buffers": list(map(_buffer, launch.buffers)),
        "notes": _placed(launch.notes, "kind", "text"),
        "accesses": _placed(launch.accesses, *_ACCESS),
        "estimate": launch.estimate and _fields(launch.estimate, *_ESTIMATE),
    }


def _program(program: ProgramReport) -> dict[str, Any]:
    return _fields(program, "name", "source", "tile_source") | {
        "tensors": list(map(_buffer, program.tensors)),
        "notes": _placed(program.notes, "kind", "text"),
        "launches": list(map(_launch, program.launches)),
    }
