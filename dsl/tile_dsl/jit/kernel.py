"""A compiled program that can be called, and what it shares with eager-style kernels: being an op."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.analysis.effects import written_operands
from tile_dsl.frontend import pickling
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tracer import PrimFunc, with_outputs
from tile_dsl.frontend.values import ScalarType
from tile_dsl.ir.errors import Remark, TileError
from tile_dsl.ir.expr import Buffer
from tile_dsl.ir.printer import format_program
from tile_dsl.ir.stmt import Program
from tile_dsl.jit.absent import without_tensors
from tile_dsl.jit.constants import decode
from tile_dsl.jit.options import Settings, read_settings
from tile_dsl.jit.pointers import taking_pointers
from tile_dsl.jit.reads import Recording
from tile_dsl.jit.shapes import bind_sizes, fake_outputs
from tile_dsl.library import dynamo, namespace
from tile_dsl.library.fingerprints import digest
from tile_dsl.library.gradients import Gradient
from tile_dsl.library.namespace import legal
from tile_dsl.library.operator import PLAIN_TENSORS, Operator, constant_under_compile, is_observed, traced_op
from tile_dsl.library.schema import Operand, Schema, scalar_type
from tile_dsl.profiler.kernels import Profiler
from tile_dsl.runtime import serial
from tile_dsl.runtime.executable import Executable
from tile_dsl.targets.selection import device_type, gpu_ordinal, resolve_target
from tile_dsl.utils.parameters import KernelParam
from tile_dsl.utils.tensor import TensorSupplyType

F = TypeVar("F", bound=Callable[..., Any])

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
CHANGED_IN_GRAPH = (
    "This function changes Python state that a tile kernel reads. Change it before the compiled function is called, "
    "or pass the value to the kernel as an argument."
)


@constant_under_compile
def _reads_pending_change(token: str, constants: str) -> bool:
    kernel: Any = namespace.operators[token].implementation
    reads = kernel._reads(constants)
    return dynamo.has_pending_change(reads, reads.tensors)


def settle_changes(token: str, constants: str) -> None:
    """Under Dynamo, before an op that may trace when it runs."""
    if _reads_pending_change(token, constants):
        torch._dynamo.graph_break(msg=CHANGED_IN_GRAPH)


class OperatorKernel:
    _operator: Operator

    @property
    def op(self) -> Any:
        """This kernel's overload in `torch.ops.tile`."""
        return traced_op(self._token) if is_dynamo_compiling() else self._operator.define()

    def backward(self, rule: F) -> F:
        """Registers `rule(*output_gradients, **wanted)`, which returns a gradient for each tensor parameter.

        By name it may ask for any parameter of the kernel, for `output`, and for the set of names `needs_grad`.
        """
        self._operator.gradient.set_rule(rule)
        return rule

    def _adopt(self, operator: Operator) -> None:
        # Dynamo reads only these plain attributes.
        self._operator, self._token, self._results = operator, operator.token, operator.schema.results

    def _guard_gradient(self, arguments: tuple[Any, ...]) -> None:
        """A compiled backward pass holds whatever the rule or the reference read when it was traced."""
        gradient = self._operator.gradient
        function = gradient.active_rule or gradient.reference
        if function is not None and dynamo.is_making_graph() and torch._C._any_requires_grad(*arguments):
            given = {name: value for name, value in self._named(arguments).items() if not isinstance(value, _TRACED)}
            dynamo.guard(self._operator.stem, Recording(function, given).checks)

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> OperatorKernel:
        return self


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


