"""`explain`: the user's source beside what the compiler made of it."""

from __future__ import annotations

import linecache
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tile_dsl.backends import cuda, triton
from tile_dsl.backends.cuda.codegen import nvrtc
from tile_dsl.backends.cuda.cost.estimate import ASSUMED_SIZE, Estimate, datasheet_for, estimate_launch
from tile_dsl.backends.cuda.lower.warp_specialization import specialise_warps
from tile_dsl.backends.cuda.memory.allocate import shared_bytes
from tile_dsl.backends.cuda.nodes import Intrinsic
from tile_dsl.backends.cuda.pipeline import Schedule, schedule
from tile_dsl.backends.cuda.schedule.grid import place_blocks
from tile_dsl.backends.interface import Lowered, Options
from tile_dsl.formulas.graph.nodes import Reduce, Tensor, elementwise
from tile_dsl.formulas.graph.nodes import walk as walk_formula
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.ir.errors import Location, Remark, TileError
from tile_dsl.ir.evaluate import evaluate
from tile_dsl.ir.expr import Var
from tile_dsl.ir.stmt import Block, Launch
from tile_dsl.ir.visit import find_all, walk
from tile_dsl.jit.formulas.kernel import FormulaKernel
from tile_dsl.jit.formulas.listing import float_inputs
from tile_dsl.jit.formulas.plans import Derivation, Plan
from tile_dsl.runtime.stack import call_with_room
from tile_dsl.targets.architectures import Datasheet, architecture_named
from tile_dsl.targets.selection import Target, gpu_target
from tile_dsl.tools.accesses import Access, find_accesses
from tile_dsl.tools.buffers import BufferReport, find_buffers
from tile_dsl.tools.notes import Note, take_notes
from tile_dsl.tools.subject import Subject, cuda_target, find_subject
from tile_dsl.tools.wording import by, counted, in_bytes, rounded

_Line = tuple[str, int]
_LONGEST_GAP = 8  # lines with no statement of the program, beyond which they are left out


@dataclass(frozen=True)
class LaunchReport:
    """One launch. `registers` and `spilled_bytes` are a thread's, from ptxas; None where it could not be asked.

    One that goes through Triton has no `accesses` and no `estimate`.
    """

    notes: tuple[Note, ...]
    accesses: tuple[Access, ...]
    threads: int
    shared_bytes: int
    registers: int | None
    spilled_bytes: int | None
    estimate: Estimate | None
    location: Location | None
    buffers: tuple[BufferReport, ...]
    totals: tuple[tuple[str, str], ...] = ()  # the table that is printed below its lines

    @property
    def bank_conflicts(self) -> tuple[Access, ...]:
        return tuple(access for access in self.accesses if (access.ways or 1) > 1)


@dataclass(frozen=True, repr=False)
class ProgramReport:
    """One tile program. `notes` are those of no single launch: ptxas's remarks, and a formula's schedule.

    `source` is what was generated for the target. A formula's programs also have the `tile_source` that they came from.
    """

    name: str
    target: str
    tensors: tuple[BufferReport, ...]
    launches: tuple[LaunchReport, ...]
    notes: tuple[Note, ...]
    source: str
    text: str
    tile_source: str | None = None


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it to read it. Only a formula has several programs."""

    target: str
    programs: tuple[ProgramReport, ...]
    text: str

    @property
    def launches(self) -> tuple[LaunchReport, ...]:
        return tuple(launch for program in self.programs for launch in program.launches)

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


def explain(kernel: Any, /, *arguments: Any, target: str | None = None, **keywords: Any) -> Explanation:
    """What the CUDA back end makes of each line of a kernel, what that uses, and how long it should take.

    Args:
        kernel: A function under `jit`, a compiled kernel, `kernel[grid, block]`, or a @T.prim_func.
        arguments: Those of a call. Only the shapes and dtypes of tensors count, and sizes by name may stand for them.
        target: Such as "cuda:sm_80". By default this machine's GPU, or Hopper if it has none. Where
            Blackwell's default, as in "auto:sm_100", is Triton, this shows what the kernel uses, with no estimate.
    """
    if isinstance(kernel, FormulaKernel):
        return _explain_formula(kernel, arguments, keywords, target)
    program = explain_program(find_subject(kernel, arguments, keywords), target)
    return Explanation(program.target, (program,), program.text)


def explain_program(subject: Subject, target: str | None) -> ProgramReport:
    objections: tuple[Remark, ...] = ()
    if undecided := subject.open_target(target):
        chosen, objections = subject.kernel._executable._compiler.choose(undecided, subject.assumptions(undecided))
        if chosen.kind == "triton":
            return _explain_triton(subject, chosen)
    return call_with_room(_explain, subject, subject.cuda_target(target), objections)


def explain_plan(plan: Plan, values: Values, target: Target) -> ProgramReport:
    """One of a formula's programs. A note on its schedule is placed at the first store that it names."""
    program = explain_program(find_subject(plan.kernel, plan.meta_arguments(values), {}), str(target))
    stores = {store.target.name: store.location for store in reversed(plan.formula.stores)}
    notes = []
    for text in plan.source.notes:
        places = (stores.get(name) for name in text.partition(", in tiles of ")[0].split(", "))
        notes.append(Note(next(filter(None, places), plan.formula.location), "schedule", text))
    notes += [Note(remark.location, "remark", remark.message) for remark in plan.source.remarks]
    return replace(program, notes=(*notes, *program.notes), tile_source=plan.source.text)


