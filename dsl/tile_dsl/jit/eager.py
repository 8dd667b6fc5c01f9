"""The eager jit style: a function of tensors and constants that is called directly, and is one op."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.frontend import source
from tile_dsl.frontend.arguments import TensorType
from tile_dsl.frontend.elements.formats import passed_type
from tile_dsl.frontend.scalar_types import Pointer
from tile_dsl.frontend.signature import Definition, Parameter
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.batches import build_all, with_arguments
from tile_dsl.jit.constants import decode, encode, joined, plain, serialise
from tile_dsl.jit.direct import direct_call
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.naming import op_names
from tile_dsl.jit.op import CallableOp, bind, default_of, settle_changes
from tile_dsl.jit.options import Settings
from tile_dsl.jit.pointers import tensors_at_addresses
from tile_dsl.jit.reads import Checks
from tile_dsl.jit.variants import Variants
from tile_dsl.jit.writes import required_tensors, written_parameters
from tile_dsl.library import replay
from tile_dsl.library.operator import Operator
from tile_dsl.library.scalars import has_dynamic_float
from tile_dsl.library.schema import CONSTANTS, Operand, Schema, scalar_type

_REMEMBERED_CALLS = 4096


def _as_example(value: Any) -> Any:
    """A meta tensor for what only describes one: a type, or any object with a `shape`, a `dtype` and `stride()`."""
    if isinstance(value, TensorType):
        return value.example()
    if isinstance(value, torch.Tensor | Pointer) or not hasattr(value, "stride"):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


class EagerKernel(CallableOp):
    """Compiles one variant for each set of constants, dtypes and T.const sizes that it is called with."""

    _variants_type: type[Variants] = Variants

    def __init__(self, definition: Definition, settings: Settings) -> None:
        function, parameters = definition.function, definition.parameters
        functools.update_wrapper(self, function)
        _check(definition, settings)
        self._definition, self.signature, self.func = definition, definition.signature, function
        self._run_time = tuple(parameter.name for parameter in parameters if parameter.kind != "constant")
        self._constants = tuple(parameter.name for parameter in parameters if parameter.kind == "constant")
        self._defaults = {parameter.name: parameter.default for parameter in parameters if parameter.has_default}
        self._pointers = [position for position, name in enumerate(self._run_time) if definition.is_pointer(name)]
        self._optional = tuple(self._defaults)
        # Serialised now, since Dynamo would take a float default for a run-time value. A list or a dict may yet change.
        fixed = [name for name in self._constants if type(self._defaults.get(name, [])) not in (list, dict)]
        self._serialised = {name: serialise(self._defaults[name]) for name in fixed}
        self._positional = tuple(
            name for name, item in definition.signature.parameters.items() if item.kind != item.KEYWORD_ONLY
        )
        written = written_parameters(function) if settings.writes is None else set(settings.writes)
        required = required_tensors(definition)
        operands = [_operand(item, written, required) for item in parameters if item.kind != "constant"]
        gradient, self._has_lists = settings.gradient(), any(item.is_list for item in parameters)
        self._variants = self._variants_type(
            definition, settings, settings.name or function.__name__, written, gradient
        )
        self._calls: dict[Any, Any] = {}
        self._decoded = functools.lru_cache(maxsize=_REMEMBERED_CALLS)(self._decode)
        self._sees_strides = False
        self._stem, names, identity = op_names(function, settings.name)
        schema = Schema((*operands, CONSTANTS), definition.results)
        self._adopt(Operator(self, schema, gradient, settings.autocast, self._stem, lambda: names, identity))
        self._generate()
        self._operator.define()

    def _generate(self) -> None:
        """`_direct` has the user's signature; `_keyed` takes run-time values, then constants, and never dispatches."""
        casts, visible = self._operator.cast is not None, self._visible if self._saved_count else None
        self._direct, self._keyed = direct_call(
            self._definition,
            self._sees_strides,
            self._variants.circumstances,
            casts,
            self._calls,
            self._miss,
            self._dispatch,
            visible,
        )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            values = self._bind(arguments, keywords)
            text = joined([], self._constants, [self._text_of(name, values) for name in self._constants])
            run_time = [values[name] if name in values else default_of(self._token, name) for name in self._run_time]
            settle_changes(self._token, text)
            return self._visible(self._call_op([*run_time, text]))
        try:
            return self._direct(*arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is None:
                self._bind(arguments, keywords)
            raise
        except TileError:
            given = dict(zip(self._positional, arguments, strict=False)) | keywords
            for name in (name for name in self._constants if isinstance(given.get(name), torch.Tensor)):
                message = f"A tensor was passed for a compile-time parameter. Nothing uses `{name}` as a tensor."
                remedy = "Annotate it with T.Tensor; or, for a 0-d tensor that stands for a number, with T.float32."
                raise refuse(message, remedy) from None
            raise

    def _text_of(self, name: str, values: dict[str, Any]) -> str:
        if name not in values and name in self._serialised:
            return self._serialised[name]
        return serialise(values[name] if name in values else self._defaults[name])

    def _reads(self, text: str) -> Checks:
        return self._variants.reads(self._defaults | decode(text)[1])

    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        names = self._run_time + self._constants
        return bind(self._stem, names, self._positional, self._optional, arguments, keywords)

    def _dispatch(self, run_time: tuple[Any, ...], constants: tuple[Any, ...]) -> Any:
        run_time = tensors_at_addresses(self._pointers, run_time, self._variants.settings.target)
        self._operator.schema.check(self._stem, run_time)
        if replay.thread.is_recording:
            return self._visible(self._run(run_time, constants))
        text = encode((), dict(zip(self._constants, constants, strict=True)))
        return self._visible(self._operator.call((*run_time, text)))

    def _miss(self, key: Any, run_time: tuple[Any, ...], constants: tuple[Any, ...]) -> list[torch.Tensor]:
        self._operator.schema.check(self._stem, run_time)
        variant = self._variants.find(dict(zip(self._run_time + self._constants, run_time + constants, strict=True)))
        if variant.depends_on_strides and not self._sees_strides:
            self._sees_strides = True
            self._calls.clear()
            self._generate()
        else:
            if len(self._calls) >= _REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[key] = variant.is_current, variant.run
        return variant.run(*run_time)

    def _decode(self, text: str) -> tuple[Any, ...]:
        positional, given = decode(text)
        values = self._defaults | given
        if positional or given.keys() - set(self._constants) or set(self._constants) - values.keys():
            raise TileError(
                f"`{self._stem}` has the constants ({', '.join(self._constants)}), but was given {text!r}.",
                self._definition.location,
                'Pass those without a default as "v1(name=value, ...)", or call the kernel rather than its op.',
            )
        return tuple(values[name] for name in self._constants)

    def _run(self, run_time: tuple[Any, ...], constants: tuple[Any, ...]) -> list[torch.Tensor]:
        if self._has_lists or (self._floats and has_dynamic_float(self._floats, run_time)):
            given = dict(zip(self._run_time + self._constants, run_time + constants, strict=True))
            return self._variants.find(given).run_any(*run_time)
        outputs: list[torch.Tensor] = self._keyed(*run_time, *constants)
        return outputs

    def _execute(self, *arguments: Any) -> Any:
        return self._operator.schema.pack(self._run(arguments[:-1], self._decoded(arguments[-1])))

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        return self._variants.fake(self._named(arguments))

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        constants = self._decoded(text := arguments[-1])
        constants = plain(constants) if "[" in text or "{" in text else constants  # a gradient rule may change them
        return dict(zip(self._run_time + self._constants, arguments[:-1] + constants, strict=True))

    def __tile_sources__(self) -> Iterable[Any]:
        definition, operator = self._definition, self._operator
        annotations = [source.visible_names(definition.function).get(name) for name in definition.annotation_names]
        text = ast.dump(definition.node)  # bytecode leaves out annotations
        return (
            definition.function,
            text,
            definition.outer,
            annotations,
            operator.schema.text(),
            self._gradient,
            operator.autocast,
        )

    def compile(self, /, *arguments: Any, **keywords: Any) -> JITKernel:
        """The variant for these arguments, which takes only run-time ones. T.const sizes may stand in for tensors."""
        sizes = {name: keywords.pop(name) for name in list(keywords) if name not in self._definition.arguments}
        absent = set(self._run_time) - {*self._positional[: len(arguments)], *keywords}
        values = self._defaults | self._bind(arguments, keywords | dict.fromkeys(absent))
        absent |= {name for name in self._run_time if isinstance(values[name], Pointer)}
        values |= {name: _as_example(values[name]) for name in self._run_time}
        # A tensor that is not given is still a parameter, unless it defaults to None.
        unseen = {name for name in absent if self._defaults.get(name, ...) is not None}
        return self._variants.find({name: values[name] for name in values.keys() - unseen}, sizes).kernel

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """`compile` of each tuple or dict of arguments, built side by side. With `ignore_error`, some may be None."""
        return build_all([with_arguments(self.compile, config) for config in configs], num_workers, ignore_error)

    def get_tir(self, /, *arguments: Any, **keywords: Any) -> PrimFunc:
        """The traced program of `compile(...)`."""
        return self.compile(*arguments, **keywords).prim_func

    def get_kernel_source(self, /, *arguments: Any, **keywords: Any) -> str:
        """The generated source of `compile(...)`."""
        return self.compile(*arguments, **keywords).get_kernel_source()

    def get_assembly(self, /, *arguments: Any, **keywords: Any) -> str:
        """The assembly of `compile(...)`."""
        return self.compile(*arguments, **keywords).get_assembly()

    def __reduce__(self) -> str:
        return self._definition.function.__qualname__

    def __repr__(self) -> str:
        return f"<tile kernel {self._stem}{self._definition.signature}>"


def _operand(parameter: Parameter, written: set[str], required: set[str]) -> Operand:
    if parameter.kind == "scalar":
        kind = "Scalar" if parameter.annotation is None else scalar_type(passed_type(parameter.annotation))
    elif parameter.is_list:
        kind = "Tensor[]"
    else:
        kind = "Tensor" if parameter.name in required and parameter.default is not None else "Tensor?"
    is_written = parameter.kind == "tensor" and parameter.name in written
    return Operand(parameter.name, kind, is_written, parameter.default, parameter.location)


def _check(definition: Definition, settings: Settings) -> None:
    name, location = definition.node.name, definition.location
    if definition.node.args.vararg or definition.node.args.kwarg:
        raise TileError(f"The kernel `{name}` cannot take *args or **kwargs.", location, "Name each parameter.")
    tensors = [parameter.name for parameter in definition.parameters if parameter.kind == "tensor"]
    for written in settings.writes or ():
        if written not in tensors:
            message = f"`writes` names `{written}`, which is not a tensor parameter of `{name}`."
            raise TileError(message, location, f"Choose from {', '.join(tensors)}.")
    if settings.out_idx is not None:
        remedy = "Make each output with T.empty, and return it."
        raise TileError(f"`out_idx` is for factories, but `{name}` is an eager-style kernel.", location, remedy)
