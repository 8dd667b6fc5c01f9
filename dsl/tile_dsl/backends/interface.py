"""What a back end is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tile_dsl.ir.dtypes import DType
from tile_dsl.ir.errors import Location, Remark
from tile_dsl.ir.expr import FALSE, Expr
from tile_dsl.ir.stmt import Program
from tile_dsl.targets.selection import Target


@dataclass(frozen=True)
class Assumptions:
    """What one build may take for granted. The launcher works it out on every call, and picks the build to match.

    `aligned` has an entry for each of `Program.tensors`. True promises that the tensor is not empty, its address is
    a multiple of 16, its last stride is 1 if that is a run-time value, and every other run-time stride is a positive
    multiple of 16 bytes below 2**40. Constant strides promise nothing: the back end can see them.
    Unless `wide` is set, every tensor spans fewer than 2**31 elements. On AMD it spans fewer than 2**31 bytes,
    which is as far as buffer instructions reach. Unless `long_indices` is set, the run-time sizes are too small to take
    any 32-bit arithmetic on them past its range.
    """

    aligned: tuple[bool, ...]
    wide: bool = False
    allow_tf32: bool = False
    long_indices: bool = False


@dataclass(frozen=True)
class Options:
    """The user's switches."""

    fast_math: bool = False
    compile_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class PointerArgument:
    """The address of `Program.tensors[tensor]`."""

    tensor: int


@dataclass(frozen=True)
class ScalarArgument:
    """A scalar parameter or a symbol, in its own dtype; a 16-bit float travels as float32."""

    value: Expr


class Window(NamedTuple):
    """A convolution's window starts at every `stride`-th pixel from `lower` on, and up to `upper` past the last one."""

    lower: int
    upper: int
    stride: int


@dataclass(frozen=True)
class TensorMapArgument:
    """A 128-byte TMA descriptor of `Program.tensors[tensor]`, passed by value. Axes run innermost first.

    `strides` are in bytes and leave out the innermost axis. `swizzle` is 0, 32, 64 or 128 bytes.
    With a `window` it is an im2col map of an NHWC tensor, whose `box` is (channels, pixels, 1, 1).
    `short` is an axis of the box, and a lesser length that each call gives it.
    """

    tensor: int
    dtype: DType
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int
    window: Window | None = None
    short: tuple[int, Expr] | None = None


Argument = PointerArgument | ScalarArgument | TensorMapArgument


@dataclass(frozen=True)
class KernelPlan:
    """One launch. Its expressions are integer arithmetic on the program's symbols and scalar parameters.

    A launch with a grid axis below 1 is skipped. `overlaps` says that the kernel waits for its predecessor on the
    stream by itself, so that it may be launched with programmatic stream serialisation.
    """

    symbol: str
    grid: tuple[Expr, Expr, Expr]
    threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    overlaps: bool = False
    paired: Expr = FALSE  # whether its blocks form clusters of two


@dataclass(frozen=True)
class Site:
    """A place in the user's program. Generated code refers to one by its index in `Lowered.sites`."""

    location: Location | None
    buffer: str = ""


@dataclass(frozen=True)
class Lowered:
    """Generated source and how to launch it. `headers` are further generated files, as (name, text)."""

    source: str
    kernels: tuple[KernelPlan, ...]
    sites: tuple[Site, ...] = ()
    remarks: tuple[Remark, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Built:
    """A cubin, or a shared library with the entry points of `csrc/common/host_abi.h`."""

    binary: bytes
    remarks: tuple[Remark, ...] = ()


class Backend(Protocol):
    """Each back end's package offers these functions."""

    def generate(self, program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered: ...

    def build(self, lowered: Lowered, target: Target, options: Options) -> Built: ...

    def assembly(self, lowered: Lowered, target: Target, options: Options, form: str | None = None) -> str:
        """The compiler's output as text. On CUDA `form` is "ptx" (the default) or "sass"."""

    def toolchain(self, target: Target) -> str:
        """Identifies the outside compiler, and the processor where that matters, for the cache key. It is quick."""
