"""From a program to a binary and its launch plans, by way of the disk cache."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, cast

from tile_dsl.backends import cache
from tile_dsl.backends.interface import Assumptions, Backend, Built, Lowered, Options, Site
from tile_dsl.ir.errors import Location, Remark
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Program
from tile_dsl.runtime.backend_choice import choose_backend, placed
from tile_dsl.runtime.plan import PlanEncoder
from tile_dsl.runtime.stack import call_with_room
from tile_dsl.targets.selection import Target
from tile_dsl.transforms.integers import IntegerArithmetic


@dataclass(frozen=True)
class Artifact:
    """One finished build. `identity` is the same for two artifacts only if their binaries are interchangeable.

    `machine` is what it was built for, which under "auto" also says which back end was chosen.
    """

    identity: str
    binary: bytes
    source: str
    kernels: list[dict[str, Any]]
    sites: tuple[Site, ...]
    remarks: tuple[Remark, ...]
    machine: Target


def backend_for(target: Target) -> Backend:
    package = "triton" if target.kind == "hip" else target.kind
    return cast(Backend, importlib.import_module(f"tile_dsl.backends.{package}"))


class Compiler:
    """Builds one program for any target and assumptions.

    A build is two cache entries. The plan is keyed on the program, and names the binary. The binary is keyed on the
    generated source, so builds whose differences do not reach the source share one run of the outside compiler.
    """

    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        self.options = options
        self.encoder = PlanEncoder(program)
        self.integers = IntegerArithmetic(program)
        self.received: dict[tuple[Target, Assumptions, Target], Artifact] = {}  # built by other processes
        self._lowered: dict[tuple[Target, Assumptions], Lowered] = {}
        self._started: dict[tuple[Target, Assumptions, Target], Future[Artifact]] = {}

    def choose(self, target: Target, assumptions: Assumptions) -> tuple[Target, tuple[Remark, ...]]:
        """A target that has a back end, and remarks on that choice. For "auto" this may run Triton's compiler."""
        if target.kind != "auto":
            return target, ()
        return choose_backend(self.program, self.options, target, assumptions, self.lower)

    def lower(self, target: Target, assumptions: Assumptions) -> Lowered:
        if (target, assumptions) not in self._lowered:
            program = call_with_room(self.integers.defined, assumptions.long_indices)
            lowered = call_with_room(backend_for(target).generate, program, target, assumptions, self.options)
            self._lowered[target, assumptions] = lowered
        return self._lowered[target, assumptions]

    def compile(self, target: Target, assumptions: Assumptions, machine: Target) -> Artifact:
        """Lowers for `target`, and builds for `machine`: the same, or a newer architecture of the same kind."""
        started = self._started.pop((target, assumptions, machine), None)
        if started is not None and not started.cancelled():
            return started.result()
        found = self._find_or_lower(target, assumptions, machine)
        return found if isinstance(found, Artifact) else found()

    def start(
        self,
        target: Target,
        assumptions: Assumptions,
        machine: Target,
        submit: Callable[[Callable[[], Artifact]], Future[Artifact]],
    ) -> None:
        """Begins what `compile` will finish. Lowering holds the GIL, so only the outside compiler gets a thread."""
        if (target, assumptions, machine) not in self._started:
            found = self._find_or_lower(target, assumptions, machine)
            if not isinstance(found, Artifact):
                self._started[target, assumptions, machine] = submit(found)

    def _find_or_lower(
        self, target: Target, assumptions: Assumptions, machine: Target
    ) -> Artifact | Callable[[], Artifact]:
        """The artifact from the cache, or else the function that builds it."""
        if received := self.received.get((target, assumptions, machine)):
            return received
        is_open = target.kind == "auto"
        candidates = [placed(Target(kind), machine)[1] for kind in ("cuda", "triton")] if is_open else [machine]
        tools = [(each, self.options, backend_for(each).toolchain(each)) for each in candidates]
        name = cache.make_key(self._text, target, assumptions, tools) + ".plan"
        if stored := cache.read(name):
            plan = json.loads(stored)
            if built := _read_binary(plan["binary"]):
                return _artifact(plan, built)
        target, remarks = self.choose(target, assumptions)
        if is_open:
            target, machine = placed(target, machine)
        lowered = self.lower(target, assumptions)
        plan = {
            "binary": cache.make_key(lowered.source, lowered.headers, tools[candidates.index(machine)]) + ".binary",
            "machine": asdict(machine),
            "source": lowered.source,
            "kernels": [self.encoder.kernel(kernel) for kernel in lowered.kernels],
            "sites": [asdict(site) for site in lowered.sites],
            "remarks": [asdict(remark) for remark in (*remarks, *lowered.remarks)],
        }

        def build() -> Artifact:
            built = _read_binary(plan["binary"]) or self._build(plan["binary"], lowered, machine)
            cache.write(name, json.dumps(plan).encode())
            return _artifact(plan, built)

        return build

    def _build(self, name: str, lowered: Lowered, machine: Target) -> Built:
        with cache.locked(name):
            built = _read_binary(name)
            if built is None:
                built = backend_for(machine).build(lowered, machine, self.options)
                remarks = json.dumps([asdict(remark) for remark in built.remarks])
                cache.write(name, remarks.encode() + b"\n" + built.binary)
            return built

    @cached_property
    def _text(self) -> str:
        return format_program(self.program, locations=True)


def _read_binary(name: str) -> Built | None:
    stored = cache.read(name)
    if stored is None:
        return None
    remarks, binary = stored.split(b"\n", 1)
    return Built(binary, _remarks(json.loads(remarks)))


def _artifact(plan: dict[str, Any], built: Built) -> Artifact:
    sites = tuple(Site(_location(site["location"]), site["buffer"]) for site in plan["sites"])
    remarks = _remarks(plan["remarks"]) + built.remarks
    return Artifact(
        plan["binary"], built.binary, plan["source"], plan["kernels"], sites, remarks, Target(**plan["machine"])
    )


def _remarks(stored: list[dict[str, Any]]) -> tuple[Remark, ...]:
    return tuple(Remark(remark["message"], _location(remark["location"])) for remark in stored)


def _location(stored: dict[str, Any] | None) -> Location | None:
    return Location(**{**stored, "caller": _location(stored["caller"])}) if stored else None
