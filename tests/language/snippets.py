"""Kernels from a few lines of text, defined as a notebook would define them."""

import itertools
import linecache
import re
import textwrap

import pytest

import tile_dsl
import tile_dsl.language as T
from tile_dsl.ir.printer import format_block
from tile_dsl.ir.verifier import verify

_cells = itertools.count()

HEADER = """\
@T.prim_func
def program(A: T.Tensor((64,), "int32"), X: T.Tensor((64, 64)), Y: T.Tensor((64, 64)), n: T.int32):
    with T.Kernel({}, threads=64) as block:
        t = T.get_thread_binding()
"""


def run_cell(text):
    name = f"<cell {next(_cells)}>"
    text = textwrap.dedent(text)
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"tile_dsl": tile_dsl, "T": T, "__name__": name}
    exec(compile(text, name, "exec", dont_inherit=True), scope)
    return scope


def traced(body, blocks=4):
    """The program whose T.Kernel block goes on with `body`."""
    text = HEADER.format(blocks) + textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8) + "\n"
    program = run_cell(text)["program"].program
    verify(program)
    return program


def printed(body):
    return format_block(traced(body, blocks=1).launches[0].body)


def cases(text):
    """Snippets apart by blank lines. One that must be refused marks its line with `# ` and a part of the message."""
    return [textwrap.dedent(case) for case in text.strip("\n").split("\n\n")]


def expectation(case):
    return re.search(r"# (?:The error is on the loop: )?(.*)", case)[1]


def assert_refused(case, run):
    with pytest.raises(tile_dsl.TileError) as caught:
        run(case)
    error = caught.value
    assert expectation(case) in f"{error.message} {error.remedy}" and error.remedy
    line = linecache.getline(error.location.file, error.location.line)
    assert expectation(case) in line or ("on the loop" in case and line.lstrip().startswith("for")), str(error)
