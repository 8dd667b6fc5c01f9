"""Shows whether a refactor changed the generated source or the launch plan of any shipped kernel, example or formula.

    python -m tests.replay                  # the working tree against HEAD
    python -m tests.replay main --targets cuda:sm_90a --match attention

Names, comments and source locations are left out of the comparison. It needs no GPU. What a revision generates is kept
under build/replay, so only the working tree is lowered again.
"""

import argparse
import difflib
import io
import json
import keyword
import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
TARGETS = ["cuda:sm_90a", "cuda:sm_80", "hip:gfx942"]
RESERVED = {*keyword.kwlist, "auto", "bool", "char", "const", "constexpr", "do", "double", "extern", "false", "float"}
RESERVED |= {"goto", "int", "long", "short", "signed", "static", "true", "unsigned", "void", "volatile"}
RESERVED |= {"tl", "triton", "libdevice", "threadIdx", "blockIdx", "blockDim", "gridDim"}
_COMMENT = re.compile(r"^\s*(//|# ).*\n|  (//|#) (?![\w(\[-]+[,)\]]).*$", re.M)
_LOCATION = re.compile(r"""(["'])[^"'\n]*\.py(\1, \d+|:\d+: .*\1)""")
# What is called, qualified or passed by keyword belongs to a library.
_NAME = re.compile(r"(?<![\w.:])(?<!'\*)[A-Za-z_]\w*\b(?![(<]|::|=[^=])")


def without_names(source, symbols=()):
    """Each of the program's own names becomes a number, in order of first use."""
    for number, symbol in enumerate(symbols):
        source = re.sub(rf"\b{re.escape(symbol)}\b", f"kernel{number}", source)
    numbers = {}

    def renamed(match):
        name = match[0]
        return name if name in RESERVED or name.startswith("__") else numbers.setdefault(name, f"v{len(numbers)}")

    return _NAME.sub(renamed, _LOCATION.sub('""', _COMMENT.sub("", source)))


def run_example(check):
    """No kernel runs, so its results are not looked at."""
    with mock.patch("torch.testing.assert_close"), suppress(AssertionError):
        check("cpu")


def run_formula(workload):
    problem = workload.build(workload.sizes, "cpu")
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in problem.inputs]
    results = problem.candidates["ours"](*leaves)
    sum(each.sum() for each in (results if isinstance(results, tuple | list) else [results])).backward()


def record(target_name, match, folder):
    from bench.formula_cases import paper_workloads, workloads

    from .test_examples import CHECKS, HOPPER_CHECKS
    from .triton.survey import CASES, TileError, builds_for, parse_target

    target = parse_target(target_name)
    calls = CASES | {f"example {name}": partial(run_example, each) for name, each in (CHECKS | HOPPER_CHECKS).items()}
    calls |= {f"formula {each.name}": partial(run_formula, each) for each in workloads(True) + paper_workloads(True)}
    for case in (case for case in calls if re.search(match, case)):
        parts = []
        for compiler, assumptions in builds_for(target, calls[case]):
            try:
                lowered = compiler.lower(target, assumptions)
            except TileError:
                parts.append(["refused", [], []])
                continue
            plans = [{**compiler.encoder.kernel(kernel), "symbol": ""} for kernel in lowered.kernels]
            parts.append([lowered.source, [kernel.symbol for kernel in lowered.kernels], plans])
        (folder / f"{case}.json").write_text(json.dumps(parts))


def lines_of(path):
    parts = json.loads(path.read_text())
    return [line for *source, plans in parts for line in (*without_names(*source).splitlines(), json.dumps(plans))]


def recorded(tree, target, match, folder):
    """The tree's own copy of this command does the work, since only that knows where things are in it."""
    folder = folder / re.sub(r"\W", "_", f"{target} {match}")
    if tree == ROOT or not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        command = [sys.executable, "-m", "tests.replay", "--record", folder, "--targets", target, "--match", match]
        subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": f"{tree / 'dsl'}:{tree}"}, check=True)
        (folder / "done").touch()
    return {path.stem: lines_of(path) for path in folder.glob("*.json")}


def exported(revision, out):
    git = partial(subprocess.check_output, cwd=ROOT)
    tree = out / git(["git", "rev-parse", revision], text=True).strip()
    if not tree.exists():
        with tarfile.open(fileobj=io.BytesIO(git(["git", "archive", revision]))) as archive:
            archive.extractall(tree)
        for launcher in ROOT.glob("dsl/tile_dsl/runtime/_launcher.*.so"):
            shutil.copy(launcher, tree / launcher.relative_to(ROOT))
    return tree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--match", default="", help="a regular expression for the names of cases")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "replay", help="where revisions are kept")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        return record(options.targets[0], options.match, options.record)
    tree, changed, count = exported(options.revision, options.out), 0, 0
    for target in options.targets:
        before = recorded(tree, target, options.match, tree / "generated")
        after = recorded(ROOT, target, options.match, ROOT / "build" / "replay" / "generated")
        for case in sorted(before.keys() | after.keys()):
            difference = list(difflib.unified_diff(before.get(case, []), after.get(case, []), lineterm="", n=1))
            count, changed = count + 1, changed + bool(difference)
            if difference:
                print(f"{target}  {case}", *difference[2:22], sep="\n    ", flush=True)
    print(f"{count - changed} of {count} cases are unchanged")
    return bool(changed) or not count


if __name__ == "__main__":
    sys.exit(main())
