"""Runs another project's TileLang tests on a copy, with only the package's name changed or with no edit.

A test function passes if all of its cases that ran do. One that needs TVM, reads TileLang's generated text or expects
TileLang's own refusal is not counted. A file that cannot be imported, or does not end in time, fails its functions.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from bench.processes import Child, ChildFailed, run_in_parallel, summary

_NOT_COUNTED = re.compile(r"NeedsTvm|#include|DID NOT RAISE|Regex pattern did not match")
_IMPORTS_TVM = re.compile(
    r"^( *)(?:from (?:tilelang\.)?tvm\S* import ([^(#\n]+)|(?:from tilelang )?import (tvm\b[^#\n]*))(?:#.*)?$", re.M
)


class Outcome(NamedTuple):
    test: str
    result: str
    reason: str = ""


class NeedsTvm(Exception):
    pass


class _Tvm:
    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise NeedsTvm

    def __getattr__(self, name: str) -> None:
        raise AttributeError(name) if name.startswith("_") else NeedsTvm(name)


def renamed(source: str) -> str:
    def absent(match: re.Match[str]) -> str:
        names = (name.split()[-1].split(".")[0] for name in (match[2] or match[3]).split(","))
        return f"{match[1]}from absent_tvm import {', '.join(f'tvm as {name}' for name in names)}"

    return re.sub(r"\btilelang\b", "tile_dsl", _IMPORTS_TVM.sub(absent, source))


class _Recorder:
    """A pytest plugin. It writes each outcome at once, since the process may not get to its end."""

    def __init__(self, log: Path, cases: int) -> None:
        self.log, self.cases = log, cases

    def note(self, outcome: Outcome) -> None:
        with self.log.open("a") as file:
            print(json.dumps(outcome), file=file)

    def note_all(self, file: Path, reason: str) -> None:
        for name in re.findall(r"^def (test\w+)", file.read_text(), re.M):
            self.note(Outcome(f"{file}::{name}", "failed", reason))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        functions = defaultdict(list)
        for item in items:
            functions[item.nodeid.split("[")[0]].append(item)
        items[:] = [item for cases in functions.values() for item in cases[:: -(-len(cases) // self.cases)]]
        for item in items:
            self.note(Outcome(item.nodeid, "failed", "It did not end."))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and (file := Path(report.nodeid)).is_file():
            self.note_all(file, " ".join(re.findall(r"^E +(.*)", str(report.longrepr), re.M))[:300])

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if call.excinfo:
            is_skipped = call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception))
            is_skipped |= item.get_closest_marker("xfail") is not None
            self.note(Outcome(item.nodeid, "skipped" if is_skipped else "failed", summary(call.excinfo.value)))
        elif call.when == "call":
            self.note(Outcome(item.nodeid, "passed"))


def _run(file: Path, recorder: _Recorder, arguments: argparse.Namespace) -> None:
    def work() -> Iterator[None]:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        options = ["--tb=no", "-p", "no:cacheprovider", "--rootdir", ".", "-m", arguments.mark, str(file)]
        try:
            if pytest.main(options, plugins=[recorder]) == pytest.ExitCode.USAGE_ERROR:
                recorder.note_all(file, "Its conftest.py cannot be imported.")
        except Exception as error:  # a plugin's, before any test is known
            recorder.note_all(file, summary(error))
        yield None

    with suppress(ChildFailed):  # the tests that are left stand as failed
        list(Child(work, arguments.limit))


def verdicts(outcomes: list[Outcome]) -> dict[str, str]:
    """Why each counted function fails, or an empty text."""
    found: dict[str, str] = {}
    for test, result, reason in {outcome.test: outcome for outcome in outcomes}.values():
        if result != "skipped" and not _NOT_COUNTED.search(reason):
            function = test.split("[")[0]
            found[function] = found.get(function) or reason
    return found


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench suites", description=__doc__)
    parser.add_argument("root", type=Path, help="the checkout")
    parser.add_argument("folders", nargs="+", help="in it, whose `test_*.py` are run")
    parser.add_argument("--as-tilelang", action="store_true", help="change nothing, and import tile_dsl.as_tilelang")
    parser.add_argument("--mark", default="", help="pytest's -m")
    parser.add_argument("--cases", type=int, default=3, help="of each parametrised test, spread evenly")
    parser.add_argument("--every", type=int, default=1, help="take every so many files")
    parser.add_argument("--limit", type=float, default=120, help="seconds after which a file is stopped")
    parser.add_argument("--out", type=Path, default=Path("build/bench/suites.jsonl"), help="each case's outcome")
    arguments = parser.parse_args(words)
    recorder = _Recorder(arguments.out.resolve(), arguments.cases)
    recorder.log.parent.mkdir(parents=True, exist_ok=True)
    recorder.log.write_text("")
    for name in ("torch._dynamo", "tile_dsl.backends.cuda.pipeline"):  # once, for all the children
        importlib.import_module(name)
    vars(sys.modules.setdefault("absent_tvm", ModuleType("absent_tvm")))["tvm"] = _Tvm()
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(arguments.root, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))
        if arguments.as_tilelang:
            importlib.import_module("tile_dsl.as_tilelang")
        else:
            for path in Path(copy).rglob("*.py"):
                path.write_text(renamed(path.read_text()))
        ours = str(Path(__file__).parents[1])  # its `examples` and `tests` would hide theirs
        sys.path[:] = [copy, f"{copy}/src", *(entry for entry in sys.path if os.path.abspath(entry) != ours)]
        os.chdir(copy)
        files = sorted(file for folder in arguments.folders for file in Path(folder).rglob("test_*.py"))
        tasks = [partial(_run, file, recorder, arguments) for file in files[:: arguments.every]]
        run_in_parallel(tasks, arguments.limit * len(tasks))
    found = verdicts([Outcome(*json.loads(line)) for line in recorder.log.read_text().splitlines()])
    for reason, count in Counter(reason[:110] for reason in found.values() if reason).most_common():
        print(f"{count:4} {reason}")
    passed = sum(not reason for reason in found.values())
    print(f"{passed} of {len(found)} test functions pass ({passed / max(len(found), 1):.1%}). See {recorder.log}")
    return int(not found)
