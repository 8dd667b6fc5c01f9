"""Runs the kernels of a generated module on CPU tensors, in Triton's interpreter.

The interpreter is switched on only for the length of a launch. Its conversions of bfloat16 and FP8 are wrong, and it
has no math library, so torch stands in for those parts. The source is the same that a GPU compiles.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  # the interpreter patches the modules that it finds among a function's globals
from triton.runtime import interpreter

from tile_dsl.backends.interface import Site
from tile_dsl.backends.triton.compiling import LANGUAGE_LOCK, execute
from tile_dsl.backends.triton.launching import descriptor, scratch_for
from tile_dsl.ir.errors import TileError, UnsupportedError

_BUILDER = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle
_numpy_type = interpreter._get_np_dtype

# The types that NumPy lacks, which the interpreter holds as unsigned integers.
_DISGUISED = {
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
}
_TORCH_NAMES = {"nearbyint": "round"}
_IDLE_READS = 2000  # of memory that a loop waits on, with no write in between


def _numbers(handle: Any) -> Any:
    real = _DISGUISED.get(handle.dtype.scalar.name)
    return handle.data if real is None else torch.from_numpy(np.array(handle.data)).view(real).float().numpy()


def _held_as(numbers: Any, dtype: Any) -> Any:
    real = _DISGUISED.get(dtype.name)
    if real is None:
        return _Handle(numbers.astype(_numpy_type(dtype)), dtype)
    values = torch.from_numpy(numbers.astype(np.float32))
    if real.itemsize == 1:  # GPUs saturate
        values = values.clamp(torch.finfo(real).min, torch.finfo(real).max)
    return _Handle(values.to(real).view(torch.uint8 if real.itemsize == 1 else torch.uint16).numpy(), dtype)


def _convert(source: Any, dtype: Any, *_: Any) -> Any:
    return _held_as(_numbers(source), dtype.scalar)


def _dot(a: Any, b: Any, accumulator: Any, precision: Any, *_: Any) -> Any:
    left, right = (_numbers(operand).astype(accumulator.data.dtype) for operand in (a, b))
    if a.dtype.scalar == tl.float32 and precision.name == "TF32":
        left, right = ((operand.view(np.int32) & -(1 << 13)).view(np.float32) for operand in (left, right))
    return _Handle(left @ right + accumulator.data, accumulator.dtype.scalar)


def _splat(block_type: Any, scalar: Any) -> Any:
    """The interpreter's own gives the result of a comparison the type of its operands."""
    return _Handle(np.full(block_type.shape, scalar.data), block_type.scalar)


def _call_plainly(function: Any, *arguments: Any, **options: Any) -> Any:
    return function.fn(*arguments, **options)


def _scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(_Handle(np.array([value]).astype(_numpy_type(dtype)), dtype), dtype)


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Gives Triton scalars, as a compiled loop does, where the interpreter would give Python's."""
    dtype = tl.int64 if any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) else tl.int32
    numbers = (bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds)
    return (_scalar(number, dtype) for number in range(*numbers))


def _reduce(block: Any, axis: int, combine: Any, **options: Any) -> Any:
    """By halves, since the interpreter would call `combine` for each element."""
    data, dtype = np.moveaxis(block.handle.data, axis, 0), block.dtype
    while len(data) > 1:
        halves = (tl.tensor(_Handle(half, dtype), tl.block_type(dtype, list(half.shape))) for half in np.split(data, 2))
        data = combine(*halves).handle.data
    shape = list(data.shape[1:])
    return tl.tensor(_Handle(data.reshape(shape or [1]), dtype), tl.block_type(dtype, shape) if shape else dtype)


