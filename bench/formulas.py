"""Formulas against our shipped operators and torch, in bfloat16: forward, forward and backward, and peak memory.

Each case has a process. They compile and check their results side by side, and then take turns to be timed.
Helion is tuned before that, in other processes, with the GPU to itself.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import math
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from bench import helion_rival, measuring, report
from bench.cases import OURS, Goal, Row, family
from bench.formula_cases import PAPERS, Function, Problem, Workload, paper_workloads, workloads
from bench.formula_tables import table_workloads
from bench.processes import Child, ChildFailed

Tensor = torch.Tensor
Call = Callable[[], list[Tensor]]
Wait = Callable[[], None]
Stages = Callable[[Workload, Wait], Iterator[Row | None]]

_HELION, _UNTUNED = "helion", "helion/untuned"
RIVALS = ("shipped", "torch", "copy", "compiled", "flex", _HELION)

_FORWARD, _TRAINING = "forward", "forward and backward"
_ERROR, _TIME, _MEMORY = "error", "ms", "MiB"
_FIRST_CALL_SECONDS = {_FORWARD: 3.0, _TRAINING: 6.0}
_TUNING_GRACE = 90  # seconds beyond its budget after which a search is stopped


@dataclass(frozen=True)
class Entrant:
    """A candidate with its arguments, and what it must give."""

    call: Call
    expected: list[Tensor]
    tolerances: list[float]

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest among the results, as a share of the norm. Raises if one is beyond its tolerance."""
        errors = []
        for actual, wanted in zip(results, self.expected, strict=True):
            if actual.shape != wanted.shape:
                raise AssertionError(f"wrong result: of shape {tuple(actual.shape)}, not {tuple(wanted.shape)}")
            difference = torch.linalg.vector_norm(actual - wanted, dtype=torch.float32).item()
            errors.append(difference / (torch.linalg.vector_norm(wanted, dtype=torch.float32).item() or 1))
        if not all(error <= most for error, most in zip(errors, self.tolerances, strict=True)):
            raise AssertionError(f"wrong result: off by {', '.join(f'{error:.2g}' for error in errors)} of the norms")
        return float(max(errors))


def _forward(function: Function, inputs: Sequence[Tensor]) -> Call:
    return lambda: measuring.as_tensors(function(*inputs))


def _both_passes(function: Function, inputs: Sequence[Tensor]) -> Call:
    """Gives the results and every float input's gradient. The results' own gradients are drawn in the first call."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    given: list[Tensor] = []

    def call() -> list[Tensor]:
        results = measuring.as_tensors(function(*leaves))
        if not given:
            generator = torch.Generator(results[0].device).manual_seed(1)
            for each in results:
                drawn = torch.randn(each.shape, dtype=torch.bfloat16, device=each.device, generator=generator)
                given.append(drawn.to(each.dtype))
        gradients = torch.autograd.grad(results, trained, given, materialize_grads=True)
        return [each.detach() for each in (*results, *gradients)]

    return call


def check(problem: Problem, direction: str, rivals: Sequence[str]) -> tuple[Row, dict[str, Entrant]]:
    """Our error in one direction, and the candidates that are right."""
    bind = _forward if direction == _FORWARD else _both_passes
    row, entrants = Row(direction, _ERROR), {}
    expected: dict[Function, list[Tensor]] = {}
    for name, function in problem.candidates.items():
        if family(name) not in (OURS, *rivals) or (direction == _TRAINING and name in problem.forward_only):
            continue
        with measuring.noting_failure(row, name):
            reference = problem.own_references.get(name, problem.reference)
            if reference not in expected:
                expected[reference] = bind(reference, problem.inputs)()
            wanted = expected[reference]
            gradients = sum(x.is_floating_point() for x in problem.inputs) if direction == _TRAINING else 0
            tolerances = [problem.tolerance] * (len(wanted) - gradients) + [problem.gradient_tolerance] * gradients
            if name != OURS:
                tolerances = [max(each, problem.rival_tolerance) for each in tolerances]
            entrant = Entrant(bind(function, problem.inputs), wanted, tolerances)
            error, entrants[name] = entrant.error(entrant.call()), entrant
            if name == OURS:
                row.values[name] = error
    return row, entrants


def _wall_microseconds(call: Call, device: str, count: int = 3) -> float:
    measuring.synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    measuring.synchronize(device)
    return (time.perf_counter() - start) * 1e6 / count


def _graph_sampler(entrant: Entrant, pause: float, burst: float = 3000) -> Callable[[], float]:
    """Replays about `burst` microseconds of calls. A replay's result is checked too."""
    replay = measuring.Replay(entrant.call, 1)
    count = min(100, int(burst / replay.microseconds(0)))
    if count > 1:
        replay = measuring.Replay(entrant.call, count)
    for tensor in replay.result:
        tensor.fill_(math.nan)
    replay.graph.replay()
    entrant.error(replay.result)
    return partial(replay.microseconds, pause)


