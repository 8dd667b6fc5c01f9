"""The values with which a kernel is traced: from its comment, else from a call in the file, else made up."""

from __future__ import annotations

import ast
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

import tile_dsl.language as T
from tile_dsl.frontend.scalar_types import find_dtype, torch_name
from tile_dsl.frontend.signature import last_name
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.loading import read_sizes, read_value
from tile_dsl.tools.lsp.comments import OPTIONS, Word
from tile_dsl.tools.lsp.evaluation.defaults import default_for
from tile_dsl.tools.lsp.evaluation.modules import Evaluation
from tile_dsl.tools.lsp.evaluation.names import read_by

Configuration = Mapping[str, Any] | None  # None for a tuned kernel whose configurations cannot be had

_TUNABLE = re.compile("block|tile|stage|thread")  # None may only hold the place of such a value
_STARRED = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def value_of(name: str, word: Word, evaluation: Evaluation) -> Any:
    try:
        if name in OPTIONS:
            return word.text if name == "--target" else read_sizes(word.text)
        if (tree := _as_python(word.text, evaluation.scope.names)) is None:
            return read_value(name, word.text)
        evaluation.provide(read_by(tree))
        modules = {}
        for dotted in re.findall(r"(?<![.\w])[^\W\d]\w*(?:\.\w+)+", word.text):
            if (root := dotted.partition(".")[0]) in read_by(tree) - evaluation.scope.names:
                pkgutil.resolve_name(dotted)
                modules[root] = sys.modules[root]
        return eval(compile(tree, "<comment>", "eval"), evaluation.names | modules)
    except TileError as error:
        raise TileError(error.message, word.location, error.remedy) from None
    except Exception as error:
        raise TileError(f"`{name}` has no value: {error}", word.location) from None


def _as_python(text: str, names: set[str]) -> ast.Expression | None:
    """An expression of the file's `names`, or of modules'. Any other value is read as on the command line."""
    with suppress(SyntaxError):
        tree = ast.parse(text, mode="eval")
        is_tensor = isinstance(tree.body, ast.Subscript) and find_dtype(last_name(tree.body))
        is_dotted = isinstance(tree.body, ast.Attribute) and not text.startswith("T.")
        if not is_tensor and (read_by(tree) <= names or is_dotted or isinstance(tree.body, ast.Call | ast.Lambda)):
            return tree
    return None


class Arguments:
    """For one attempt at a trace. `stated` gathers what was not in the comment, and `guessed` the made-up ones."""

    def __init__(self, given: Mapping[str, Any], is_second: bool = False) -> None:
        self.given, self._is_second = given, is_second
        self.used = {"--target"}
        self.stated: dict[str, Any] = {}
        self.guessed: set[str] = set()
        self.called: Mapping[str, str] = {}  # what the file passes to the function at hand
        self.suggested: Mapping[str, Any] = {}  # by how that function uses its parameters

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
        return self.take(name, lambda: self.suggested.get(name, default_for(name, annotation, self._is_second)))

    def size(self, name: str, suggested: int) -> int:
        """That of an axis of a made-up tensor, which states it."""
        self.used.add(name)
        known = (
            self.given.get(name),
            self.stated.get(name),
            suggested or None,
            default_for(name, int, self._is_second),
        )
        return next(value for value in known if type(value) is int)

    def for_parameters(self, parameters: Mapping[str, inspect.Parameter], tuned: Configuration) -> dict[str, Any]:
        """Keywords for a call. A parameter's own default comes before all but the comment, unless it is None."""
        keywords = {}
        for name, item in parameters.items():
            is_placeholder = name in self.called or ((tuned is None or self._is_second) and _TUNABLE.search(name))
            is_open = item.default is item.empty or (item.default is None and is_placeholder)
            if name not in self.given and tuned and name in tuned and (is_open or item.default is None):
                keywords[name] = self.stated[name] = tuned[name]
            elif name in self.given or (is_open and item.kind not in _STARRED):
                keywords[name] = self.constant(name, item.annotation)
        return keywords

    @property
    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.given.items() if name not in self.used}

    @property
    def as_words(self) -> tuple[str, ...]:
        """What is `stated`, as a comment would give it."""
        return tuple(
            f"{name} {','.join(re.findall('[0-9]+', str(value)))}" if name in OPTIONS else f"{name}={_spelled(value)}"
            for name, value in self.stated.items()
        )


def _spelled(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{torch_name(value.dtype)}[{','.join(map(str, value.shape))}]"
    return f"T.{value}" if isinstance(value, ScalarType) else repr(value)