class JITKernel(OperatorKernel):
    """One program as a function of tensors. It returns None, a tensor or a list, for no, one or several outputs.

    `launch(*arguments)` runs it as no op at all: without autograd, and always returning a list.
    """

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
        self._set_up(func.program, read, Origin(read.name or func.__name__, Gradient(read.reference)))

    @classmethod
    def _of(cls, program: Program, settings: Settings, origin: Origin) -> JITKernel:
        kernel = cls.__new__(cls)
        kernel._set_up(program, settings, origin)
        return kernel

    def _set_up(self, program: Program, settings: Settings, origin: Origin) -> None:
        self.program = program = with_outputs(program, settings.out_idx)
        self._executable = Executable(program, settings.options, settings.target)
        self._inputs = [item for position, item in enumerate(program.parameters) if position not in program.outputs]
        self.launch = taking_pointers(self._executable.launch, self._inputs)
        self._names = tuple(parameter.name for parameter in self._inputs)
        self._constants, self._target = origin.constants, settings.target
        self._settings, self._origin = settings, origin
        self._reduced: dict[tuple[int, ...], JITKernel] = {}
        changed = written_operands(program)
        self._tensors = [position for position, item in enumerate(self._inputs) if isinstance(item, Buffer)]
        self._written = [position for position in self._tensors if self._inputs[position] in changed]
        operands = tuple(
            Operand(item.name, "Tensor", item in changed, location=item.location)
            if isinstance(item, Buffer)
            else Operand(item.name, scalar_type(item.dtype), location=program.location)
            for item in self._inputs
        )
        stem, schema = legal(origin.name), Schema(operands, len(program.outputs))

        @functools.cache
        def names() -> list[str]:
            return [origin.op_name or f"{stem}_{digest(self._text + repr(settings.options), 10)}"]

        self._adopt(Operator(self, schema, origin.gradient, stem, names))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != len(self._names):
            arguments = self._bind(arguments, keywords)
        if is_dynamo_compiling():
            result = traced_op(self._token)(*arguments)
            return result if self._results == 1 or result is None else list(result)
        records = torch.is_grad_enabled()
        for position in self._tensors:
            tensor = arguments[position]
            if type(tensor) not in PLAIN_TENSORS or (records and tensor.requires_grad) or tensor.is_meta:
                break
        else:
            if not is_observed():
                outputs = self._run(arguments) if self._written else self.launch(*arguments)
                return outputs[0] if self._results == 1 else outputs or None
        if absent := tuple(position for position in self._tensors if arguments[position] is None):
            return self._without(absent)(*(item for position, item in enumerate(arguments) if position not in absent))
        self._operator.schema.check(self._operator.stem, arguments)
        result = self._operator.define()(*arguments)
        return result if self._results == 1 or result is None else list(result)

    def _without(self, absent: tuple[int, ...]) -> JITKernel:
        """A kernel of its own, since its op has fewer operands. Gradient rules are for the whole signature."""
        if absent not in self._reduced:
            tensors = [item for position in absent if isinstance(item := self._inputs[position], Buffer)]
            program, settings = without_tensors(self.program, tensors), replace(self._settings, out_idx=None)
            self._reduced[absent] = JITKernel._of(program, settings, Origin(self._operator.stem, Gradient()))
        return self._reduced[absent]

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

    def _run(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        outputs = self.launch(*arguments)
        if self._written:
            torch._C._increment_version([arguments[position] for position in self._written])
        return outputs

    def _fake(self, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
        self._guard_gradient(arguments)
        outputs = [
            buffer
            for position in self.program.outputs
            if isinstance(buffer := self.program.parameters[position], Buffer)
        ]
        return fake_outputs(outputs, bind_sizes(self._inputs, arguments), arguments, self._target)

    def _named(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        return {**self._constants, **dict(zip(self._names, arguments, strict=True))}

    @functools.cached_property
    def _text(self) -> str:
        return format_program(self.program)

    def __tile_sources__(self) -> Iterable[Any]:
        return self._text, self._operator.gradient

    def get_kernel_source(self) -> str:
        """The generated source, for the target that a call would use."""
        return self._executable.source()

    def get_assembly(self, form: str | None = None) -> str:
        """The device compiler's output. On CUDA `form` is "ptx" (the default) or "sass"."""
        return self._executable.assembly(form)

    def remarks(self) -> tuple[Remark, ...]:
        """What costs this kernel speed, such as a loop that could not be pipelined."""
        return self._executable.remarks()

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
        return Profiler(self, self.params, self.out_idx, tensor_supply_type, self._written, self._default_device())

    def get_tuner_result(self) -> dict[str, Any]:
        """`config`, `latency` and `ref_latency`."""
        if self.latency is None:
            raise refuse(f"`{self._operator.stem}` has not been tuned.", "Get the kernel from `tile_dsl.autotune`.")
        return {"config": self.config, "latency": self.latency, "ref_latency": self.ref_latency}

    def _default_device(self) -> torch.device:
        is_gpu = device_type(resolve_target(self._target)) == "cuda"
        return torch.device("cuda", gpu_ordinal(None)) if is_gpu else torch.device("cpu")

    def __copy__(self) -> JITKernel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        origin, gradient = self._origin, self._operator.gradient
        factory, constants = origin.call or (None, "")
        settings = replace(self._settings, out_idx=None, reference=None)
        stored = serial.dumps((self.program, settings, gradient.order))
        call = factory and pickling.by_name(factory), constants, digest(self._text)
        state: dict[str, Any] = {"rule": gradient.active_rule, "reference": gradient.reference}
        state["constants"] = dict(self._constants) if any(state.values()) else {}
        state["tuning"] = self.config, self.latency, self.ref_latency
        return _unpickled, (pickling.VERSION, origin.name, call, stored), pickling.portable(state, {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This may be a factory's own kernel, which keeps what it has."""
        gradient = self._operator.gradient
        gradient.reference = gradient.reference or state["reference"]
        if gradient.active_rule is None and state["rule"] is not None:
            gradient.set_rule(state["rule"])
        self._constants = self._constants or state["constants"]
        if self.config is None:
            self.config, self.latency, self.ref_latency = state["tuning"]

    def __repr__(self) -> str:
        return f"<JITKernel {self._operator.stem}({', '.join(self._names)})>"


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
    return JITKernel._of(program, settings, Origin(name, Gradient(order=order)))
