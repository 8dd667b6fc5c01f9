"""Traces a kernel of any style, with arguments for all that it needs."""

from __future__ import annotations

import ast
import inspect
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tile_dsl.autotuner.settings import constants_of
from tile_dsl.autotuner.tuned import Tuned
from tile_dsl.backends.cuda.cost.estimate import ASSUMED_SIZE
from tile_dsl.formulas.graph.sizes import Values
from tile_dsl.frontend.scalar_types import to_dtype
from tile_dsl.frontend.signature import Parameter, last_name
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.formulas.kernel import FormulaKernel
from tile_dsl.jit.formulas.plans import Circumstances, Plan
from tile_dsl.jit.per_thread import ThreadKernel
from tile_dsl.targets.machines import describe_machine
from tile_dsl.targets.selection import Target
from tile_dsl.tools.lsp.evaluation.arguments import Arguments, Configuration
from tile_dsl.tools.lsp.evaluation.calls import Calls
from tile_dsl.tools.lsp.evaluation.defaults import suggested_by_use
from tile_dsl.tools.lsp.evaluation.tensors import Tensors
from tile_dsl.tools.lsp.kernels import Kernel
from tile_dsl.tools.subject import Subject, cuda_target, find_subject

# Only a trace tells what else it needs, and it says so by these refusals.
_NEEDS_SIZE = re.compile(r"Nothing gives the T\.const `(\w+)` a value")
_NEEDS_TENSOR = re.compile(r"This needs to see the tensor `(\w+)`")

_BLOCKS = (256,), (16, 16), (8, 8, 4)  # of a per-thread kernel, by the axes that it uses
_GRID = 16


class NotDefined(Exception):
    """The kernel's definition is in a branch that these values do not take."""


class FormulaSubject(NamedTuple):
    kernel: FormulaKernel
    forward: Plan
    values: Values
    target: Target


def trace_kernel(made: Any, kernel: Kernel, calls: Calls, arguments: Arguments) -> Subject | FormulaSubject:
    """`made` is what the module's slice gave: the kernel, or the outermost function around it."""
    for function in kernel.functions:
        if made is None:
            raise NotDefined
        arguments.called, arguments.suggested = calls.arguments(function), suggested_by_use(function, calls.tree)
        if function is not kernel.node:
            made = made(**arguments.for_parameters(inspect.signature(made).parameters, {}))
    tuned: Configuration = {}
    if isinstance(made, Tuned):
        made, tuned = made.jit_impl, _first_configuration(made, arguments)
    if isinstance(made, EagerKernel):
        traced = _trace_eager(made, kernel.node, calls.tree, arguments, tuned)
        if isinstance(traced, FormulaSubject):
            return traced
    elif isinstance(made, KernelFactory):
        traced = find_subject(made, (), arguments.for_parameters(made.signature.parameters, tuned))
    else:
        traced = find_subject(made, (), {})
    return _with_sizes(traced, kernel, arguments)


def _first_configuration(tuned: Tuned, arguments: Arguments) -> Configuration:
    """No search starts."""
    with suppress(Exception):
        wanted = inspect.signature(tuned._configs).parameters if callable(tuned._configs) else {}
        wanted = {name: item for name, item in tuned._parameters.items() if name in wanted}
        return constants_of(tuned._configs_for((), arguments.for_parameters(wanted, {}))[0])
    return None


def _trace_eager(
    made: EagerKernel, node: ast.FunctionDef, tree: ast.Module, arguments: Arguments, tuned: Configuration
) -> Subject | FormulaSubject:
    own = {name: item for name, item in made.signature.parameters.items() if name in made._definition.arguments}
    keywords = arguments.for_parameters({name: own[name] for name in made._constants if name in own}, tuned)
    tensors = Tensors(node, tree, arguments.size, torch.float32 if isinstance(made, ThreadKernel) else torch.float16)

    def tensor(name: str) -> Any:
        return arguments.take(name, lambda: tensors.make(name))

    for item in (item for item in made._definition.parameters if item.kind != "constant" and item.name in own):
        is_needed = isinstance(made, FormulaKernel) or (item.kind == "scalar" and item.annotation is None)
        if item.name in arguments.given or (is_needed and not item.has_default):
            keywords[item.name] = tensor(item.name) if item.kind == "tensor" else _scalar(item, arguments)
    if isinstance(made, FormulaKernel):
        return _trace_formula(made, keywords, arguments.given.get("--target"))
    launched = _launched(made, node, arguments) if isinstance(made, ThreadKernel) else made
    for name in _constant_sizes(node) & arguments.given.keys():
        keywords[name] = arguments.constant(name)
    while True:
        try:
            return find_subject(launched, (), keywords)
        except TileError as error:
            if (found := _NEEDS_SIZE.match(error.message)) and found[1] not in keywords:
                keywords[found[1]] = arguments.constant(found[1], int)
                arguments.guessed.discard(found[1])  # a kernel is meant to take any
            elif (found := _NEEDS_TENSOR.match(error.message)) and found[1] not in keywords:
                keywords[found[1]] = tensor(found[1])
            else:
                raise


def _constant_sizes(node: ast.FunctionDef) -> set[str]:
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call) and last_name(each) == "const")
    return {name for call in calls for name in re.findall(r"\w+", "".join(map(ast.unparse, call.args[:1])))}


def _scalar(item: Parameter, arguments: Arguments) -> Any:
    dtype = item.annotation and to_dtype(item.annotation)
    return arguments.constant(item.name, dtype and (float if dtype.is_float else int if dtype.is_integer else bool))


def _launched(made: ThreadKernel, node: ast.FunctionDef, arguments: Arguments) -> Any:
    def axes(*functions: str) -> int:
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Call) and last_name(each) in functions)
        numbers = (getattr(axis, "value", 0) for call in calls for axis in call.args)
        return 1 + max((number for number in numbers if number in (1, 2)), default=0)

    grid = arguments.take("--grid", lambda: (_GRID,) * axes("program_id", "num_programs"))
    return made[grid, arguments.take("--block", lambda: _BLOCKS[axes("thread_id", "num_threads") - 1])]


def _trace_formula(made: FormulaKernel, keywords: dict[str, Any], asked: str | None) -> FormulaSubject:
    """Only the forward pass, which is soon done, and valid even if the formula has no derivative."""
    target = cuda_target(asked, made._variants.settings.target)
    _, values, traced = made._variants.resolve(made._defaults | keywords)
    circumstances = Circumstances(describe_machine(target, torch.device("meta")), (), False)
    return FormulaSubject(made, traced.root.plan(circumstances, values), values, target)


def _with_sizes(subject: Subject, kernel: Kernel, arguments: Arguments) -> Subject:
    """Run-time integers decide only the estimate and the alignment. Those that the user never named are not stated."""
    names = {*subject.kernel._names, *(symbol.name for symbol in subject.program.symbols)}
    given = {name: arguments.constant(name) for name in names & arguments.given.keys()}
    subject = find_subject(subject.kernel, (), {**subject.given, **given})
    written = set(re.findall(r"\w+", ast.unparse(kernel.functions[0])))
    guessed, sizes = set(arguments.guessed), dict(subject.sizes)
    for var in subject.unknown_sizes:
        sizes[var] = (
            int(arguments.constant(var.name, int)) if var.name in written and "stride" not in var.name else ASSUMED_SIZE
        )
    arguments.guessed = guessed
    return replace(subject, sizes=sizes)
