"""A compiled program that can be called, and is an op."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import GenericAlias
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.analysis.effects import written_operands
from tile_dsl.compat.dispatcher import increment_versions, is_autocasting, is_observed
from tile_dsl.frontend import pickling
from tile_dsl.frontend.arguments import PointedAt
from tile_dsl.frontend.scalar_types import to_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tracer import PrimFunc, with_outputs
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.errors import Remark, TileError
from tile_dsl.ir.expr import Buffer, Var
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Program
from tile_dsl.jit.constants import decode
from tile_dsl.jit.derived import loading_scalars, without_tensors
from tile_dsl.jit.listings import Listings
from tile_dsl.jit.op import CallableOp
from tile_dsl.jit.options import Settings, read_settings
from tile_dsl.jit.pointers import taking_pointers, tensors_at_addresses
from tile_dsl.jit.reads import Recording
from tile_dsl.jit.shapes import bind_sizes, fake_outputs
from tile_dsl.library.casts import AutocastRule
from tile_dsl.library.fingerprints import digest
from tile_dsl.library.gradients import Gradient
from tile_dsl.library.operator import PLAIN_TENSORS, Operator
from tile_dsl.library.scalars import has_dynamic_float
from tile_dsl.library.schema import Operand, Schema, legal, scalar_type
from tile_dsl.profiler.kernels import Profiler
from tile_dsl.runtime import serial
from tile_dsl.runtime.executable import Executable
from tile_dsl.targets.selection import default_device
from tile_dsl.utils.parameters import KernelParam
from tile_dsl.utils.tensor import TensorSupplyType


@dataclass(frozen=True)
class Origin:
    """The jit function that a kernel came from. `op_name` is None if the program's text should name the op.

    `call` is a factory and the text of its arguments, if another process could read those.
    """

    name: str
    gradient: Gradient
    constants: Mapping[str, Any] = field(default_factory=dict)
    op_name: str | None = None
    call: tuple[Any, str] | None = None
    remarks: tuple[Remark, ...] = ()  # on a formula's schedule


class JITKernel(CallableOp, Listings):
    """One program as a function of tensors. It returns None, a tensor or a list, for no, one or several outputs.

    `launch(*arguments)` runs it as no op at all: without autograd, and always returning a list.
    """

    __class_getitem__: Any = classmethod(GenericAlias)

    # What the tuner chose and measured, in milliseconds, if this kernel came from it.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    # Set by the jit function that made it: what its trace read, and whether that is unchanged.
    _recording: Recording
    _is_current: Callable[[], bool]

    def __init__(self, func: PrimFunc, out_idx: int | Sequence[int] | None = None, **settings: Any) -> None:
        """Takes the keywords of `jit`. Nothing is compiled before the first call."""
        if not isinstance(func, PrimFunc):
            raise refuse(
                f"A kernel is made from a @T.prim_func, not from a {type(func).__name__}.",
                "If this is a function that returns one, call it first.",
            )
        read = read_settings(out_idx=out_idx, **settings)
        self._set_up(func.program, read, Origin(read.name or func.__name__, read.gradient()))

    @classmethod
    def _of(cls, program: Program, settings: Settings, origin: Origin) -> JITKernel:
        kernel = cls.__new__(cls)
        kernel._set_up(program, settings, origin)
        return kernel

    def _set_up(self, program: Program, settings: Settings, origin: Origin) -> None:
        self.program = program = with_outputs(program, settings.out_idx)
        options = settings.options
        options = replace(
            options,
            fast_math=options.fast_math or program.fast_math,
            compile_flags=options.compile_flags + program.flags,
        )
        self._executable = Executable(program, options, settings.target)
        self._inputs = list(program.inputs)
        self.launch = taking_pointers(self._executable.launch, self._inputs)
        self._names = tuple(parameter.name for parameter in self._inputs)
        self._constants, self._target = origin.constants, settings.target
        self._settings, self._origin = settings, origin
        self._derived: dict[Any, JITKernel] = {}
        changed = written_operands(program)
        self._tensors = [position for position, item in enumerate(self._inputs) if isinstance(item, Buffer)]
        self._pointers = [position for position in self._tensors if isinstance(self._inputs[position], PointedAt)]
        self._written = [position for position in self._tensors if self._inputs[position] in changed]
        operands = tuple(
            Operand(item.name, "Tensor", item in changed, location=item.location)
            if isinstance(item, Buffer)
            else Operand(item.name, scalar_type(item.dtype), location=program.location)
            for item in self._inputs
        )
        stem = legal(origin.name)
        schema = Schema(operands, tuple(program.parameters[position].name for position in program.outputs))

        @functools.cache
        def names() -> list[str]:
            return [origin.op_name or f"{stem}_{digest(self._text + repr(settings.options), 10)}"]

        autocast = _casts_of(program, settings) if origin.gradient.order else settings.autocast
        self._adopt(Operator(self, schema, origin.gradient, autocast, stem, names))
        self._is_single, self._casts = len(program.outputs) == 1 and not self._saved_count, autocast is not False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != len(self._names):
            arguments = self._bind(arguments, keywords)
        if is_dynamo_compiling():
            return self._returned(self._call_op(arguments))
        records = torch.is_grad_enabled()
        for position in self._tensors:
            tensor = arguments[position]
            if type(tensor) not in PLAIN_TENSORS or (records and tensor.requires_grad) or tensor.is_meta:
                break
        else:
            is_unusual = self._floats and has_dynamic_float(self._floats, arguments)
            if not (is_unusual or is_observed() or (self._casts and is_autocasting())):
                outputs = self._launch_op(arguments) if self._written else self.launch(*arguments)
                return outputs[0] if self._is_single else self._returned(outputs) if outputs else None
        arguments = tensors_at_addresses(self._pointers, arguments, self._target)
        if absent := tuple(position for position in self._tensors if arguments[position] is None):
            return self._without(absent)(*(item for position, item in enumerate(arguments) if position not in absent))
        self._operator.schema.check(self._operator.stem, arguments)
        return self._returned(self._call_op(arguments))

    def _returned(self, result: Any) -> Any:
        visible = self._visible(result)
        return list(visible) if isinstance(visible, tuple) else visible

    def _without(self, absent: tuple[int, ...]) -> JITKernel:
        """A kernel of its own, since its op has fewer operands. Gradient rules are for the whole signature."""
        if absent not in self._derived:
            tensors = [item for position in absent if isinstance(item := self._inputs[position], Buffer)]
            self._derive(absent, without_tensors(self.program, tensors))
        return self._derived[absent]

    def _derive(self, key: Any, program: Program) -> None:
        settings = replace(self._settings, out_idx=None, autocast=_casts_of(program, self._settings))
        origin = Origin(self._operator.stem, Gradient(saved=self._gradient.saved))
        self._derived[key] = JITKernel._of(program, settings, origin)

    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(arguments) :]
        if len(arguments) > len(self._names) or set(keywords) != set(rest):
            raise TileError(
                f"`{self._operator.stem}` takes the {len(self._names)} arguments ({', '.join(self._names)}), but was "
                f"given {len(arguments)}" + (f" and the keywords {', '.join(keywords)}." if keywords else "."),
                self.program.location,
                "Outputs that `out_idx` names are returned, and are not passed.",
            )
        return (*arguments, *[keywords[name] for name in rest])

    def _launch_op(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        outputs = self.launch(*arguments)
        if self._written:
            increment_versions([arguments[position] for position in self._written])
        return outputs

    def _run(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """A 0-d tensor for a float is read by the kernel, unless it is on the host and the kernel is not."""
        if not has_dynamic_float(self._floats, arguments):
            return self._launch_op(arguments)
        is_on_host = all(arguments[position].is_cpu for position in self._tensors)
        given, dtypes = list(arguments), {}
        for position in self._floats:
            value, parameter = given[position], self._inputs[position]
            if isinstance(value, torch.Tensor) and value.is_cpu and not (is_on_host and self._tensors):
                given[position] = value.item()
            elif isinstance(value, torch.Tensor) and isinstance(parameter, Var):
                given[position], dtypes[parameter] = value.detach()[None], to_dtype(value.dtype)
        if dtypes and (key := tuple(dtypes.items())) not in self._derived:
            self._derive(key, loading_scalars(self.program, dtypes))
        return (self._derived[key] if dtypes else self)._launch_op(given)

    def _execute(self, *arguments: Any) -> Any:
        return self._operator.schema.pack(self._run(arguments))

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        outputs = [
            buffer
            for position in self.program.outputs
            if isinstance(buffer := self.program.parameters[position], Buffer)
        ]
        tensors = [arguments[position] for position in self._tensors]
        return fake_outputs(outputs, bind_sizes(self._inputs, arguments), tensors, self._target)

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return {**self._constants, **dict(zip(self._names, arguments, strict=True))}

    @functools.cached_property
    def _text(self) -> str:
        return format_program(self.program)

    def __tile_sources__(self) -> Iterable[Any]:
        return self._text, self._gradient, self._operator.autocast

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        """The generated source, for the target that a call would use."""
        return self._executable.source()

    def get_assembly(self, form: str | None = None) -> str:
        """The device compiler's output. On CUDA `form` is "ptx" (the default) or "sass"."""
        return self._executable.assembly(form)

    def remarks(self) -> tuple[Remark, ...]:
        """What costs this kernel speed, such as a loop that could not be pipelined."""
        return self._origin.remarks + self._executable.remarks()

    @property
    def params(self) -> list[KernelParam]:
        """Every parameter, outputs included."""
        params = map(KernelParam.of, self.program.parameters)
        return [replace(param, dtype=ScalarType(param.dtype)) for param in params]

    @property
    def prim_func(self) -> PrimFunc:
        """The traced program."""
        return PrimFunc._of(self.program)

    @property
    def out_idx(self) -> list[int]:
        """The positions of the outputs in `params`."""
        return list(self.program.outputs)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        """Checks and times this kernel, on inputs of that kind."""
        return Profiler(
            self, self.params, self.out_idx, tensor_supply_type, self._written, default_device(self._target)
        )

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Runs this kernel, or `func`, on inputs that are made for it."""
        return self.get_profiler().run_once(func)

    @property
    def torch_function(self) -> JITKernel:
        """The kernel itself."""
        return self

    def get_tuner_result(self) -> dict[str, Any]:
        """`config`, `latency` and `ref_latency`."""
        if self.latency is None:
            raise refuse(f"`{self._operator.stem}` has not been tuned.", "Get the kernel from `tile_dsl.autotune`.")
        return {"config": self.config, "latency": self.latency, "ref_latency": self.ref_latency}

    def __copy__(self) -> JITKernel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        origin, gradient = self._origin, self._gradient
        factory, constants = origin.call or (None, "")
        settings = replace(self._settings, out_idx=None, reference=None)
        stored = serial.dumps((self.program, settings, gradient.order))
        call = factory and pickling.by_name(factory), constants, digest(self._text)
        forward, rule = gradient.hooks()
        state: dict[str, Any] = {"rule": rule and rule.function, "forward": forward and forward.function}
        state |= {"reference": gradient.reference, "materialize_grads": rule is None or rule.materialize_grads}
        state["constants"] = dict(self._constants) if gradient.functions() else {}
        state["tuning"] = self.config, self.latency, self.ref_latency
        return _unpickled, (pickling.VERSION, origin.name, call, stored), pickling.portable(state, {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This may be a factory's own kernel, which keeps what it has."""
        gradient = self._gradient
        gradient.reference = gradient.reference or state["reference"]
        if gradient.hooks()[1] is None and state["rule"] is not None:
            self.backward(state["rule"], materialize_grads=state.get("materialize_grads", True))
            if state.get("forward") is not None:
                self.forward(state["forward"])
        self._constants = self._constants or state["constants"]
        if self.config is None:
            self.config, self.latency, self.ref_latency = state["tuning"]

    def __repr__(self) -> str:
        return f"<JITKernel {self._operator.stem}({', '.join(self._names)})>"


def _casts_of(program: Program, settings: Settings) -> AutocastRule:
    """For a program that may lack some of its function's parameters."""
    casts, names = settings.autocast, {item.name for item in program.operands}
    return {name: casts[name] for name in casts.keys() & names} if isinstance(casts, Mapping) else casts


def _unpickled(version: int, name: str, call: tuple[bytes | None, str, str], stored: bytes) -> JITKernel:
    """The factory's kernel if it still gives this program, so that the op keeps its name. Else the stored program."""
    pickling.check_version(version)
    factory, constants, text = call
    with suppress(Exception):  # the factory may be gone, or take other arguments by now
        if factory is not None:
            arguments, keywords = decode(constants)
            kernel: JITKernel = pickle.loads(factory)(*arguments, **keywords)
            if digest(kernel._text) == text:
                return kernel
    program, settings, order = pickling.restored(version, stored)
    return JITKernel._of(program, settings, Origin(name, replace(settings.gradient(), order=order)))
