"""What to say when a kernel could not be traced: whose fault that is, and what would help."""

from __future__ import annotations

import ast

from tile_dsl.frontend.names import bound_by
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.lsp.answers import Problem, Question
from tile_dsl.tools.lsp.comments import MARK
from tile_dsl.tools.lsp.evaluation.arguments import Arguments
from tile_dsl.tools.lsp.evaluation.guard import NotAllowed
from tile_dsl.tools.lsp.evaluation.modules import undefined_name
from tile_dsl.tools.lsp.evaluation.subjects import NotDefined
from tile_dsl.tools.lsp.problems import Placer

_COMMENT = f"in a comment above the kernel: `{MARK} NAME=VALUE`."


def out_of_time(seconds: float) -> str:
    return f"This was stopped after {seconds:.3g} s.\nRemedy: Look for an endless loop, or raise `timeLimit`."


def is_assertion(error: TileError) -> bool:
    return error.message.startswith("Assertion failed")


def problem_of(error: BaseException, question: Question, placer: Placer, arguments: Arguments) -> Problem:
    """It is an error only if the kernel must be at fault, and not the editor's limits or a made-up value."""
    if isinstance(error, NotDefined):
        return placer.problem("Hint", f"These values do not take the branch of this kernel. Give others {_COMMENT}")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        error = MemoryError(f"This needs more than {question.settings.memory_limit:g} MiB.").with_traceback(
            error.__traceback__
        )
        return placer.of_error("Warning", error, "Remedy: Build less, or raise `memoryLimit`.")
    if isinstance(error, NotAllowed | SystemExit):
        return placer.of_error("Warning", error, f"Remedy: If a constant needs this, give its value {_COMMENT}")
    if isinstance(error, ModuleNotFoundError):
        return placer.of_error("Warning", error, "Remedy: Start the server from an environment that has it.")
    if name := undefined_name(error):
        tree = question.source.tree
        declared = {each for node in ast.walk(tree) if isinstance(node, ast.Global) for each in node.names}
        if name in bound_by(*tree.body) | declared:
            return placer.of_error("Warning", error, f"Only the script sets it, which is not run. Give it {_COMMENT}")
        return placer.of_error("Error", error)
    advice = f"With the defaults {' '.join(arguments.as_words)}. Give others {_COMMENT}" if arguments.stated else ""
    if not arguments.guessed:
        return placer.of_error("Error", error, advice)
    is_refusal = isinstance(error, TileError) and not is_assertion(error)
    return placer.of_error("Warning" if is_refusal else "Information", error, advice)
