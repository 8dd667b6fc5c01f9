"""`timeline`: runs a kernel that stamps its warps' activities, and turns the stamps into spans of time."""

from __future__ import annotations

import json
import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tile_dsl.backends.cuda.cost.estimate import datasheet_for
from tile_dsl.backends.cuda.lower import stamps
from tile_dsl.backends.cuda.lower.stamps import Activity
from tile_dsl.backends.interface import Assumptions, Site
from tile_dsl.ir.errors import Location, Remark, TileError
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.stmt import Launch
from tile_dsl.ir.visit import find_all
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.compilation import Artifact, Compiler
from tile_dsl.runtime.placement import Placement
from tile_dsl.targets.architectures import WARP, WARPGROUP
from tile_dsl.targets.selection import Target, device_type, resolve_target
from tile_dsl.tools.subject import Subject, find_subject
from tile_dsl.tools.wording import counted

_FORMAT = "tile-ops timeline 1"
_IN_FLIGHT = "matmul in flight"
_SHORTEST_SHOWN = 0.005  # as a share of a role's time


@dataclass(frozen=True)
class Span:
    """What a warp did from `start` to `end`, in nanoseconds. Blocks count along the grid's first axis first."""

    launch: int
    block: int
    warp: int
    role: str
    activity: str
    start: int
    end: int
    location: Location | None = None
    buffer: str = ""