def _explain_formula(
    kernel: FormulaKernel, arguments: tuple[Any, ...], keywords: dict[str, Any], asked: str | None
) -> Explanation:
    """What the schedule fused, stored and saved; and then each of its programs."""
    target = cuda_target(asked, kernel._variants.settings.target)
    root, plans, values = kernel.plans(arguments, keywords, target)
    lines, programs = [f"{root.formula.name} on {target}"], []
    for plan in plans:
        program = explain_plan(plan, values, target)
        notes = [("schedule", note) for note in plan.source.notes] + [("remark", str(r)) for r in plan.source.remarks]
        saved = saving_notes(root, plan) if plan is plans[-1] and plans[1:] else []
        lines += ["", plan.source.name, *_table(notes + [(note.kind, note.text) for note in saved])]
        programs.append(replace(program, notes=(*program.notes, *saved)))
    return Explanation(str(target), tuple(programs), "\n\n".join(["\n".join(lines), *(each.text for each in programs)]))


def saving_notes(root: Derivation, backward: Plan) -> list[Note]:
    parameters = [backward.formula.parameters[at] for at in backward.source.positions]
    seeds = backward.formula.inputs[-len(root.floats) :]
    saved = [item.name for item in parameters if isinstance(item, Tensor) and item not in seeds]
    kept = root.saving(float_inputs(root)).loads
    stores = [store.canonical() for store in root.formula.stores]
    sums = [node for node in walk_formula(store.value for store in stores) if isinstance(node, Reduce)]
    again = [node for node in sums if not any(node in elementwise([each]) for each in kept)]
    why = "reductions that no gradient reads, or that are larger than an output, are not saved"
    return [
        Note(root.formula.location, "saved", ", ".join(saved) or "nothing"),
        *[Note(root.formula.location, "recomputed", f"{len(again)} of {len(sums)}: {why}")] * bool(again),
    ]


def local_datasheet(target: Target) -> Datasheet:
    """A typical GPU of the architecture, with as many SMs as this machine's if that is one."""
    is_here = torch.cuda.is_available() and gpu_target(torch.cuda.current_device()) == target
    return datasheet_for(
        target.architecture, torch.cuda.get_device_properties().multi_processor_count if is_here else None
    )


def _explain(subject: Subject, target: Target, objections: tuple[Remark, ...]) -> ProgramReport:
    program, assumptions, datasheet = subject.program, subject.assumptions(target), local_datasheet(target)
    assumed = dict.fromkeys(subject.unknown_sizes, ASSUMED_SIZE)
    sizes = {**assumed, **subject.sizes}
    source = cuda.generate(program, target, assumptions, subject.options)
    used, remarks = _ask_ptxas(source, target, subject.options)
    remarks += map(str, objections)
    reports = []
    for launch, plan in zip(program.launches, source.kernels, strict=True):
        scheduled = schedule(program, launch, target, assumptions)
        grid, indices = place_blocks(scheduled.context)
        lowered = specialise_warps(scheduled.context, scheduled.body, scheduled.occupancy, indices)
        accesses = find_accesses(lowered, plan.threads, grid, sizes)
        notes = take_notes(scheduled, lowered, accesses)
        registers, spilled = used.get(plan.symbol, (None, None))
        estimate = estimate_launch(scheduled, sizes, datasheet, used.get(plan.symbol))
        figures = plan.threads, plan.shared_bytes, registers, spilled
        buffers = tuple(find_buffers(launch, scheduled.context))
        report = LaunchReport(tuple(notes), tuple(accesses), *figures, estimate, launch.location, buffers)
        reports.append(replace(report, totals=tuple(_totals(report, scheduled, lowered, sizes, datasheet))))
    if assumed:
        remarks.append(f"Not given, and taken as {ASSUMED_SIZE}: {', '.join(var.name for var in assumed)}.")
    return _program_report(subject, target, reports, remarks, source)