def measure(checked: Row, entrants: dict[str, Entrant], repeats: int, device: str, quick: bool) -> list[Row]:
    """A candidate that fails in a CUDA graph is timed by the wall clock, and named so."""
    times, memory = Row(checked.case, _TIME, failures=dict(checked.failures)), Row(checked.case, _MEMORY)
    samplers: dict[str, Callable[[], float]] = {}
    for name, entrant in entrants.items():
        if device == "cuda":
            with measuring.noting_failure(memory, name):
                memory.values[name] = measuring.peak_mebibytes(entrant.call) / repeats
            with measuring.noting_failure(times, f"{name}/graph"):
                samplers[name] = _graph_sampler(entrant, 0.01 if quick else 0.03)
        if name not in samplers:
            with measuring.noting_failure(times, name):
                entrant.error(entrant.call())
                samplers[f"{name}/wall clock" if device == "cuda" else name] = partial(
                    _wall_microseconds, entrant.call, device
                )
    medians = measuring.interleave(samplers, rounds=3 if quick else 9)
    times.values = {name: microseconds / 1e3 / repeats for name, microseconds in medians.items()}
    return [times, memory] if device == "cuda" else [times]


def _build(workload: Workload, device: str) -> Problem:
    if device == "cuda":
        measuring.use_side_stream()
    warnings.filterwarnings("ignore", ".* is a shipped op")  # some examples have their rivals' names
    torch.manual_seed(0)
    return workload.build(workload.sizes, device)


def _race(
    device: str, arguments: argparse.Namespace, tunings: dict[str, Row], workload: Workload, wait: Wait
) -> Iterator[Row | None]:
    """Checks, and then times."""
    problem, tuning = _build(workload, device), tunings.get(workload.name, Row(_FORWARD, _ERROR))
    for name, configuration in tuning.configurations.items():
        problem.candidates[name] = problem.with_helion(helion_rival.Kernel(workload.formula, device, configuration))
    problem = replace(problem, forward_only=[*problem.forward_only, *tuning.configurations])
    checked = []
    for direction in [_FORWARD] if OURS in problem.forward_only else [_FORWARD, _TRAINING]:
        row, entrants = check(problem, direction, arguments.rivals)
        if direction == _FORWARD:
            row.failures |= tuning.failures
            row.configurations |= tuning.configurations
        checked.append((row, entrants))
        yield row
        torch.cuda.empty_cache()
    if device == "cuda":  # the first capture of a process is slow
        measuring.Replay(partial(torch.zeros, 1, device=device), 1)
    yield None
    wait()
    for row, entrants in checked:
        yield from measure(row, entrants, problem.repeats, device, arguments.quick)
    with suppress(RuntimeError):  # after a failure, which a row has noted
        torch.cuda.empty_cache()
    yield None


def _tune(device: str, seconds: int, workload: Workload, wait: Wait) -> Iterator[Row | None]:
    """Checks Helion's guess, and then tunes. Only a configuration that was right here is let into our process."""
    problem = _build(workload, device)

    def tried(name: str, kernel: helion_rival.Kernel) -> Row:
        row, _ = check(replace(problem, candidates={name: problem.with_helion(kernel)}), _FORWARD, [_HELION])
        torch.cuda.empty_cache()
        return row if row.failures else replace(row, configurations={name: kernel.configuration})

    guess = helion_rival.Kernel(workload.formula, device)
    yield tried(_UNTUNED, guess)
    yield None
    wait()
    yield tried(_HELION, guess.tuned(seconds))
    yield None


def _first_call(device: str, direction: str, folder: str, workload: Workload, wait: Wait) -> Iterator[Row | None]:
    """Prepares, times one call, and checks. Importing our packages and applying `jit` are not timed."""
    measuring.use_caches_in(tempfile.mkdtemp(dir=folder))
    problem = _build(workload, device)
    _both_passes(torch.sin, [torch.ones(1, dtype=torch.bfloat16, device=device)])()  # torch's own one-off costs
    call = (_forward if direction == _FORWARD else _both_passes)(problem.candidates[OURS], problem.inputs)
    yield None
    wait()
    seconds = _wall_microseconds(call, device, count=1) / 1e6
    yield None
    wait()
    checked, _ = check(replace(problem, forward_only=()), direction, rivals=())
    torch.cuda.empty_cache()
    yield Row(direction, "s", values={} if checked.failures else {OURS: seconds}, failures=checked.failures)
    yield None


