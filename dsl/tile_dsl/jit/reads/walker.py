"""Follows a function's paths through live objects, and takes a reading of each thing that it passes.

An object at the end of a path *escapes*: it may be handed to any code that was reached. Then all of a container is
read, and of any other object each attribute that this code names. So it reads more than the trace did, never less.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType, NoneType
from typing import Any, cast

import numpy as np
import torch

from tile_dsl.compat.environment import ENVIRONMENT
from tile_dsl.frontend import source
from tile_dsl.frontend.signature import Definition
from tile_dsl.ir.errors import Location
from tile_dsl.jit.reads import libraries
from tile_dsl.jit.reads.checks import MISSING, Checks, same
from tile_dsl.jit.reads.objects import (
    answers,
    has_hook,
    instance_dict,
    is_followed,
    is_library_class,
    is_method,
    is_ours,
    own_classes,
)
from tile_dsl.jit.reads.paths import Path, Step, Uses, attributes_in, uses_in_annotations, uses_of
from tile_dsl.library.fingerprints import is_library

_UNKNOWN: Any = object()
_ATOMS = {NoneType, bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, type(MISSING)}
_BUILTIN_CONTAINERS = (dict, list, set, frozenset, tuple)
_ONLY_ADDING = {Step("attribute", name) for name in ("append", "extend", "add")}
_DESCRIBING = {Step("attribute", name) for name in ("shape", "size", "stride", "ndim", "numel", "dtype", "device")}
_CONSTRUCTING = {"__new__", "__init__", "__post_init__", "__getattr__"}
_ACCESSING = {"__call__", "__getitem__", "__len__", "__init__", "__index__", "__int__", "__float__", "__bool__"}
_NOT_READING = {"__hash__", "__setattr__", "__delattr__", "__getattribute__", "__init_subclass__", "__del__", "__dir__"}
_NOT_READING |= {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__deepcopy__"}
_MODULE_MACHINERY = set(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
# Calls within other installed packages, and attributes that `__getattr__` makes up. Neither need have an end.
_DEEPEST = 3


def _package(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


class Walker:
    def __init__(self) -> None:
        self.checks = Checks()
        self.draws: list[tuple[Any, Location]] = []  # generators of random numbers, and where a method is named
        self._names: set[str] = set()  # the attributes that may be read of any object that has escaped
        self._probed: set[str] = set()  # those of them whose absence matters too
        self._reflection: set[bool] = set()  # for each use of it, whether that is in the user's own code
        self._reflected_on: set[int] = set()  # where the object is known
        self._seen: dict[Any, tuple[Any, int]] = {}  # with the least depth
        self._described: set[int] = set()  # tensors
        self._packages: set[str] = set()  # those that hold the kernel or a macro, and so are followed to any depth
        self._depth = 0  # of what is being read
        self._pending: list[tuple[Any, int]] = []
        self._objects: list[tuple[Any, int, set[str]]] = []  # with their depths, and the names that were tried

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._seen or id(value) in self._described

    def finish(self) -> None:
        """Each function that is reached may name more attributes, and each attribute may lead to more functions."""
        before = None
        while before != (before := self._progress()):
            for value, depth, tried in list(self._objects):
                self._depth = depth
                self._read_attributes(value, tried)
            while self._pending:
                value, self._depth = self._pending.pop()
                with suppress(ReferenceError):  # a weak proxy of what is gone
                    self._open(value)

    def _progress(self) -> tuple[int, ...]:
        parts = self._seen, self._objects, self._names, self._probed, self._reflection, self._reflected_on
        return tuple(map(len, parts))

    def _is_new(self, key: Any, kept: Any, depth: int) -> bool:
        if depth >= self._seen.get(key, (None, _DEEPEST + 1))[1]:
            return False
        self._seen[key] = kept, depth
        return True

    def escape(self, value: Any, deeper: int = 0) -> None:
        if type(value) not in _ATOMS and value is not _UNKNOWN and self._is_new(id(value), value, self._depth + deeper):
            self._pending.append((value, self._depth + deeper))

    def root(self, function: Any, given: Mapping[str, Any]) -> None:
        """A factory's function or a gradient rule."""
        if isinstance(inner := inspect.unwrap(function), FunctionType):
            self._packages.add(_package(inner.__globals__))
        if isinstance(function, FunctionType) and inner is function:
            self._function(function, given)
        else:
            self.escape((function, *given.values()))

    def definition(self, definition: Definition, given: Mapping[str, Any], skipped: list[range]) -> None:
        """A kernel or a macro, but for the lines in `skipped`. Its code and defaults were fixed by its decorator."""
        self._packages.add(_package(definition.function.__globals__))
        self._depth = 0
        for uses in (uses_of(definition.function.__code__), uses_in_annotations(definition.node)):
            self._follow_all(uses, definition.function, {**definition.outer, **given}, skipped)

    def _function(self, function: FunctionType, given: Mapping[str, Any]) -> None:
        """`given` has the arguments that are known. Any other has escaped where it was passed."""
        key = id(function), *((name, id(value)) for name, value in given.items())
        is_foreign = self._is_foreign(function.__globals__)
        outer, depth = self._depth, self._depth + 1 if is_foreign else 0
        if not self._is_new(key, (function, given), depth):
            return
        self._depth = depth
        code = self.checks.attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.escape(self.checks.attribute(function, name))
        self._follow_all(uses_of(code), function, given, [])
        if not is_foreign and any(map(inspect.iscode, code.co_consts)) and (node := source.find_definition(function)):
            self._follow_all(uses_in_annotations(node), function, given, [])
        self._depth = outer

    def _is_foreign(self, scope: Mapping[str, Any]) -> bool:
        """Whether these globals are of an installed package that holds neither the kernel nor a macro."""
        return "-packages" in str(scope.get("__file__")) and _package(scope) not in self._packages

    def _is_foreign_class(self, kind: type) -> bool:
        return self._is_foreign(instance_dict(sys.modules.get(kind.__module__)))

    def _method(self, function: Any, owner: Any) -> None:
        if function.__code__.co_argcount:
            self._function(function, {function.__code__.co_varnames[0]: owner})
        else:  # a decorator's, which takes *args
            self.escape((function, owner))

    def _follow_all(self, uses: Uses, function: FunctionType, given: Mapping[str, Any], skipped: list[range]) -> None:
        self._names |= uses.attributes | uses.probed
        self._probed |= set() if self._depth else uses.probed
        for path in uses.paths:
            if not any(path.line in lines for lines in skipped):
                self._follow(path, function, given)
        for name, level in () if self._depth else uses.imports:
            with suppress(ImportError, ValueError):
                parts = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
                for module in (parts, parts.partition(".")[0]):
                    self.escape(self.checks.entry(sys.modules, module))

    def _root(self, path: Path, function: FunctionType, given: Mapping[str, Any]) -> Any:
        code = function.__code__
        if path.scope != "global":
            if path.name in code.co_freevars:
                with suppress(ValueError):  # the cell is still empty
                    cell = (function.__closure__ or ())[code.co_freevars.index(path.name)]
                    return self.checks.attribute(cell, "cell_contents")
            if path.name in given or path.scope == "local" or path.name in code.co_varnames + code.co_cellvars:
                return given.get(path.name, _UNKNOWN)
        found = self.checks.entry(function.__globals__, path.name)
        if found is MISSING and path.name in ("super", "locals", "vars", "eval"):
            for value in given.values():
                self.escape(value)
        return cast(Any, function).__builtins__.get(path.name, MISSING) if found is MISSING else found

    def _follow(self, path: Path, function: FunctionType, given: Mapping[str, Any]) -> None:
        value, steps = self._root(path, function, given), path.steps
        if value is globals:
            value, steps = function.__globals__, steps[1:]
        while steps and value is not _UNKNOWN:
            if type(value) in (list, set) and steps[0] in _ONLY_ADDING:
                return
            if isinstance(value, libraries.GENERATORS) or (reached := self._step(value, steps[0])) is NotImplemented:
                break
            value, steps = reached, steps[1:]
        owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
        if isinstance(owner, libraries.GENERATORS):
            self.draws.append((owner, Location(function.__code__.co_filename, path.line)))
        if isinstance(value, torch.Tensor) and steps and steps[0] in _DESCRIBING:
            self._described.add(id(value))
            return
        if steps == (Step("any attribute"),) and value is not _UNKNOWN:
            self._reflected_on.add(id(value))
        elif steps[-1:] == (Step("any attribute"),):
            self._reflection.add(not self._depth)
        self._names.update(attributes_in(path.steps if path.scope == "any" else steps))
        self.escape(value)

    def _step(self, value: Any, step: Step) -> Any:
        """NotImplemented if it cannot be taken without running the user's code."""
        kind, key = step
        if value is os.getenv and kind == "call" and key:
            value, kind, key = os.environ, "get", key[0]
        if value is os.environ and kind in ("item", "get") and isinstance(key, str):
            return self.checks.entry(ENVIRONMENT, os.fsencode(key))
        if type(value) in _BUILTIN_CONTAINERS:
            if kind == "length":
                return self.checks.length(value)
            if type(value) is dict and kind in ("item", "get") and not isinstance(key, slice):
                return self.checks.entry(value, key)
            if kind == "item" and type(value) in (list, tuple) and type(key) is int and -len(value) <= key < len(value):
                return value[key] if type(value) is tuple else self.checks.item(value, key)
        elif kind == "attribute" and not (type(value) in _ATOMS or isinstance(value, torch.Tensor) or is_ours(value)):
            return self._attribute(value, key)
        return NotImplemented

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType | type):
            if is_library_class(owner) if isinstance(owner, type) else libraries.is_constant(owner):
                with suppress(Exception):
                    return getattr(owner, name)
                return MISSING
        elif (getter := self._getter(owner, name)) is not None:
            self.checks.attribute(type(owner), name)
            self._method(getter, owner)
            return _UNKNOWN
        with suppress(Exception):  # a property of a library's, in a branch that the trace did not take
            value = getattr(owner, name, MISSING)
            if same(getattr(owner, name, MISSING), value):
                return self.checks.attribute(owner, name)
        for held in self.checks.call(libraries.entries, instance_dict(owner)):  # it is made anew from these
            self.escape(held)
        return NotImplemented

    def _getter(self, owner: Any, name: str) -> Any:
        """The user's function behind a property. It is followed rather than run."""
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, functools.cached_property):
            is_cached = self.checks.entry(instance_dict(owner), name) is not MISSING
            return found.func if not is_cached and is_followed(found.func) else None
        return found.fget if isinstance(found, property) and is_followed(found.fget) else None

    def _open(self, value: Any) -> None:
        """Reads what an escaped object holds, but for attributes, which depend on the names that will be found."""
        held: Any = ()
        if isinstance(value, torch.Tensor):
            self.checks.tensors.append(value)
            return
        if value is sys.modules or isinstance(value, (np.generic, *libraries.GENERATORS)):
            return
        if self._depth and isinstance(value, ModuleType | type):  # a package's own parts
            return
        if value is os.environ or value is os.getenv:
            self.checks.call(libraries.entries, ENVIRONMENT)
        elif isinstance(value, MethodType) and is_followed(value.__func__):
            self._method(value.__func__, value.__self__)
        elif is_ours(value):
            held = self._held_by_ours(value)
        else:
            held = [*self._held(value), *self._state_behind(value)]
            if type(value) not in _BUILTIN_CONTAINERS:
                self._objects.append((value, self._depth, set()))
        for item in held:
            self.escape(item)

    def _held_by_ours(self, value: Any) -> list[Any]:
        fields = instance_dict(value)
        if isinstance(definition := fields.get("_definition"), Definition):
            self.definition(definition, {}, [])
            return [parameter.default for parameter in definition.signature.parameters.values()]
        if "_fake_function" in fields:  # a custom op runs its function anew on every call
            return []
        return [item for item in fields.values() if is_followed(item)]  # a factory's function, or a layout's

    def _held(self, value: Any) -> Iterator[Any]:
        if isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, list):
            yield from self.checks.contents(value) if type(value) is list else self.checks.call(tuple, value)
        elif isinstance(value, functools.partial | functools.partialmethod):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif isinstance(value, MethodType | staticmethod | classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif isinstance(value, BuiltinMethodType | MethodWrapperType):
            yield value.__self__
        elif is_followed(value):
            self._function(value, {})
        elif (reader := libraries.reader_of(value)) is not None and same(reader(value), reader(value)):
            yield self.checks.call(reader, value)
        if callable(value):
            fields = instance_dict(value)
            yield from (fields.get("__wrapped__"), fields.get("registry") if "dispatch" in fields else None)

    def _state_behind(self, value: Any) -> list[Any]:
        if isinstance(value, operator.attrgetter | operator.methodcaller):
            self._reflection.add(not self._depth)
        if (inspect.isroutine(value) or isinstance(value, type)) and is_library(str(getattr(value, "__module__", ""))):
            if getattr(value, "__name__", "") in libraries.REFLECTION:
                self._reflection.add(not self._depth)
            if (reader := libraries.state_behind(value)) is not None:
                self.checks.call(reader, value)
        if isinstance(value, ModuleType) or inspect.isroutine(value):
            return []
        # Operators and constructors run methods that no attribute names.
        is_class = isinstance(value, type)
        skipped = _NOT_READING if is_class else _NOT_READING | _CONSTRUCTING
        return [
            item
            for base in own_classes(value if is_class else type(value))
            for name, item in vars(base).items()
            if name.endswith("__") and name not in skipped and is_method(item)
            if name in _ACCESSING or not self._is_foreign_class(base)
        ]

    def _read_attributes(self, value: Any, tried: set[str]) -> None:
        kind = value if isinstance(value, type) else type(value)
        if isinstance(value, type) and is_library_class(value):
            return
        classes, fields = own_classes(kind), instance_dict(value)
        defined = {*fields, *(name for base in classes for name in vars(base))}
        is_constant = isinstance(value, ModuleType) and is_library(value.__name__)
        takes_any = has_hook(value) and self._depth < _DEEPEST and not isinstance(value, ModuleType | type)
        names = self._names if takes_any else self._names & defined
        if not (is_constant or inspect.isroutine(value)):
            reflected = self._reflected(value, classes, fields)
            names = names | self._probed | (reflected - fields.keys())
            for name in sorted(reflected & fields.keys()):  # past any hook, which may be slow
                if not isinstance(found := self.checks.entry(fields, name), ModuleType):
                    self.escape(found)
        for name in sorted(names - tried):
            tried.add(name)
            if name not in defined and name not in self._probed and not answers(value, name):
                continue
            # With all that `super()` could find.
            for found in (self._attribute(value, name), *(vars(base).get(name) for base in classes[1:])):
                if found is not NotImplemented and not (isinstance(found, ModuleType) and name not in self._names):
                    self.escape(found, deeper=name not in defined and not isinstance(value, torch.nn.Module))

    def _reflected(self, value: Any, classes: list[type], fields: dict[str, Any]) -> set[str]:
        """What `getattr` could reach. Another package's is taken to look at plain objects, not into whole models."""
        is_large = isinstance(value, torch.nn.Module | ModuleType)
        is_open = not self._depth and (True in self._reflection or (self._reflection and not is_large))
        if not is_open and id(value) not in self._reflected_on:
            return set()
        if isinstance(value, ModuleType) and self._is_foreign(fields):
            return {name for name, item in fields.items() if type(item) in _ATOMS}
        self.checks.length(fields)
        members = [(base, *member) for base in classes for member in vars(base).items()]
        names = {name for base, name, item in members if type(item) in _ATOMS or not self._is_foreign_class(base)}
        names |= {name for name, item in fields.items() if not (self._is_foreign_class(type(value)) and callable(item))}
        if isinstance(value, torch.nn.Module):  # its hooks and other machinery are left out
            names = names - _MODULE_MACHINERY
        return {name for name in names if not name.startswith("__") or name == "__getattr__"}
