"""An op that is a Python function, which may launch several kernels and use torch between them."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.compat import dispatcher
from tile_dsl.compat.dispatcher import has_storage
from tile_dsl.frontend.source import refuse
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.naming import op_names
from tile_dsl.jit.op import CallableOp, bind, default_of
from tile_dsl.jit.options import Settings, read_settings
from tile_dsl.library.casts import AutocastRule
from tile_dsl.library.gradients import call_reference
from tile_dsl.library.operator import PLAIN_TENSORS, Operator
from tile_dsl.library.replay import call_key, thread
from tile_dsl.library.schema import as_list, inferred_schema, location_of, parsed_schema, tensors_in

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN_TYPES: dict[str, Set[type]] = {"Tensor": PLAIN_TENSORS, "SymInt": {int}, "float": {float}, "bool": {bool}}
_PLAIN_TYPES |= {"str": {str}, "ScalarType": {torch.dtype}}
_PLAIN_TYPES |= {f"{name}?": {*kinds, type(None)} for name, kinds in _PLAIN_TYPES.items()}


class CustomOp(CallableOp):
    """What `tile_dsl.custom_op` gives. To autograd and torch.compile a call is one node."""

    _loops_under_vmap = False

    def __init__(
        self, function: Callable[..., Any], settings: Settings, text: str | None, is_reserved: bool, replay: bool
    ) -> None:
        functools.update_wrapper(self, function)
        name, written = settings.name or function.__name__, settings.writes or ()
        schema = inferred_schema(function, written) if text is None else parsed_schema(text)
        operands = schema.operands
        for missing in sorted(set(written) - {item.name for item in operands if item.is_written and item.is_tensor}):
            message = f"`writes` names `{missing}`, which is not a tensor parameter that `{name}` may write."
            raise TileError(message, location_of(function), "Name a tensor, and mark it `Tensor(a!)` in any `schema`.")
        if replay and any(item.is_written for item in operands):
            raise TileError(
                f"`{name}` writes an argument, so it cannot be replayed.", location_of(function), "Drop `replay=True`."
            )
        parameters = inspect.signature(function).parameters.values()
        self._keywords = tuple(item.name for item in parameters if item.kind is item.KEYWORD_ONLY)
        self._names = tuple(item.name for item in operands)
        self._positional = self._names[: len(operands) - len(self._keywords)]
        self._defaults = {
            item.name: item.default for item in operands if item.default not in (..., inspect.Parameter.empty)
        }
        self._optional = tuple(self._defaults)
        self._plain_types = [_PLAIN_TYPES.get(item.type, ()) for item in operands]
        self._tensors = [at for at, item in enumerate(operands) if item.is_tensor]
        self._written = [at for at, item in enumerate(operands) if item.is_written]
        self._function, self._fake_function, self._has_fake = function, function, False
        # With a rule for autocast, the dispatcher has already turned that off.
        is_bare = settings.autocast is not False and not self._written and not self._keywords
        self._execute: Callable[..., Any] = function if is_bare else self._run
        stem, names, identity = op_names(function, settings.name)
        self._stem = stem
        gradient = settings.gradient()
        self._adopt(
            Operator(self, schema, gradient, settings.autocast, stem, lambda: names, identity, is_reserved, replay)
        )
        self._operator.define()

    def fake(self, function: F) -> F:
        """Registers what checks the arguments and gives uninitialised outputs. It takes the op's parameters.

        Without one, tracing runs the op's own function on fake tensors.
        """
        self._fake_function, self._has_fake = function, True
        self._operator.invalidate()
        return function

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != len(self._names) or self._keywords:
            values = bind(self._stem, self._names, self._positional, self._optional, arguments, keywords)
            arguments = tuple(
                [values[name] if name in values else default_of(self._token, name) for name in self._names]
            )
        result = self._call_op(arguments) if is_dynamo_compiling() else self._call_eagerly(arguments)
        return self._visible(result) if self._saved_count else result

    def _call_eagerly(self, arguments: tuple[Any, ...]) -> Any:
        op, records = self._operator, torch.is_grad_enabled() and dispatcher.any_requires_grad(*arguments)
        if op.replays and (replay := op.replays[records].get(call_key(*arguments))):
            return replay(*arguments)
        if not self._is_plain(arguments):
            return self._call_op(arguments)
        if (op.cast or op.replays) and dispatcher.is_autocasting():
            arguments = op.cast(arguments) if op.cast else arguments
            with dispatcher.without_autocast():
                return self._call_eagerly(arguments)
        return op.record(*arguments) if records else op.execute(*arguments)

    def _is_plain(self, arguments: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would neither convert an argument nor do more than autocast and autograd do."""
        if not all(map(operator.contains, self._plain_types, map(type, arguments))):
            return False
        for position in self._tensors:
            if (tensor := arguments[position]) is not None and (tensor.is_meta or not has_storage(tensor)):
                return False
        return not dispatcher.is_observed() or thread.is_recording

    def _run(self, *arguments: Any) -> Any:
        if dispatcher.is_autocasting():  # a compiled graph runs without it, and must give the same
            with dispatcher.without_autocast():
                return self._run(*arguments)
        count = len(self._positional)
        keywords = dict(zip(self._keywords, arguments[count:], strict=True)) if self._keywords else {}
        result = self._function(*arguments[:count], **keywords)
        if self._written:
            dispatcher.increment_versions(tensors_in([arguments[position] for position in self._written]))
        return result

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        with dispatcher.without_autocast():
            outputs = as_list(call_reference(self._fake_function, list(self._names), self._named(arguments)))
        results, location = self._operator.schema.results, location_of(self._fake_function)
        if results is not None and len(outputs) != len(results):
            message = f"`{self._stem}` is declared to return {len(results)} tensors, but this returns {len(outputs)}."
            raise TileError(message, location, "Correct the function or its annotation.")
        if not self._has_fake:
            _check_distinct(self._stem, tensors_in(arguments), tensors_in(outputs), self._function)
        return outputs

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self._names, arguments, strict=True))

    def __tile_sources__(self) -> Iterable[Any]:
        return self._fake_function, self._operator.schema.text(), self._gradient, self._operator.autocast

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)

    def __repr__(self) -> str:
        return f"<tile op {self._stem}{self._operator.schema.text()}>"


