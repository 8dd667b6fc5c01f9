"""The values with which a kernel is traced: from its comment, else from a call in the file, else made up."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

import tile_dsl.language as T
from tile_dsl.frontend.scalar_types import torch_name
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.loading import read_sizes, read_value
from tile_dsl.tools.lsp.comments import OPTIONS, Word
from tile_dsl.tools.lsp.evaluation.defaults import default_for
from tile_dsl.tools.lsp.evaluation.modules import Evaluation
from tile_dsl.tools.lsp.evaluation.names import read_by

_STARRED = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def expression_in(word: Word, names: set[str]) -> ast.Expression | None:
    """A value that uses the file's `names` is Python. Any other is read as on the command line."""
    with suppress(SyntaxError):
        tree = ast.parse(word.text, mode="eval")
        read = read_by(tree)
        if read <= names or (read <= names | vars(builtins).keys() and isinstance(tree.body, ast.Call | ast.Lambda)):
            return tree
    return None


def value_of(name: str, word: Word, evaluation: Evaluation) -> Any:
    try:
        if name in OPTIONS:
            return word.text if name == "--target" else read_sizes(word.text)
        if re.fullmatch(r"[\d_,x]+", word.text) or not (tree := expression_in(word, evaluation.scope.names)):
            return read_value(name, word.text)
        if re.match(r"(T|torch)\.\w+\[", word.text):
            return read_value(name, word.text)
        evaluation.provide(read_by(tree))
        return evaluation.evaluate(ast.increment_lineno(tree, word.location.line - 1))
    except TileError as error:
        raise TileError(error.message, word.location, error.remedy) from None
    except Exception as error:
        raise TileError(f"`{name}` has no value: {error}", word.location) from None


class Arguments:
    """For one attempt at a trace. `stated` gathers what was not in the comment, and `guessed` the made-up ones."""

    def __init__(self, given: Mapping[str, Any], usual: int) -> None:
        self.given, self._usual = given, usual
        self.used = {"--target"}
        self.stated: dict[str, Any] = {}
        self.guessed: set[str] = set()
        self.called: Mapping[str, str] = {}  # what the file passes to the function at hand

    def take(self, name: str, make: Callable[[], Any]) -> Any:
        self.used.add(name)
        if name in self.given:
            return self.given[name]
        if name not in self.stated:
            try:
                self.stated[name] = eval(self.called[name], {"T": T, "torch": torch})
            except (KeyError, ArithmeticError, TypeError):
                self.guessed.add(name)
                self.stated[name] = make()
        return self.stated[name]

    def constant(self, name: str, annotation: Any = None) -> Any:
        return self.take(name, lambda: default_for(name, annotation, self._usual))

    def size(self, name: str) -> int:
        """That of an axis of a made-up tensor, which states it."""
        self.used.add(name)
        known = (self.given.get(name), self.stated.get(name), default_for(name, int, self._usual))
        return next(value for value in known if type(value) is int)

    def for_parameters(self, parameters: Mapping[str, inspect.Parameter], tuned: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords for a call. A parameter's own default comes before all but the comment."""
        keywords = {}
        for name, item in parameters.items():
            if name not in self.given and name in tuned and item.default in (None, item.empty):
                keywords[name] = self.stated[name] = tuned[name]
            elif name in self.given or (item.default is item.empty and item.kind not in _STARRED):
                keywords[name] = self.constant(name, item.annotation)
        return keywords

    @property
    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name not in self.used}

    @property
    def as_words(self) -> tuple[str, ...]:
        """What is `stated`, as a comment would give it."""
        return tuple(
            f"{name} {','.join(map(str, value))}" if name in OPTIONS else f"{name}={_spelled(value)}"
            for name, value in self.stated.items()
        )


def _spelled(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{torch_name(value.dtype)}[{','.join(map(str, value.shape))}]"
    return f"T.{value}" if isinstance(value, ScalarType) else repr(value)
