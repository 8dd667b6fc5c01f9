"""Evaluates a file only as far as some of its names need; and imports the user's other files in the same way.

So an import runs no script either, and costs no more than the names that are taken from it.
"""

from __future__ import annotations
import __future__

import ast
import importlib
import importlib.util
import linecache
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from tile_dsl.frontend.source import _PACKAGE
from tile_dsl.tools.loading import import_place
from tile_dsl.tools.lsp.evaluation.slicing import Scope, Step, is_star_import
from tile_dsl.tools.lsp.source import Source

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


class Evaluation:
    """Of one file. A statement that fails leaves its names unset, which matters only if they are then used."""

    def __init__(self, project: Project, module: ModuleType, source: Source, scope: Scope) -> None:
        self._project, self._source, self.scope = project, source, scope
        self.names: dict[str, Any] = vars(module)
        self.given: set[str] = set()
        self.failures: dict[str, BaseException] = {}
        self._done: set[Step] = set()
        self._asked: set[str] = set()
        futures = (step.node.names[0].name for step in scope.top if getattr(step.node, "module", "") == "__future__")
        self._flags = __future__.annotations.compiler_flag if "annotations" in futures else 0
        # With no time of change, the entry is never replaced by what is on disk.
        linecache.cache[source.path] = len(source.text), None, [f"{line}\n" for line in source.lines], source.path
        if re.search(r"^\s*(import|from)\s+(tilelang|tvm)\b", source.text, re.MULTILINE):
            importlib.import_module("tile_dsl.as_tilelang")

    def provide(self, wanted: Collection[str]) -> None:
        if self._asked.issuperset(wanted):
            return
        self._asked.update(wanted)
        chosen, names = self.scope.select(wanted, self.given)
        for top in self.scope.top:
            if is_star_import(top.node):
                self._take(top.node, names - self.given - self.scope.names - self.names.keys())
            elif new := [step for step in top.walk() if step in chosen and step not in self._done]:
                self._done.update(new)  # now, since an import may come back to this file
                self._run(top.pruned({each for step in new for each in _lineage(step)}), new)

    def _run(self, statement: ast.stmt, steps: list[Step]) -> None:
        try:
            exec(compile(ast.Module([statement], []), self._source.path, "exec", self._flags, True), self.names)
        except BaseException as error:
            for name in (name for step in steps for name in step.binds | step.changes):
                self.names.pop(name, None)
                self.failures.setdefault(name, self._project.cause_of(error))

    def _take(self, star: ast.ImportFrom, names: set[str]) -> None:
        """Only these names: all of them would be the whole of that file."""
        for name in (name for name in names if not name.startswith("_")):
            try:
                module = importlib.import_module("." * star.level + (star.module or ""), self.names["__package__"])
                if name in getattr(module, "__all__", [name]) and hasattr(module, name):
                    self.names[name] = getattr(module, name)
            except Exception as error:
                self.failures.setdefault(name, error)


def undefined_name(error: BaseException) -> str | None:
    """Of a NameError, or of a formula's refusal for the same reason."""
    found = re.search(r"['`](\w+)['`] is not defined", str(error))
    return found[1] if found else None


def _lineage(step: Step) -> list[Step]:
    """With the statements around it, and their clauses."""
    clauses = [*step.blocks.get("handlers", ()), *step.blocks.get("cases", ())]
    return [step, *clauses, *(_lineage(step.parent) if step.parent else ())]


class _LazyModule(ModuleType):
    __slots__ = ("__evaluation__",)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__") or name in ("__all__", "__version__"):
            evaluation = self.__evaluation__
            evaluation.provide([name])
            if name not in evaluation.names:
                if name in evaluation.failures:
                    raise evaluation.failures[name]
                evaluation.provide(["__getattr__"])
        return super().__getattribute__(name)


class Project:
    """The user's files: those outside Python's libraries, and those in the open file's own package."""

    def __init__(self, path: str) -> None:
        self.sources: dict[str, Source] = {}
        self._evaluations: list[Evaluation] = []
        self.changed_at: dict[str, int] = {}  # of each imported file
        self._path = Path(os.path.abspath(path))
        self._root, self._name = import_place(self._path)

    def open(self, source: Source, scope: Scope) -> Evaluation:
        """Makes the open file a module, where `python FILE` or an import of its package would find its neighbours."""
        sys.path.insert(0, str(self._root))
        sys.path += [str(self._path.parent), os.getcwd()]
        sys.meta_path.insert(0, self)
        sys.argv = [source.path]
        name = self._name.removesuffix(".__init__")
        name = f"{name}_file" if name in sys.modules else name
        module = sys.modules[name] = _LazyModule(name)
        vars(module).update(__file__=source.path, __package__=self._name.rpartition(".")[0])
        if self._path.stem == "__init__":
            module.__path__ = [str(self._path.parent)]
        return self._adopt(module, source, scope)

    def _adopt(self, module: Any, source: Source, scope: Scope) -> Evaluation:
        evaluation = module.__evaluation__ = Evaluation(self, module, source, scope)
        self.sources[source.path] = source
        self._evaluations.append(evaluation)
        return evaluation

    def cause_of(self, error: BaseException) -> BaseException:
        """For a name that is missing since its statement failed, that failure."""
        name = undefined_name(error)
        return next((each.failures[name] for each in self._evaluations if name and name in each.failures), error)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader) and not spec.origin.startswith(_PACKAGE):
            is_own_package = "." in self._name and name.partition(".")[0] == self._name.partition(".")[0]
            if is_own_package or not (spec.origin.startswith(_LIBRARIES) or "-packages" in spec.origin):
                spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _LazyModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        path = Path(str(module.__file__))
        self.changed_at[str(path)] = path.stat().st_mtime_ns
        source = Source(str(path), importlib.util.decode_source(path.read_bytes()))
        self._adopt(module, source, Scope(source.tree.body))
