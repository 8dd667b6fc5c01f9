"""Runs the kernels of a generated module on CPU tensors, in Triton's interpreter, which is on only for a launch."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from tile_dsl.backends.interface import Site
from tile_dsl.backends.triton.compiling import LANGUAGE_LOCK, execute
from tile_dsl.backends.triton.launching import descriptor, scratch_for
from tile_dsl.compat.triton_interpreter import MathLibrary, interpreting, scalar
from tile_dsl.ir.errors import TileError, UnsupportedError

_IDLE_READS = 2000  # of memory that a loop waits on, with no write in between


class InterpretedModule:
    def __init__(self, source: str, sites: tuple[Site, ...]) -> None:
        self._names = execute(source, lambda function: function)
        self._names["libdevice"] = MathLibrary()
        self._sites = sites
        self._program = self._idle_reads = 0

    def __call__(self, name: str, blocks: int, arguments: list[Any]) -> None:
        settings = self._names["KERNELS"][name]
        programs = 1 if settings["scratch_bytes"] else blocks
        scratch = scratch_for(settings, programs, torch.device("cpu"))
        arguments = arguments + [tensor.data_ptr() for tensor in scratch]
        interpreter = interpreting(load=self._watching, store=self._writing, device_assert=lambda _: self._assert)
        with LANGUAGE_LOCK, interpreter as builder, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, about the lanes that only pad
            values = list(map(self._argument, settings["signature"].values(), arguments))
            builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                self._program, self._idle_reads = program, 0
                self._names[name](*values, *settings["stages"].values())

    @staticmethod
    def _argument(kind: str, value: Any) -> Any:
        dtype = tl.str_to_ty(kind, None)
        if not isinstance(value, tuple):
            return scalar(value, dtype)
        tiles = descriptor(*value)
        base = scalar(tiles.base.data_ptr(), tl.pointer_type(dtype.block_type.element_ty))
        strides = [*(scalar(stride, tl.int64) for stride in tiles.strides[:-1]), tl.constexpr(1)]
        sizes, box = [scalar(size, tl.int32) for size in tiles.shape], list(map(tl.constexpr, tiles.block_shape))
        return tl.make_tensor_descriptor(base, sizes, strides, box)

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

    def _assert(self, condition: Any, message: str) -> None:
        if not condition.handle.data.all():
            site = next((site for site in self._sites[1:] if message.startswith(f"{site.location}: ")), self._sites[0])
            text = message.removeprefix(f"{site.location}: ")
            raise TileError(f"assertion failed: {text}, in program {self._program}", site.location)