def _program_report(
    subject: Subject, target: Target, reports: list[LaunchReport], remarks: list[str], lowered: Lowered
) -> ProgramReport:
    program, lines = subject.program, [f"{subject.name} on {target}"]
    for launch, report in zip(program.launches, reports, strict=True):
        lines += [*_listing(launch, report.notes), "", *_table(report.totals)]
    lines += _table([("remark", text) for text in remarks])
    tensors, notes = tuple(map(BufferReport.of, program.tensors)), tuple(Note(None, "remark", text) for text in remarks)
    return ProgramReport(subject.name, str(target), tensors, tuple(reports), notes, lowered.source, "\n".join(lines))


def _explain_triton(subject: Subject, target: Target) -> ProgramReport:
    compiler, assumptions = subject.kernel._executable._compiler, subject.assumptions(target)
    lowered, architecture = compiler.lower(target, assumptions), architecture_named(target.architecture)
    usages, reports = triton.usage(lowered, target), []
    for launch, plan in zip(subject.program.launches, lowered.kernels, strict=True):
        used = usages[plan.symbol]
        notes = [Note(launch.location, "instruction", name) for name in sorted(used.instructions)]
        notes += [Note(launch.location, "pipeline", counted(used.stages, "stage"))] * (used.stages > 0)
        figures = plan.threads, used.shared_bytes, used.registers, used.spilled_bytes
        totals = (
            ("block", f"{plan.threads} threads"),
            ("shared memory", f"{in_bytes(used.shared_bytes)} of {in_bytes(architecture.shared_bytes)}"),
            ("tensor memory", f"{used.tensor_columns} of {architecture.tensor_columns} columns"),
            ("registers", f"{used.registers} a thread"),
            ("spills", f"{used.spilled_bytes} bytes a thread" if used.spilled_bytes else "none"),
        )
        reports.append(
            LaunchReport(tuple(notes), (), *figures, None, launch.location, (*find_buffers(launch),), totals)
        )
    remarks = [remark.message for remark in compiler.compile(target, assumptions, target).remarks]
    remarks.append(f'Triton chooses the layouts. For the CUDA back end\'s, use the target "cuda:{architecture.name}".')
    return _program_report(subject, target, reports, remarks, lowered)


def _ask_ptxas(source: Lowered, target: Target, options: Options) -> tuple[dict[str, tuple[int, int]], list[str]]:
    try:
        nvrtc.version()
    except TileError:
        return {}, ["Without NVRTC, registers are estimated and spills unknown. See `tile-ops doctor`."]
    used, built = nvrtc.resources(source, target, options)
    return used, [remark.message for remark in built.remarks]


def callers(location: Location | None) -> Iterator[Location]:
    while location:
        yield location
        location = location.caller


def _listing(launch: Launch, notes: Iterable[Note]) -> Iterator[str]:
    """The launch's own lines, and then those of the macros that it calls."""
    by_line: dict[_Line, dict[Note, None]] = defaultdict(dict)
    for note in notes:
        if where := note.location or launch.location:
            by_line[where.file, where.line][replace(note, location=None)] = None
    places = [place for stmt in walk([launch]) for place in callers(stmt.location)]
    files: dict[str, set[int]] = defaultdict(set)
    for file, line in [*((place.file, place.line) for place in places), *by_line]:
        files[file].add(line)
    for file, numbers in files.items():
        start = launch.location.line if launch.location else 0
        for first, last in sorted(_stretches(file, sorted(numbers)), key=lambda ends: not ends[0] <= start <= ends[1]):
            yield from ("", _short(file))
            texts = [linecache.getline(file, number).rstrip() for number in range(first, last + 1)]
            for number, text in enumerate(textwrap.dedent("\n".join(texts)).split("\n"), first):
                yield f"{number:>5}  {text}".rstrip()
                indent = " " * (len(text) - len(text.lstrip()) + 9)
                yield from (f"{indent}| {note.kind}: {note.text}" for note in by_line.get((file, number), ()))


