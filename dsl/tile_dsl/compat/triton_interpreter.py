"""Triton's interpreter, through its private names, with its faults mended.

Its conversions of bfloat16 and FP8 are wrong, and it has no math library, so torch stands in for those parts.
"""

from __future__ import annotations

import ctypes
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
_TORCH_NAMES = {"nearbyint": "round", "add_rn": "add", "mul_rn": "mul", "div_rn": "div", "sqrt_rn": "sqrt"}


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


def _splat(block_type: Any, value: Any) -> Any:
    """The interpreter's own gives the result of a comparison the type of its operands."""
    return _Handle(np.full(block_type.shape, value.data), block_type.scalar)


def _call_plainly(function: Any, *arguments: Any, **options: Any) -> Any:
    return function.fn(*arguments, **options)


def scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(_Handle(np.array([value]).astype(_numpy_type(dtype)), dtype), dtype)


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Gives Triton scalars, as a compiled loop does, where the interpreter would give Python's."""
    dtype = tl.int64 if any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) else tl.int32
    numbers = (bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds)
    return (scalar(number, dtype) for number in range(*numbers))


def _reduce(block: Any, axis: int, combine: Any, **options: Any) -> Any:
    """By halves, since the interpreter would call `combine` for each element."""
    data, dtype = np.moveaxis(block.handle.data, axis, 0), block.dtype
    while len(data) > 1:
        halves = (tl.tensor(_Handle(half, dtype), tl.block_type(dtype, list(half.shape))) for half in np.split(data, 2))
        data = combine(*halves).handle.data
    shape = list(data.shape[1:])
    return tl.tensor(_Handle(data.reshape(shape or [1]), dtype), tl.block_type(dtype, shape) if shape else dtype)


def _fused(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


class MathLibrary:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            arrays = (torch.from_numpy(np.array(operand.handle.data)) for operand in operands)
            function = _fused if name == "fma_rn" else getattr(torch, _TORCH_NAMES.get(name, name))
            result, dtype = function(*arrays).numpy(), operands[0].dtype
            is_block = any(operand.type.is_block() for operand in operands)
            return tl.tensor(_Handle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

        return call


def _print(pattern: str, active: Any, *values: Any) -> None:
    wanted, *columns = (array.ravel() for array in np.broadcast_arrays(*(v.handle.data for v in (active, *values))))
    for lane in np.flatnonzero(wanted):
        parts = (f"{column[lane]:g}" if column.dtype.kind == "f" else int(column[lane]) for column in columns)
        print(f"program {_BUILDER.grid_idx[0]}: {pattern.format(*parts)}")


def _adding(atomic_add: Callable[..., Any]) -> Callable[..., Any]:
    def add(pointers: Any, values: Any, mask: Any = None, **options: Any) -> Any:
        if values.dtype != tl.bfloat16:
            return atomic_add(pointers, values, mask=mask, **options)
        addresses, terms = pointers.handle.data, _numbers(values.handle)
        previous = _Handle(np.zeros(addresses.shape, np.uint16), tl.bfloat16)
        for lane in map(tuple, np.argwhere(np.broadcast_to(True if mask is None else mask.handle.data, terms.shape))):
            cell = ctypes.c_uint16.from_address(int(addresses[lane]))
            previous.data[lane] = cell.value
            old = _numbers(_Handle(np.array([cell.value], np.uint16), tl.bfloat16))
            cell.value = _held_as(old + terms[lane], tl.bfloat16).data.item()
        return tl.tensor(previous, values.type)

    return add


def replacements() -> list[tuple[Any, str, Any]]:
    to_ir = tl.dtype.to_ir  # Triton 3.6 leaves out AMD's flavour of FP8
    return [
        (tl.dtype, "to_ir", lambda dtype, builder: dtype if dtype == tl.float8e4b8 else to_ir(dtype, builder)),
        (triton.JITFunction, "__call__", _call_plainly),
        (interpreter.InterpretedFunction, "__call__", _call_plainly),
        (tl.tensor, "__index__", lambda value: value.handle.data.item()),
        (tl, "range", _range),
        (tl, "reduce", _reduce),
        (tl, "atomic_add", _adding(tl.atomic_add)),
        (tl, "device_print", _print),
        (_BUILDER, "options", replace(_BUILDER.options, sanitize_overflow=False)),
        (_BUILDER, "cast_impl", _convert),
        (_BUILDER, "create_fp_to_fp", _convert),
        (_BUILDER, "create_dot", _dot),
        (_BUILDER, "create_splat", _splat),
        (_BUILDER, "create_maxnumf", partial(_BUILDER.binary_op, op=np.fmax)),  # those of Triton 3.6 keep NaN
        (_BUILDER, "create_minnumf", partial(_BUILDER.binary_op, op=np.fmin)),
    ]


@contextmanager
def interpreting(**wrappers: Callable[[Any], Any]) -> Iterator[Any]:
    """Switches the interpreter on, with `wrappers` around those functions of its language. It gives the builder."""
    patches = interpreter._patch_lang(_range)
    try:
        for owner, name, value in replacements():
            patches.set_attr(owner, name, value)
        for name, wrap in wrappers.items():
            patches.set_attr(tl, name, wrap(getattr(tl, name)))
        yield _BUILDER
    finally:
        patches.restore()