class Worker(Child[Row | None]):
    """The process of one case. It works in stages, ends each with None, and waits to be let into the next."""

    def __init__(self, workload: Workload, stages: Stages, seconds: float) -> None:
        self.workload, self.rows = workload, list[Row]()
        self.failure: str | None = None
        self._turn, self._parent = multiprocessing.get_context("fork").Semaphore(0), os.getpid()
        self._start = time.monotonic()
        super().__init__(partial(self._work, stages), seconds)
        self._messages = iter(self)

    def _wait(self) -> None:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        while not self._turn.acquire(timeout=1):
            if os.getppid() != self._parent:
                os._exit(1)

    def _work(self, stages: Stages) -> Iterator[Row | None]:
        yield from stages(self.workload, self._wait)
        self._wait()  # a context that is being destroyed would disturb the next case

    def finish_stage(self) -> float:
        """Gives the seconds since the stage began."""
        try:
            while (row := next(self._messages, None)) is not None:
                self.rows.append(row)
        except ChildFailed as error:
            self.failure = str(error)
        return time.monotonic() - self._start

    def next_stage(self, seconds: float | None = None) -> None:
        self._seconds = seconds or self._seconds
        self._start = time.monotonic()
        self._deadline = self._start + self._seconds
        self._turn.release()

    def close(self) -> None:
        """Drops the messages now. Left to the collector, they would be closed again in each later child."""
        self._messages = iter(())
        self.stop()

    def result(self, unit: str, seconds: float) -> report.Result:
        rows = [row for row in self.rows if row.unit == unit]
        failure = self.failure if unit != _MEMORY else None
        return report.Result(f"{self.workload.name}, {unit}", rows, goals(self.workload, unit, rows), seconds, failure)


def goals(workload: Workload, unit: str, rows: Sequence[Row]) -> list[Goal]:
    """The best of a kind of rival stands for it."""

    def ratio(direction: str, above: str, below: str) -> float | None:
        values = next((row.values for row in rows if row.case == direction), {})
        top, bottom = (min((values[n] for n in values if family(n) == kind), default=0) for kind in (above, below))
        return top / bottom if top and bottom else None

    if unit == _TIME:
        return [
            Goal(f"{direction}, speed over {rival}", ratio(direction, rival, OURS), ">=", least)
            for direction, bounds in ((_FORWARD, workload.forward_goals), (_TRAINING, workload.training_goals))
            for rival, least in bounds.items()
        ]
    return [
        Goal(f"{_TRAINING}, memory as a share of {rival}", ratio(_TRAINING, OURS, rival), "<=", most)
        for rival, most in (workload.memory_goals if unit == _MEMORY else {}).items()
    ]


@contextmanager
def _started(batch: Sequence[Workload], stages: Stages, seconds: float) -> Iterator[list[Worker]]:
    with ExitStack() as stack:
        workers = []
        for workload in batch:
            workers.append(Worker(workload, stages, seconds))
            stack.callback(workers[-1].close)
        yield workers


def tune_helion(batch: Sequence[Workload], device: str, arguments: argparse.Namespace) -> dict[str, Row]:
    """For each case, the configuration to race and what failed. If a search fails, the guess stands in for it."""
    seconds = 0 if arguments.check or device == "cpu" else arguments.helion_seconds
    examples, tunings = [each for each in batch if each.forward_goals], {}
    with _started(examples, partial(_tune, device, seconds), arguments.limit) as workers:
        for worker in workers:
            worker.finish_stage()
        for worker in workers:
            if seconds and not worker.failure:  # in turns, since a search needs true times and all the cores
                worker.next_stage(seconds + _TUNING_GRACE)
                print(f"Helion's search for {worker.workload.name} took {worker.finish_stage():.0f} s", flush=True)
            worker.close()
            tuning = tunings[worker.workload.name] = Row(_FORWARD, _ERROR)
            for row in worker.rows:
                tuning.configurations = row.configurations or tuning.configurations
                tuning.failures |= row.failures
            if worker.failure:
                tuning.failures[_HELION] = worker.failure
    return tunings


def first_calls(
    batch: Sequence[Workload], device: str, arguments: argparse.Namespace
) -> Iterator[tuple[report.Result, bool]]:
    """Cases pass through each stage together, so that no clock runs beside a starting context or a reference."""
    start, rows = time.monotonic(), {each.name: list[Row]() for each in batch}
    for direction in _FIRST_CALL_SECONDS:
        with (
            tempfile.TemporaryDirectory() as folder,
            _started(batch, partial(_first_call, device, direction, folder), arguments.limit) as workers,
        ):
            for stage in range(3):
                for worker in workers if stage else ():
                    worker.next_stage()
                for worker in workers:
                    worker.finish_stage()
        for worker in workers:
            rows[worker.workload.name] += worker.rows or [Row(direction, "s", failures={OURS: str(worker.failure)})]
    for name, pair in rows.items():
        bounds = [Goal(f"{row.case}, s", row.values.get(OURS), "<=", _FIRST_CALL_SECONDS[row.case]) for row in pair]
        yield report.Result(f"{name}, first call", pair, bounds, time.monotonic() - start), True