class _MathLibrary:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            arrays = (torch.from_numpy(np.array(operand.handle.data)) for operand in operands)
            result, dtype = getattr(torch, _TORCH_NAMES.get(name, name))(*arrays).numpy(), operands[0].dtype
            is_block = any(operand.type.is_block() for operand in operands)
            return tl.tensor(_Handle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

        return call


def _print(pattern: str, active: Any, *values: Any) -> None:
    wanted, *columns = (array.ravel() for array in np.broadcast_arrays(*(v.handle.data for v in (active, *values))))
    for lane in np.flatnonzero(wanted):
        parts = (f"{column[lane]:g}" if column.dtype.kind == "f" else int(column[lane]) for column in columns)
        print(f"program {_BUILDER.grid_idx[0]}: {pattern.format(*parts)}")


class InterpretedModule:
    def __init__(self, source: str, sites: tuple[Site, ...]) -> None:
        self._names = execute(source, lambda function: function)
        self._names["libdevice"] = _MathLibrary()
        self._sites = sites
        self._idle_reads = 0

    def __call__(self, name: str, blocks: int, arguments: list[Any]) -> None:
        settings = self._names["KERNELS"][name]
        programs = 1 if settings["scratch_bytes"] else blocks
        scratch = scratch_for(settings, programs, torch.device("cpu"))
        arguments = arguments + [tensor.data_ptr() for tensor in scratch]
        with LANGUAGE_LOCK, self._interpreting(), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, about the lanes that only pad
            values = list(map(self._argument, settings["signature"].values(), arguments))
            _BUILDER.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                _BUILDER.set_grid_idx(program, 0, 0)
                self._idle_reads = 0
                self._names[name](*values, *settings["stages"].values())

    @staticmethod
    def _argument(kind: str, value: Any) -> Any:
        dtype = tl.str_to_ty(kind, None)
        if not isinstance(value, tuple):
            return _scalar(value, dtype)
        tiles = descriptor(*value)
        base = _scalar(tiles.base.data_ptr(), tl.pointer_type(dtype.block_type.element_ty))
        strides = [*(_scalar(stride, tl.int64) for stride in tiles.strides[:-1]), tl.constexpr(1)]
        sizes, box = [_scalar(size, tl.int32) for size in tiles.shape], list(map(tl.constexpr, tiles.block_shape))
        return tl.make_tensor_descriptor(base, sizes, strides, box)

    @contextmanager
    def _interpreting(self) -> Iterator[None]:
        patches = interpreter._patch_lang(_range)
        to_ir = tl.dtype.to_ir  # Triton 3.6 leaves out AMD's flavour of FP8
        replacements = [
            (tl.dtype, "to_ir", lambda dtype, builder: dtype if dtype == tl.float8e4b8 else to_ir(dtype, builder)),
            (triton.JITFunction, "__call__", _call_plainly),
            (interpreter.InterpretedFunction, "__call__", _call_plainly),
            (tl.tensor, "__index__", lambda scalar: scalar.handle.data.item()),
            (tl, "range", _range),
            (tl, "reduce", _reduce),
            (tl, "load", self._watching(tl.load)),
            (tl, "store", self._writing(tl.store)),
            (tl, "atomic_add", self._adding(tl.atomic_add)),
            (tl, "device_print", _print),
            (tl, "device_assert", self._assert),
            (_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False)),
            (_BUILDER, "cast_impl", _convert),
            (_BUILDER, "create_fp_to_fp", _convert),
            (_BUILDER, "create_dot", _dot),
            (_BUILDER, "create_splat", _splat),
            (_BUILDER, "create_maxnumf", partial(_BUILDER.binary_op, op=np.fmax)),  # those of Triton 3.6 keep NaN
            (_BUILDER, "create_minnumf", partial(_BUILDER.binary_op, op=np.fmin)),
        ]
        try:
            for owner, name, value in replacements:
                patches.set_attr(owner, name, value)
            yield
        finally:
            patches.restore()

    def _watching(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def watched(pointers: Any, **options: Any) -> Any:
            self._idle_reads += options.get("volatile", False)
            if self._idle_reads > _IDLE_READS:
                raise UnsupportedError(
                    "a loop waits for memory to change, but Triton's interpreter runs one block after another",
                    self._sites[0].location,
                    'wait only for blocks with lower indices, or run on "cpu" or "emulator"',
                )
            return load(pointers, **options)

        return watched

    def _writing(self, store: Callable[..., Any]) -> Callable[..., Any]:
        def writing(*arguments: Any, **options: Any) -> Any:
            self._idle_reads = 0
            return store(*arguments, **options)

        return writing

    @staticmethod
    def _adding(atomic_add: Callable[..., Any]) -> Callable[..., Any]:
        def add(pointers: Any, values: Any, mask: Any = None, **options: Any) -> Any:
            if values.dtype != tl.bfloat16:
                return atomic_add(pointers, values, mask=mask, **options)
            addresses, terms = pointers.handle.data, _numbers(values.handle)
            previous = _Handle(np.zeros(addresses.shape, np.uint16), tl.bfloat16)
            for lane in map(
                tuple, np.argwhere(np.broadcast_to(True if mask is None else mask.handle.data, terms.shape))
            ):
                cell = ctypes.c_uint16.from_address(int(addresses[lane]))
                previous.data[lane] = cell.value
                old = _numbers(_Handle(np.array([cell.value], np.uint16), tl.bfloat16))
                cell.value = _held_as(old + terms[lane], tl.bfloat16).data.item()
            return tl.tensor(previous, values.type)

        return add

    def _assert(self, condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            site = next((site for site in self._sites[1:] if message.startswith(f"{site.location}: ")), self._sites[0])
            text = message.removeprefix(f"{site.location}: ")
            raise TileError(f"assertion failed: {text}, in program {_BUILDER.grid_idx[0]}", site.location)
