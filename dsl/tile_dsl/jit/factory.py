"""The lazy jit style: a function of constants that returns a program, and so gives a kernel."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from torch.compiler import is_dynamo_compiling

from tile_dsl.compat import dynamo
from tile_dsl.frontend import source
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.frontend.values import describe
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.printer import format_program
from tile_dsl.jit.batches import build_all, with_arguments
from tile_dsl.jit.constants import FORMAT, decode, encode, is_portable, plain
from tile_dsl.jit.kernel import JITKernel, Origin
from tile_dsl.jit.naming import function_identity, qualified_name
from tile_dsl.jit.op import CHANGED_IN_GRAPH
from tile_dsl.jit.options import Settings
from tile_dsl.jit.reads import Checks, Recording
from tile_dsl.library import namespace
from tile_dsl.library.fingerprints import guard_graph
from tile_dsl.library.gradients import Differentiable
from tile_dsl.library.schema import legal, location_of

_LONGEST_NAME = 200


class _Reachable:
    """Factories and their kernels as attributes, which is how Dynamo can see one that was made while it traced."""


_reachable = _Reachable()
_prefix_owners: dict[str, KernelFactory] = {}


def guarded_token(kernel: JITKernel) -> str:
    """The token with which code under Dynamo finds a factory's kernel by `reached`, for as long as that is current."""
    if dynamo.is_making_graph():
        guard_graph(kernel._operator.stem, kernel._recording.checks)
    setattr(_reachable, kernel._token, kernel)
    return str(kernel._token)


def reached(token: str) -> JITKernel:
    kernel: JITKernel = getattr(_reachable, token)
    return kernel


@dynamo.constant_under_compile
def _kernel_token(factory: str, constants: str) -> str:
    arguments, keywords = decode(constants)
    return guarded_token(getattr(_reachable, factory)._kernel(arguments, keywords))


@dynamo.constant_under_compile
def _reads_pending_change(factory: str, constants: str) -> bool:
    reads = getattr(_reachable, factory)._reads(*decode(constants))
    return dynamo.has_pending_change(reads, reads.tensors)


def _escaped(text: str) -> str:
    """Constants as part of an op's name, from which a new process can make the same kernel."""
    return re.sub(rb"[^A-Ya-z0-9,]", lambda match: b"Z%02x" % match[0][0], text.encode()).decode().replace(",", "_")


def _unescaped(text: str) -> str:
    return re.sub(
        rb"Z([0-9a-f]{2})", lambda match: bytes([int(match[1], 16)]), text.replace("_", ",").encode()
    ).decode()


