"""The `tile-ops` command."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tile_dsl.ir.errors import Location, TileError
from tile_dsl.jit.formulas.kernel import FormulaKernel
from tile_dsl.jit.per_thread import ThreadKernel
from tile_dsl.tools.diagnosis import doctor
from tile_dsl.tools.disk_cache import cache_size, clear_cache
from tile_dsl.tools.explanation import explain
from tile_dsl.tools.exporting import explanation_as_json, refusal_as_json
from tile_dsl.tools.loading import load_kernel, read_assignments, read_sizes
from tile_dsl.tools.plots import plot_layout
from tile_dsl.tools.subject import Subject, find_subject
from tile_dsl.tools.timelines import timeline

_EXAMPLES = """examples:
  tile-ops explain kernels.py matmul M=4096 N=4096 K=4096 tile_m=128
  tile-ops plot-layout my_package.kernels attention length=1024 causal=True --buffer scores
  tile-ops timeline kernels.py add 'A=float32[4096]' 'B=float32[4096]' size=4096 --grid 16 --block 256"""


def _region(text: str) -> tuple[slice, slice]:
    if not (parts := re.fullmatch(r"(\d*):(\d*),(\d*):(\d*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not rows and columns, such as 0:16,32:64 or :,:")
    ends = [int(end) if end else None for end in parts.groups()]
    return slice(*ends[:2]), slice(*ends[2:])


def _parser() -> argparse.ArgumentParser:
    layout: dict[str, Any] = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("tile-ops", description="Shows what the compiler made of a tile kernel.", **layout)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def about_a_kernel(name: str, run: Any, purpose: str, target: str) -> argparse.ArgumentParser:
        aliases = [name.replace("-", "_")] if "-" in name else []
        command = commands.add_parser(name, aliases=aliases, help=purpose, description=purpose, **layout)
        command.add_argument("source", metavar="FILE_OR_MODULE")
        command.add_argument("words", nargs="*", default=[], metavar="KERNEL NAME=VALUE", help="constants and sizes")
        command.add_argument("--target", help=target)
        command.add_argument("--grid", type=read_sizes, help="of a per-thread kernel, such as 64 or 8,8")
        command.add_argument("--block", type=read_sizes, help="of a per-thread kernel")
        command.set_defaults(run=run)
        return command

    any_card = "such as cuda:sm_80; by default this machine's GPU, or Hopper"
    notes = about_a_kernel(
        "explain", _explain, "each line's layout, instructions and barriers; and the costs", any_card
    )
    notes.add_argument("--json", action="store_true", help="print it, or the refusal, for another program to read")
    plot = about_a_kernel("plot-layout", _plot, "SVG pictures of fragments and shared tiles", any_card)
    plot.add_argument("--buffer", help="the only one to draw")
    plot.add_argument("--region", type=_region, help="the part that gets labels, such as 0:16,32:64 or :,:")
    plot.add_argument("-o", "--output", default="layouts", help="a folder (default: layouts)")
    trace = about_a_kernel("timeline", _timeline, "when each warp loads, multiplies and waits", "cuda or emulator")
    trace.add_argument("--sampled-blocks", type=int, default=4, metavar="N", help="blocks to record (default: 4)")
    trace.add_argument("--most-spans", type=int, default=4096, metavar="N", help="of each warp (default: 4096)")
    trace.add_argument("-o", "--output", default="timeline.json", help="a Perfetto trace (default: timeline.json)")
    purpose = "runs a script in which `import tilelang` means tile_dsl"
    run = commands.add_parser("run", help=purpose, description=purpose)
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    run.set_defaults(run=_run)
    editor = commands.add_parser("lsp", help="a language server, which an editor starts")
    editor.add_argument("--stdio", action="store_true", help="accepted, since some editors pass it")
    editor.set_defaults(run=_lsp)
    commands.add_parser("doctor", help="what was found, what is missing, and the fix").set_defaults(run=_doctor)
    cache = commands.add_parser("cache", help="the size of the cache of compiled kernels, or its clearing")
    cache.add_argument("action", nargs="?", choices=("size", "clear"), default="size")
    cache.set_defaults(run=_cache)
    return parser


def _chosen(options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    source, words = options.source, list(options.words)
    source, _, function = (source, "", "") if os.path.exists(source) else source.partition(":")
    if not function and words and "=" not in words[0]:
        function = words.pop(0)
    values = read_assignments(words)
    kernel = load_kernel(source, function)
    if options.grid or options.block:
        if not isinstance(kernel, ThreadKernel):
            raise TileError("--grid and --block are for a @tile_dsl.kernel.", remedy="Leave them out.")
        kernel = kernel[options.grid, options.block] if options.grid and options.block else kernel
    return kernel, values


def _subject(options: argparse.Namespace) -> Subject:
    kernel, values = _chosen(options)
    return find_subject(kernel, (), values)


def _explain(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr if options.json else sys.stdout):  # the user's file may print
        kernel, values = _chosen(options)
        if not isinstance(kernel, FormulaKernel):
            kernel, values = find_subject(kernel, (), values), {}
        explanation = explain(kernel, target=options.target, **values)
    print(json.dumps(explanation_as_json(explanation), indent=2) if options.json else explanation)
    return 0


def _plot(options: argparse.Namespace) -> int:
    chosen = {"buffer": options.buffer, "region": options.region, "target": options.target}
    for name in plot_layout(_subject(options), save_directory=options.output, **chosen):
        print(Path(options.output, f"{name}.svg"))
    return 0


def _timeline(options: argparse.Namespace) -> int:
    output = Path(options.output)
    if output.is_dir() or not output.parent.is_dir() or output.suffix == ".py":
        raise TileError(f"The trace cannot go to {output}.", remedy="Name a .json file in a folder that exists.")
    limits = {"sampled_blocks": options.sampled_blocks, "most_spans": options.most_spans}
    result = timeline(_subject(options), target=options.target, **limits)
    result.save(output)
    print(f"{result}\n\nOpen {output} at https://ui.perfetto.dev")
    return 0


def _run(options: argparse.Namespace) -> int:
    if not options.is_module and not os.path.exists(options.script):
        raise SystemExit(f"tile-ops: there is no file {options.script}. For a module, write `tile-ops run -m MODULE`.")
    importlib.import_module("tile_dsl.as_tilelang")
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(options.script)))
    if options.is_module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(options.script, run_name="__main__")
    return 0


def _lsp(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("pygls") is None:
        raise TileError("The language server needs pygls.", remedy="Install this package with its `lsp` extra.")
    from tile_dsl.tools.lsp.server import serve

    return serve()


def _doctor(options: argparse.Namespace) -> int:
    print(diagnosis := doctor())
    return 0 if diagnosis.is_healthy else 1


def _cache(options: argparse.Namespace) -> int:
    print(f"Deleted {clear_cache()}. Tuning records are kept." if options.action == "clear" else cache_size())
    return 0


def _users_fault(error: Exception) -> TileError | None:
    """An exception from the user's own file, at its line."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return TileError(f"SyntaxError: {error.msg}", Location(error.filename, error.lineno))
    ours = (str(Path(__file__).parents[1]), "<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    if frames:
        return TileError(f"{type(error).__name__}: {error}", Location(frames[-1].filename, frames[-1].lineno or 0))
    return TileError(f"{error.filename}: {error.strerror}.") if isinstance(error, OSError) and error.filename else None


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 where a kernel or its arguments are refused; a command line that cannot be read exits with 2."""
    parser = _parser()
    options, others = parser.parse_known_args(arguments)  # assignments may follow an option
    if others and (not hasattr(options, "words") or any(word.startswith("-") for word in others)):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.words = getattr(options, "words", []) + others
    if hasattr(options, "script"):  # the script's own errors keep their tracebacks
        return _run(options)
    try:
        return int(options.run(options))
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if (refusal := error if isinstance(error, TileError) else _users_fault(error)) is None:
            raise
        if getattr(options, "json", False):
            print(json.dumps(refusal_as_json(refusal), indent=2))
        print(f"tile-ops: {refusal}", file=sys.stderr)
        return 1
