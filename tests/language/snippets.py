"""Kernels from a few lines of text, defined as a notebook would define them."""

import itertools
import linecache
import textwrap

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
