"""Runs hand-written CUDA source through the launcher, on the emulator or on a GPU, as if a lowering had made it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from tile_dsl.backends.interface import (
    KernelPlan,
    Lowered,
    Options,
    PointerArgument,
    ScalarArgument,
    Site,
    TensorMapArgument,
)
from tile_dsl.ir.dtypes import BY_NAME, float32, int32, int64
from tile_dsl.ir.errors import Location
from tile_dsl.ir.expr import Buffer, Const, Var
from tile_dsl.ir.stmt import Launch, Program
from tile_dsl.runtime.compilation import Compiler
from tile_dsl.runtime.executable import Executable

KERNELS = Path(__file__).parent / "kernels"

# A kernel's sites are its own lines, so that a report can be held against the line that it should name.
_PRELUDE = '#include "cuda/device.cuh"\n#include "wgmma_shapes.cuh"\n#define HERE __LINE__\nusing namespace tile;\n'

_PTX_TYPES = {"half": "f16", "bfloat16": "bf16", "float": "tf32", "i8": "s8", "u8": "u8"}
_DEPTHS = {"half": 16, "bfloat16": 16, "float": 8, "i8": 32, "u8": 32}


@dataclass(frozen=True)
class Map:
    """A tensor map argument. `box` runs outermost first, like the tensor's shape."""

    tensor: torch.Tensor
    box: tuple[int, ...]
    swizzle: int = 0


@dataclass(frozen=True)
class Shape:
    """The template arguments of one `Wgmma` that the source uses."""

    columns: int
    input: str
    major_m: bool = False
    major_n: bool = False

    @property
    def accumulator(self):
        return "i32" if self.input in ("i8", "u8") else "float"

    def __str__(self):
        return f"{self.columns}, {self.input}, {self.accumulator}, {self.major_m:d}, {self.major_n:d}"


class Module:
    """One file of `kernels/`, between `before` and `after`. It is compiled once, however many kernels it has.

    The emulator takes the `overlapping` ones to start before the previous kernel has ended.
    """

    def __init__(self, file, shapes=(), before="", after="", overlapping=()):
        self.path = KERNELS / file
        self.facts = tuple((f"{name}.facts", "0, true") for name in overlapping)
        text = self.path.read_text()
        self.source = f"{_PRELUDE}{before}\n#line 1\n{text}\n{after}"
        self.lines = ["", *text.splitlines()]
        self.header = "namespace tile {\n" + "".join(map(_specialisation, dict.fromkeys(shapes))) + "}\n"

    def run(self, name, *arguments, threads, grid=(1,), shared=0):
        """Arguments are tensors, `Map`s, ints and floats. Tensors are written in place."""
        values, parameters, plan_arguments, buffers = [], [], [], []
        for position, argument in enumerate(arguments):
            value = argument.tensor if isinstance(argument, Map) else argument
            if isinstance(value, torch.Tensor):
                parameter = _buffer(f"tensor{position}", value)
                plan_arguments.append(_tensor_argument(len(buffers), parameter, argument))
                buffers.append(parameter)
            else:
                parameter = Var(f"scalar{position}", float32 if isinstance(value, float) else int32)
                plan_arguments.append(ScalarArgument(parameter))
            values.append(value)
            parameters.append(parameter)
        blocks = _constants((*grid, 1, 1)[:3])
        plan = KernelPlan(name, blocks, threads, shared, tuple(plan_arguments))
        sites = tuple(Site(Location(str(self.path), line)) for line in range(len(self.lines)))
        lowered = Lowered(self.source, (plan,), sites, headers=(("wgmma_shapes.cuh", self.header), *self.facts))
        # The disk cache knows a build by its program, so the program's name must stand for the source.
        identity = hashlib.sha256(repr((self.source, self.header, name, shared, _maps(arguments))).encode()).hexdigest()
        launch = Launch(tuple(Var(axis) for axis in "xyz"), blocks, Var("thread"), threads, ())
        program = Program(f"{name}_{identity}", tuple(parameters), (), (launch,))
        with mock.patch.object(Compiler, "lower", return_value=lowered):
            Executable(program, Options())(*values)

    def marked_lines(self, error):
        """The comments that end the lines which `error` shows."""
        numbers = re.findall(rf'File "{re.escape(str(self.path))}", line (\d+)', str(error))
        return {self.lines[int(number)].partition("// ")[2] for number in numbers}


def swizzled(offsets, span):
    """Where the bytes at `offsets` of shared memory go, under a swizzle of `span` bytes (16 for none)."""
    return offsets ^ (offsets // 128 % (span // 16) * 16)


def _constants(values):
    return tuple(Const(value, int64) for value in values)


def _maps(arguments):
    return [(argument.box, argument.swizzle) if isinstance(argument, Map) else None for argument in arguments]


def _buffer(name, tensor):
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    return Buffer(name, _constants(tensor.shape), dtype, "global", _constants(tensor.stride()))


def _tensor_argument(index, buffer, argument):
    if not isinstance(argument, Map):
        return PointerArgument(index)
    strides = _constants(stride * buffer.dtype.bytes for stride in argument.tensor.stride()[-2::-1])
    return TensorMapArgument(index, buffer.dtype, buffer.shape[::-1], strides, argument.box[::-1], argument.swizzle)


def _specialisation(shape):
    """The GPU's `Wgmma` for one shape, spelled here so that these tests do not depend on the lowering."""
    count, kind = shape.columns // 2, _PTX_TYPES[shape.input]
    integer, sixteen_bit = shape.accumulator == "i32", _DEPTHS[shape.input] == 16
    opcode = f"wgmma.mma_async.sync.aligned.m64n{shape.columns}k{_DEPTHS[shape.input]}"
    opcode += f".{'s32' if integer else 'f32'}.{kind}.{kind}"
    accumulators = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{"r" if integer else "f"}"(d[{i}])' for i in range(count))

    def function(name, parameter, a, inputs, majors):
        b = count + len(inputs)
        flags = "" if integer else ", 1, 1" + "".join(f", {major:d}" for major in majors if sixteen_bit)
        return (
            f"  static TILE_INLINE void {name}({shape.accumulator}* d, {parameter}, u64 b, bool keep, int) {{\n"
            f'    asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; {opcode} {{{accumulators}}}, {a}, %{b}, '
            f'p{flags};}}" : {outputs} : {", ".join(inputs)}, "l"(b), "r"((int)keep));\n  }}\n'
        )

    words = [f'"r"(reinterpret_cast<const u32*>(a)[{i}])' for i in range(4)]
    a_registers = "{" + ", ".join(f"%{count + i}" for i in range(4)) + "}"
    return (
        f"template <> struct Wgmma<{shape}> {{\n"
        + function("shared", "u64 a", f"%{count}", ['"l"(a)'], (shape.major_m, shape.major_n))
        + function("registers", f"const {shape.input}* a", a_registers, words, (shape.major_n,))
        + "};\n"
    )