def run(batch: Sequence[Workload], device: str, arguments: argparse.Namespace) -> Iterator[tuple[report.Result, bool]]:
    """Yields each result as soon as it is known, and whether it is worth printing."""
    tunings = tune_helion(batch, device, arguments) if _HELION in arguments.rivals else {}
    with _started(batch, partial(_race, device, arguments, tunings), arguments.limit) as workers:
        for worker in workers:
            yield worker.result(_ERROR, worker.finish_stage()), arguments.check or bool(worker.failure)
        for worker in workers:
            if not (arguments.check or worker.failure):
                worker.next_stage()
                seconds = worker.finish_stage()
                yield worker.result(_TIME, seconds), True
                if device == "cuda":
                    yield worker.result(_MEMORY, 0), True


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench formulas", description=__doc__)
    names = [*dict.fromkeys(each.formula for each in (*workloads(), *table_workloads())), *PAPERS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=f"among {', '.join(names)}")
    sets = parser.add_mutually_exclusive_group()
    sets.add_argument("--tables", action="store_true", help="the formulas of examples/formulas_with_tables.py")
    sets.add_argument("--papers", action="store_true", help="the formulas of examples/formulas_from_papers.py")
    parser.add_argument(
        "--rivals", nargs="*", choices=RIVALS, default=RIVALS, help="`compiled`, `flex` and `helion` start slowly"
    )
    parser.add_argument(
        "--helion-seconds", type=int, default=60, help="the budget of Helion's tuner for each case; 0 for no tuning"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--check", action="store_true", help="check results and fill the caches, and time nothing")
    modes.add_argument("--first-call", action="store_true", help="time our first calls, with empty caches")
    parser.add_argument("--quick", action="store_true", help="three rounds of timing")
    parser.add_argument("--tiny", action="store_true", help="sizes for a rehearsal, which needs no GPU")
    parser.add_argument("--seed", type=int, default=0, help="from which `matmul` draws two of its shapes")
    parser.add_argument("--limit", type=float, default=300, help="seconds to check a case, and again to time it")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="cases checked at once")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the JSON")
    arguments = parser.parse_args(words)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.helion_seconds < 0:
        parser.error("--helion-seconds must not be negative")
    return arguments


def main(words: Sequence[str], describe_machine: Callable[[], Iterable[dict[str, str]]]) -> int:
    arguments = parse_arguments(words)
    (machine,) = Child(describe_machine, 60)
    if _HELION in arguments.rivals and not arguments.first_call:
        if importlib.util.find_spec(_HELION):
            machine[_HELION] = f"{importlib.metadata.version(_HELION)} with a budget of {arguments.helion_seconds} s"
        else:
            print(f"Not installed, so left out: {_HELION}")
            arguments.rivals = [rival for rival in arguments.rivals if rival != _HELION]
    print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)
    device = "cuda" if "gpu" in machine else "cpu"
    if device == "cpu" and not arguments.tiny:
        print("These sizes need a GPU. Use --tiny to rehearse without one.")
        return 1
    sets = {
        "formulas": workloads(arguments.tiny, arguments.seed),
        "papers": paper_workloads(arguments.tiny),
        "tables": table_workloads(arguments.tiny),
    }
    chosen = sets[stem := "papers" if arguments.papers else "tables" if arguments.tables else "formulas"]
    if arguments.only:
        chosen = [each for own in sets.values() for each in own if each.formula in arguments.only]
    path = arguments.out / (f"{stem}_first_call.json" if arguments.first_call else f"{stem}.json")
    if not arguments.first_call:
        print("In brackets: how many times better ours is.", flush=True)
    mode = first_calls if arguments.first_call else run
    results = []
    for first in range(0, len(chosen), arguments.jobs):
        for result, shown in mode(chosen[first : first + arguments.jobs], device, arguments):
            results.append(result)
            if shown:
                print(report.table(result), flush=True)
            if not arguments.check:
                arguments.out.mkdir(parents=True, exist_ok=True)
                report.write_json(path, machine, results)
    if not arguments.check:
        print(f"Results are in {path}")
    failed = {family(name) for result in results for row in result.rows for name in row.failures}
    return int(OURS in failed or any(result.failure for result in results))