def _short(file: str) -> str:
    relative = os.path.relpath(file)
    return file if relative.startswith("..") else relative


def _stretches(file: str, numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Runs of lines, each continued until its last statement's brackets are closed."""
    first = numbers[0]
    for number, following in zip(numbers, [*numbers[1:], None], strict=True):
        between = [linecache.getline(file, line).lstrip() for line in range(number + 1, following or 0)]
        if following is None or len(between) >= _LONGEST_GAP or any(text.startswith("def ") for text in between):
            last, text = number, linecache.getline(file, number)
            while sum(map(text.count, "([")) > sum(map(text.count, ")]")) and last < number + _LONGEST_GAP:
                last += 1
                text += linecache.getline(file, last)
            yield first, last
            first = following or 0


def _table(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{label:<16}{text}" for label, text in rows]


def _totals(
    report: LaunchReport, scheduled: Schedule, lowered: Block, sizes: Mapping[Var, int], datasheet: Datasheet
) -> list[tuple[str, str]]:
    context, estimate = scheduled.context, report.estimate
    assert estimate is not None
    added = report.threads - context.launch.threads
    threads = f"{report.threads} threads" + (f" ({added} added for the producer)" if added > 0 else "")
    grid = by(max(0, evaluate(size, sizes)) for size in context.launch.grid)
    blocks = "1 block" if grid == "1" else f"{grid} blocks"
    tiles = [(tile.name, shared_bytes(context, tile)) for tile in context.offsets if tile.location]
    parts = ", ".join(f"{name} {in_bytes(size)}" for name, size in tiles)
    if sum(size for _, size in tiles) > report.shared_bytes:
        parts += "; some share their bytes"
    memory = f"{in_bytes(report.shared_bytes)} of {in_bytes(context.architecture.shared_bytes)}"
    registers = f"{report.registers or f'about {estimate.registers}'} a thread"
    calls = find_all(lowered, Intrinsic)
    if shares := sorted({int(c.template[0]) for c in calls if c.function in ("grow_registers", "shrink_registers")}):
        registers += f" at the start; the thread groups then trade them, to {' and '.join(map(str, shares))}"
    spills = {None: "unknown", 0: "none"}.get(report.spilled_bytes, f"{report.spilled_bytes} bytes a thread")
    return [
        ("grid", f"{blocks} of {threads}; {estimate.resident} an SM, in {counted(estimate.waves, 'wave')}"),
        ("shared memory", memory + (f": {parts}" if parts else "")),
        ("registers", registers),
        ("spills", spills),
        ("bank conflicts", _conflicts(report)),
        *_roofline(estimate, datasheet),
    ]


def _conflicts(report: LaunchReport) -> str:
    def place(access: Access) -> str:
        return access.buffer + (f" at line {access.location.line}" if access.location else "")

    worst = {place(access): access.ways for access in sorted(report.bank_conflicts, key=lambda a: a.ways or 0)}
    unknown = [place(a) for a in report.accesses if a.scope == "shared" and a.is_reached and a.ways is None]
    parts = [f"{ways}-way on {where}" for where, ways in reversed(worst.items())]
    return ", ".join(parts + [f"unknown on {where}" for where in dict.fromkeys(unknown)]) or "none"


def _roofline(estimate: Estimate, datasheet: Datasheet) -> list[tuple[str, str]]:
    def micro(seconds: float) -> str:
        return f"{rounded(seconds * 1e6, 3)} us"

    matmuls = f"{rounded(estimate.flops / 1e9, 4)} GFLOP of matmuls take {micro(estimate.matmul_seconds)}; "
    memory = f"{in_bytes(estimate.memory_bytes)} of memory take {micro(estimate.memory_seconds)}"
    rate = f" ({rounded(estimate.flops / estimate.seconds / 1e12, 3)} TFLOP/s)" if estimate.flops > 0 else ""
    guess = "; the length of a loop is guessed" if estimate.is_guess else ""
    return [
        ("roofline", f"{datasheet.name}: {matmuls * (estimate.flops > 0)}{memory}"),
        ("estimate", f"{micro(estimate.seconds)}{rate}, bound by {estimate.bound}{guess}"),
    ]