class KernelFactory(Differentiable):
    """Calling it gives the `JITKernel` for those constants, which is made once for each state that it reads."""

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function)
        self._function, self._settings = function, settings
        self.signature, self.func = inspect.signature(function), function
        self._name = settings.name or str(getattr(function, "__name__", "kernel"))
        self._gradient = settings.gradient()
        self._identity = function_identity(function)
        self._kernels: dict[str, JITKernel] = {}
        self._programs: dict[tuple[str, str], JITKernel] = {}  # stale ones too, by constants and program
        self._token = f"factory_{id(self)}"
        setattr(_reachable, self._token, self)
        self._prefix = self._claim_prefix()

    def _claim_prefix(self) -> str:
        qualified = qualified_name(self._function, self._name)
        stems = [qualified] if self._identity is None else [legal(self._name), qualified]
        for stem in itertools.chain(stems, (f"{qualified}_{count}" for count in itertools.count(2))):
            prefix = f"{stem}__"
            owner = _prefix_owners.get(prefix)
            if owner is None or (self._identity is not None and owner._identity == self._identity):
                break
        if owner is not None:
            owner._retire()
        _prefix_owners[prefix], namespace.factories[prefix] = self, self._make_named
        return prefix

    def _retire(self) -> None:
        """The function was defined again. These kernels still work, under other names."""
        self._identity = None
        self._prefix = self._claim_prefix()
        for kernel in self._programs.values():
            self._release_name(kernel)

    def _release_name(self, kernel: JITKernel) -> None:
        namespace.rename(kernel._operator, f"{self._prefix}{kernel._token}")

    def _make_named(self, escaped: str) -> None:
        with suppress(TileError, UnicodeDecodeError):  # the name is someone else's
            self._kernel(*decode(f"{FORMAT}({_unescaped(escaped)})"))

    def __call__(self, *arguments: Any, **keywords: Any) -> JITKernel:
        text = encode(arguments, keywords)
        if is_dynamo_compiling():
            self._settle_changes(text)
            return reached(_kernel_token(self._token, text))
        kernel = self._kernels.get(text)
        if kernel is None or not kernel._is_current():
            kernel = self._kernels[text] = self._kernel(arguments, keywords)
        return kernel

    compile = __call__

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """The kernel for each tuple or dict of constants, as `EagerKernel.par_compile` gives them."""
        return build_all([with_arguments(self, config) for config in configs], num_workers, ignore_error)

    def _settle_changes(self, text: str) -> None:
        if _reads_pending_change(self._token, text):
            dynamo.graph_break(CHANGED_IN_GRAPH)

    def _reads(self, arguments: Any, keywords: dict[str, Any]) -> Checks:
        """What a trace would read. Tuned arguments may be missing."""
        given = dict(zip(self.signature.parameters, arguments, strict=False)) | keywords
        return Recording(self._function, given).checks()

    def get_tir(self, *arguments: Any, **keywords: Any) -> PrimFunc:
        """The traced program for these constants, which `tile_dsl.compile` takes."""
        return self._traced(self._bound(arguments, keywords))

    def _bound(self, arguments: Any, keywords: dict[str, Any]) -> inspect.BoundArguments:
        try:
            bound = self.signature.bind(*plain(tuple(arguments)), **plain(keywords))
        except TypeError as error:
            raise source.refuse(
                f"Cannot call `{self._name}`: {error}.", f"Its parameters are {self.signature}."
            ) from None
        bound.apply_defaults()
        return bound

    def _kernel(self, arguments: Any, keywords: dict[str, Any]) -> JITKernel:
        bound = self._bound(arguments, keywords)
        text = encode(bound.args, bound.kwargs)
        old = self._kernels.get(text)
        if old is not None and old._is_current():
            return old
        recording = Recording(self._function, dict(bound.arguments))
        with recording.running():
            program = self._traced(bound).program
        is_current, key = recording.checks().compiled(), (text, format_program(program))
        with namespace.lock:
            if key not in self._programs:
                call = (self, text) if is_portable(text) else None
                origin = Origin(self._name, self._gradient.child(), dict(bound.arguments), self._op_name(text), call)
                self._programs[key] = JITKernel._of(program, self._settings, origin)
            kernel = self._programs[key]
            kernel._is_current, kernel._recording = is_current, recording
            self._kernels[text] = kernel
        return kernel

    def _op_name(self, text: str) -> str | None:
        """A stale kernel hands its name on, unless a compiled graph calls it by that."""
        name = self._prefix + _escaped(text[len(FORMAT) + 1 : -1])
        earlier = [kernel for (constants, _), kernel in self._programs.items() if constants == text]
        holders = [kernel for kernel in earlier if kernel._operator.names() == [name]]
        if not is_portable(text) or len(name) > _LONGEST_NAME or any(each._operator.was_traced for each in holders):
            return None
        for kernel in holders:
            self._release_name(kernel)
        return name

    def _traced(self, bound: inspect.BoundArguments) -> PrimFunc:
        function = self._function
        result = function(*bound.args, **bound.kwargs)
        if not isinstance(result, PrimFunc):
            raise TileError(
                f"`{self._name}` must return a @T.prim_func, but returned {describe(result)}.",
                location_of(function),
                "Return the program; or, for an eager-style kernel, annotate its tensors and open a T.Kernel block.",
            )
        return result

    def get_kernel_source(self, *arguments: Any, **keywords: Any) -> str:
        """The generated source of the kernel for these constants."""
        return self(*arguments, **keywords).get_kernel_source()

    def __tile_sources__(self) -> Iterable[Any]:
        return self._function, repr(self._settings.out_idx), self._gradient, self._settings.autocast

    def __deepcopy__(self, memo: Any) -> KernelFactory:
        return self

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)