@dataclass(frozen=True, repr=False)
class Timeline:
    """A warp's `spans` follow each other. `matmuls` run beside them, each from its issue until its wait returned."""

    name: str
    target: str
    spans: tuple[Span, ...]
    matmuls: tuple[Span, ...]
    remarks: tuple[Remark, ...]
    outputs: tuple[torch.Tensor, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace that ui.perfetto.dev opens: a process for each block, and a thread for each warp."""
        trace = {"traceEvents": list(self._events()), "displayTimeUnit": "ns", "otherData": {"format": _FORMAT}}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def _events(self) -> Iterator[dict[str, Any]]:
        processes: dict[tuple[int, int], int] = {}
        threads: set[int] = set()
        for span in self.spans + self.matmuls:
            if (span.launch, span.block) not in processes:
                process = processes[span.launch, span.block] = len(processes) + 1
                name = f"{self.name}{self._launch_name(span.launch)}, block {span.block}"
                yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
            process, is_matmul = processes[span.launch, span.block], span.activity == _IN_FLIGHT
            ids = {"pid": process, "tid": 1000 * process + 2 * span.warp + (not is_matmul)}
            if ids["tid"] not in threads:
                threads.add(ids["tid"])
                name = f"warp {span.warp:02} " + ("and its warpgroup's matmuls" if is_matmul else f"({span.role})")
                yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}
            details = {"buffer": span.buffer} if span.buffer else {}
            if where := span.location:
                details |= {"line": str(where), "source": linecache.getline(where.file, where.line).strip()}
            # A nanosecond short, so that no rounding makes a reader take the next span for a nested one.
            times = {"ts": span.start / 1000, "dur": max(0, span.end - span.start - 1) / 1000}
            yield {"ph": "X", "name": span.activity, "cat": span.role, **ids, **times, "args": details}

    def _launch_name(self, launch: int) -> str:
        return f", launch {launch + 1}" if self.spans[-1].launch else ""

    def __str__(self) -> str:
        """Each role's time, by activity and line."""
        is_emulated = self.target.startswith("emulator")
        lines = [
            f"{self.name} on {self.target}" + (": times are counts of stamps, not measured" if is_emulated else "")
        ]
        roles: dict[tuple[int, str], list[Span]] = defaultdict(list)
        for span in self.spans:
            roles[span.launch, span.role].append(span)
        for (launch, role), spans in roles.items():
            tracks, total = {(span.block, span.warp) for span in spans}, _duration(spans) or 1
            warps, blocks = len({warp for _, warp in tracks}), len({block for block, _ in tracks})
            lines.append(
                f"\n{role}{self._launch_name(launch)}: {counted(warps, 'warp')}, "
                f"{total / len(tracks) / 1000:.2f} us on average in {counted(blocks, 'block')}"
            )
            times: Counter[tuple[str, str]] = Counter()
            for span in spans:
                times[span.activity, _source(span.location)] += span.end - span.start
            shares = [(time / total, *key) for key, time in times.most_common() if time >= _SHORTEST_SHOWN * total]
            lines += [f"  {share:6.1%}  {activity:<26}{source}".rstrip() for share, activity, source in shares]
            if matmuls := [span for span in self.matmuls if (span.launch, span.role) == (launch, role)]:
                leaders = {(span.block, span.warp) for span in matmuls}
                whole = _duration([span for span in spans if (span.block, span.warp) in leaders]) or 1
                lines.append(f"  A warpgroup has a matmul in flight for {_duration(matmuls) / whole:.0%} of its time.")
        return "\n".join(lines + [f"\nRemark: {remark}" for remark in self.remarks])

    __repr__ = __str__


def _duration(spans: Sequence[Span]) -> int:
    return sum(span.end - span.start for span in spans)


def _source(where: Location | None) -> str:
    return f"line {where.line}: {linecache.getline(where.file, where.line).strip()[:70]}" if where else ""


class _Recalling(Compiler):
    """Keeps the build that a call chose, whose sites the stamps refer to."""

    artifact: Artifact | None = None

    def compile(self, target: Target, assumptions: Assumptions, machine: Target) -> Artifact:
        self.artifact = super().compile(target, assumptions, machine)
        return self.artifact


def timeline(
    kernel: Any,
    /,
    *arguments: Any,
    target: str | None = None,
    sampled_blocks: int = 4,
    most_spans: int = 4096,
    **keywords: Any,
) -> Timeline:
    """Measures when each warp loads, multiplies and waits. Written arguments end as after one call.

    Args:
        kernel: As for `explain`. Tensors that are not given are made up: random floats, and integers of zero.
        target: "cuda", or "emulator" for the order of events without a GPU. By default that of a plain call.
        sampled_blocks: How many blocks are recorded. They are spread evenly over the grid.
        most_spans: How many spans are kept of each warp.
    """
    for name, value in (("sampled_blocks", sampled_blocks), ("most_spans", most_spans)):
        if type(value) is not int or value < 1:
            raise TileError(f"`{name}` is {value!r}.", remedy="Give a positive integer.")
    subject = find_subject(kernel, arguments, keywords)
    chosen, device = _where_to_run(subject, target)
    program, records = stamps.with_records(subject.program, sampled_blocks, most_spans + 1)
    if records.size >= 2**28:
        message = f"{most_spans} spans for each warp of {sampled_blocks} blocks would take {records.size >> 27} GiB."
        raise TileError(message, remedy="Ask for fewer blocks or fewer spans.")
    compiler = _Recalling(program, subject.options)
    launch = _launcher.Launcher(compiler.encoder.signature(), partial(Placement, compiler, chosen))
    inputs = subject.arguments(device)
    recorded = torch.zeros(records.static_shape, dtype=torch.int64, device=device)
    written = [inputs[position] for position in subject.kernel._written]
    with torch.no_grad():
        if chosen.kind == "cuda":  # a first run finds its instructions and tensor maps in no cache
            originals = [tensor.clone() for tensor in written]
            launch(*inputs, torch.zeros_like(recorded))
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
            torch.cuda.synchronize(device)  # or the first blocks would start early, and wait for that run
        outputs = launch(*inputs, recorded)
    torch.autograd.graph.increment_version(written)
    words = recorded.cpu().numpy()
    if compiler.artifact is None or not words[..., stamps.COUNT].any():
        raise TileError(f"`{subject.name}` ran no block, so there is no timeline.", remedy="Give sizes above zero.")
    spans, matmuls = _read(words, compiler.artifact.sites, program.launches, datasheet_for(chosen.architecture).hertz)
    remarks = tuple(remark for remark in compiler.artifact.remarks if remark.location is None)
    if (needed := int(words[..., stamps.COUNT].max()) - 1) > most_spans:
        remarks += (Remark(f"Only the first {most_spans} of a warp's {needed} spans were kept. Raise `most_spans`."),)
    return Timeline(subject.name, str(chosen), spans, matmuls, remarks, tuple(outputs))


def _where_to_run(subject: Subject, asked: str | None) -> tuple[Target, str]:
    tensors = [value for value in subject.given.values() if isinstance(value, torch.Tensor) and not value.is_meta]
    target = resolve_target(asked or subject.kernel._target, tensors[0].device if tensors else None)
    if target.kind == "auto":  # only the CUDA back end can keep time
        is_emulated = device_type(target, tensors[0].device if tensors else None) == "cpu"
        target = Target("emulator" if is_emulated else "cuda", target.architecture)
    if target.kind not in ("cuda", "emulator") or (target.kind == "cuda" and not torch.cuda.is_available()):
        why = "torch sees none" if target.kind == "cuda" else f"this call would run on {target}"
        raise TileError(
            f"A timeline is measured on an NVIDIA GPU, but {why}.",
            remedy='Use CUDA tensors. With no GPU, the target "emulator" gives the order of events, without times.',
        )
    return target, str(tensors[0].device) if tensors else device_type(target)


def _read(
    words: Any, sites: Sequence[Site], launches: Sequence[Launch], nominal_hertz: float
) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
    """Warps of a block share a cycle counter. The GPU's coarser clock places the blocks, and gives a cycle's length."""
    tracks = {tuple(map(int, index)): words[tuple(index)] for index in np.argwhere(words[..., stamps.COUNT] > 0)}
    kept = {key: track[stamps.HEADER_WORDS :][: track[stamps.COUNT]] for key, track in tracks.items()}
    # A counter has 32 bits, so only differences mean anything.
    cycles = {key: np.cumsum(np.diff(own, prepend=own[0]) % 2**32) for key, own in kept.items()}
    whole = [key for key, track in tracks.items() if len(kept[key]) == track[stamps.COUNT]]
    elapsed = sum(int(tracks[key][stamps.ENDED] - tracks[key][stamps.STARTED]) for key in whole)
    period = elapsed / max(1, sum(int(cycles[key][-1]) for key in whole)) or 1e9 / nominal_hertz
    starts = {}
    for key in tracks:
        first = (*key[:2], 0)
        lag = (int(kept[key][0]) - int(kept[first][0]) + 2**31) % 2**32 - 2**31
        starts[key] = int(tracks[first][stamps.STARTED]) + round(lag * period)
    origin = min(starts.values())
    spans: list[Span] = []
    matmuls: list[Span] = []
    events = {key: (own[:-1] >> 32).tolist() for key, own in kept.items()}
    for number, launch in enumerate(launches):
        keys = [key for key in tracks if key[0] == number]
        activities: dict[int, set[int]] = defaultdict(set)
        for key in keys:
            activities[key[2]] |= {event % stamps.DIGIT for event in events[key]}
        roles = _roles(launch, activities)
        for key in (key for key in keys if key[2] in roles):
            times = ((cycles[key] * period).round().astype(np.int64) + (starts[key] - origin)).tolist()
            warp = Span(number, int(tracks[key][stamps.BLOCK]), key[2], roles[key[2]], "", 0, 0)
            own, flights = _spans(warp, events[key], times, sites)
            spans += own
            matmuls += flights if warp.warp % (WARPGROUP // WARP) == 0 else []
    return tuple(spans), tuple(matmuls)


def _roles(launch: Launch, activities: Mapping[int, set[int]]) -> dict[int, str]:
    """Each warp is named by what its group does. Those that only fill the added producer's warpgroup are left out."""
    thread_groups = [stmt.members for stmt in find_all(launch.body, ThreadGroup) if len(stmt.members) >= WARP]
    groups: dict[tuple[bool, ...], list[int]] = defaultdict(list)
    for warp, own in activities.items():
        if warp * WARP < launch.threads or Activity.LOAD in own:
            groups[
                tuple(warp * WARP in thread_group for thread_group in (range(launch.threads), *thread_groups))
            ].append(warp)
    roles: dict[int, str] = {}
    for warps in groups.values():
        done = set().union(*(activities[warp] for warp in warps))
        only_loads = Activity.LOAD in done and not done & {Activity.STORE, Activity.MULTIPLY, Activity.ISSUE_MATMUL}
        roles |= dict.fromkeys(warps, "worker" if len(groups) == 1 else "producer" if only_loads else "consumer")
    return roles


def _spans(warp: Span, events: list[int], times: list[int], sites: Sequence[Site]) -> tuple[list[Span], list[Span]]:
    spans: list[Span] = []
    matmuls: list[Span] = []
    issued: list[Span] = []
    for event, start, end in zip(events, times, times[1:], strict=False):
        activity, pending = Activity(event % stamps.DIGIT), event // stamps.DIGIT % stamps.DIGIT
        site, name = sites[event // stamps.DIGIT**2], activity.name.lower().replace("_", " ")
        span = replace(warp, activity=name, start=start, end=end, location=site.location, buffer=site.buffer)
        if spans and spans[-1].activity == "wait for load" and not spans[-1].location:
            spans[-1] = replace(spans[-1], location=span.location)  # cp.async is waited for at the barrier after it
        if activity == Activity.ISSUE_MATMUL:
            issued.append(span)
        elif activity == Activity.WAIT_FOR_MATMUL and issued:
            span = replace(span, location=issued[0].location, buffer=issued[0].buffer)
        while activity == Activity.WAIT_FOR_MATMUL and len(issued) > pending:  # they run in the order of their issue
            matmul = issued.pop(0)
            begins = max(matmul.start, matmuls[-1].end if matmuls else 0)
            matmuls.append(replace(matmul, activity=_IN_FLIGHT, start=begins, end=end))
            span = replace(span, location=matmul.location, buffer=matmul.buffer)
        spans.append(span)
    return spans, matmuls