def _check_distinct(op: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], function: Any) -> None:
    """torch.compile takes each output for new memory, and may write to it."""
    storages = [tensor.untyped_storage() for tensor in inputs]
    for position, output in enumerate(outputs):
        if any(output.untyped_storage() is storage for storage in storages):
            message = f"Output {position} of `{op}` shares memory with an argument or another output."
            raise TileError(message, location_of(function), "Return a `.clone()` of it.")
        storages.append(output.untyped_storage())


@overload
def custom_op(func: Callable[..., Any], **options: Any) -> CustomOp: ...
@overload
def custom_op(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], CustomOp]: ...
def custom_op(
    func: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    writes: str | Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    saved: str | Sequence[str] = (),
    nondifferentiable: int | str | Sequence[int | str] = (),
    autocast: AutocastRule = False,
    schema: str | None = None,
    reserved: bool = False,
    replay: bool = False,
    **unknown: Any,
) -> Any:
    """Makes one op of a function that launches kernels. Its annotations give the schema.

    Args:
        name, reference, saved, nondifferentiable, autocast: As for `jit`.
        writes: The tensor parameters that the function changes.
        schema: Replaces the annotations, as in "(Tensor x, int size=1) -> Tensor".
        reserved: For a package's ops, which must keep their names: a kernel with the same name is renamed.
        replay: Promises that what the function and its rules launch depends only on the arguments' kinds and values,
            and not on the tensors' contents. Frequent calls then repeat those launches, and run no Python.
    """
    for keyword in sorted(unknown):
        known = "name, writes, reference, saved, nondifferentiable, autocast, schema, reserved and replay"
        raise refuse(f"There is no option `{keyword}`.", f"The options are {known}.")
    settings = read_settings(
        name=name,
        writes=writes,
        reference=reference,
        saved=saved,
        nondifferentiable=nondifferentiable,
        autocast=autocast,
    )
    if func is not None and not callable(func):
        raise refuse(f"custom_op takes a function, not {func!r}.", 'Give options by name: `custom_op(name="f")`.')
    make = functools.partial(CustomOp, settings=settings, text=schema, is_reserved=reserved, replay=replay)
    return make if func is None else make(func)
