"""Checks results, races us against the rivals, and writes JSON and a plot. Fails if one of our own results is wrong."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from bench import (
    attention,
    cpu_model,
    delta_rule,
    encoders,
    experts,
    formulas,
    gemm,
    layers,
    measuring,
    model,
    portable,
    quant,
    report,
    same_source,
    sweep,
    tuning,
)
from bench.cases import Case, Row, Section, family
from bench.processes import Child, ChildFailed, in_turns, run_in_parallel

SUITES = {
    "gemm": gemm,
    "attention": attention,
    "quant": quant,
    "layers": layers,
    "portable": portable,
    "model": model,
    "encoders": encoders,
    "experts": experts,
    "sweep": sweep,
    "cpu": cpu_model,
    "tilelang": same_source,
    "fla": delta_rule,
    "tuning": tuning,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suite", choices=[*SUITES, "formulas", "suites", "editor"])
    suite = SUITES.get(sys.argv[1] if sys.argv[1:] else "", gemm)
    parser.add_argument("--only", nargs="+", choices=[section.name for section in suite.sections([])], help="sections")
    parser.add_argument("--without", nargs="+", choices=suite.RIVALS, default=[], help="rivals to leave out")
    parser.add_argument("--dtype", nargs="+", choices=list(suite.DTYPES), default=list(suite.DTYPES))
    parser.add_argument("--match", default="", help="keep the cases whose names hold this text")
    limit = getattr(suite, "LIMIT", 60)
    parser.add_argument("--limit", type=float, default=limit, help="seconds after which a section is stopped")
    parser.add_argument("--seed", type=int, default=0, help="from which `sweep` draws its shapes")
    parser.add_argument("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the JSON and the plot")
    return parser.parse_args()


def describe_machine() -> Iterator[dict[str, str]]:
    machine = {"python": platform.python_version(), "cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        machine["gpu"] = torch.cuda.get_device_name()
    for package in ("torch", "triton", "tilelang"):
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    yield machine


def choose_sections(arguments: argparse.Namespace, has_gpu: bool) -> list[Section]:
    absent = [rival for rival in ("triton", "tilelang") if importlib.util.find_spec(rival) is None]
    left_out = {*arguments.without, *absent}
    if absent:
        print(f"Not installed, so left out: {', '.join(absent)}")
    chosen = []
    seed = [arguments.seed] if arguments.suite == "sweep" else []
    for section in SUITES[arguments.suite].sections(arguments.dtype, *seed):
        cases = [
            replace(case, candidates={name: c for name, c in case.candidates.items() if family(name) not in left_out})
            for case in section.cases
            if arguments.match in case.name
        ]
        if cases and section.name in (arguments.only or [section.name]):
            if has_gpu or section.device == "cpu":
                chosen.append(replace(section, cases=cases))
            else:
                print(f"Needs a GPU, so left out: {section.name}")
    return chosen


def compile_ahead(sections: list[Section], seconds: float) -> None:
    """Fills the compilers' disk caches on all cores, starting with the slowest compiler."""

    def call_once(case: Case, name: str, device: str) -> None:
        case.candidates[name].function(*case.inputs(device))
        measuring.synchronize(device)

    work = [
        (case, name, section.device)
        for section in sections
        for case in section.cases
        for name, candidate in case.candidates.items()
        if candidate.compiles and section.measure is not measuring.first_call and not section.prepare
    ]
    work.sort(key=lambda task: family(task[1]) != "tilelang")
    run_in_parallel([partial(call_once, *task) for task in work], seconds)


def run_section(section: Section, seconds: float) -> report.Result:
    def measure() -> Iterator[Row]:
        torch.manual_seed(0)
        for case in section.cases:
            yield from section.measure(case, section.device)

    def spread(prepare: Callable[[Case, str], None]) -> Iterator[Row]:
        def finish(case: Case) -> Iterator[Row]:
            yield from section.measure(case, section.device)
            torch.cuda.empty_cache()

        found = in_turns(section.cases, lambda case: prepare(case, section.device), finish, seconds)
        yield from (row for _, row in sorted(found, key=lambda pair: pair[0]))

    start, failure = time.monotonic(), None
    rows: list[Row] = []
    try:
        for row in spread(section.prepare) if section.prepare else Child(measure, seconds):
            rows.append(row)
    except ChildFailed as error:
        failure = str(error)
    goals = [replace(goal, value=None) if failure else goal for goal in section.goals(rows)]
    return report.Result(section.name, rows, goals, time.monotonic() - start, failure)


def main() -> int:
    if sys.argv[1:2] == ["formulas"]:  # it has options of its own
        return formulas.main(sys.argv[2:], describe_machine)
    if sys.argv[1:2] in (["suites"], ["editor"]):  # they need pytest, and pygls
        return int(importlib.import_module(f"bench.{sys.argv[1]}").main(sys.argv[2:]))
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    (machine,) = Child(describe_machine, arguments.limit)
    print(", ".join(f"{key}: {value}" for key, value in machine.items()))
    sections = choose_sections(arguments, "gpu" in machine)
    sys.stdout.flush()
    start = time.monotonic()
    results: list[report.Result] = []
    if arguments.suite == "tilelang":  # it reports how long the compiles take
        results += same_source.compile_cold(sections, arguments.limit)
    else:
        compile_ahead(sections, arguments.limit)
    print(f"Compiled in {time.monotonic() - start:.0f} s. In brackets: how many times better ours is.", flush=True)
    if arguments.compile_only:
        prepared = (
            partial(each.prepare, case, each.device) for each in sections if each.prepare for case in each.cases
        )
        run_in_parallel(list(prepared), arguments.limit)
        return 0
    for result in results:
        print(report.table(result), flush=True)
    for section in sections:
        results.append(run_section(section, arguments.limit))
        print(report.table(results[-1]), flush=True)
        report.write_json(arguments.out / f"{arguments.suite}.json", machine, results)
    if importlib.util.find_spec("matplotlib"):
        plot = report.write_ratios if arguments.suite == "sweep" else report.write_plot
        plot(arguments.out / f"{arguments.suite}.png", machine.get("gpu", machine["cpu"]), results)
    else:
        print("No plot: matplotlib is not installed.")
    print(f"Results are in {arguments.out}")
    failed = {family(name) for result in results for row in result.rows for name in row.failures}
    return int(any(result.failure for result in results) or bool(failed - set(SUITES[arguments.suite].RIVALS)))


if __name__ == "__main__":
    sys.exit(main())
