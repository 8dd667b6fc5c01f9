"""A program that can be called with tensors."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from tile_dsl.backends.interface import Assumptions, Options
from tile_dsl.ir.errors import Remark
from tile_dsl.ir.expr import Buffer, known_int
from tile_dsl.ir.stmt import Program
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.compilation import Artifact, Compiler, backend_for
from tile_dsl.runtime.placement import Placement, can_use_tf32, torch_allows_tf32
from tile_dsl.targets.selection import Target, is_amd, parse_target, resolve_target


class Executable:
    """Takes the program's parameters other than its outputs, in order, and returns the outputs.

    It compiles on first use, once for each target and set of `Assumptions` that its calls meet. `launch` is the same
    call without a Python frame. The methods that show the generated code show the build for aligned tensors.
    """

    def __init__(self, program: Program, options: Options, target: str | Target | None = None) -> None:
        self.program = program
        self.options = options
        self._target = parse_target(target)
        self._compiler = Compiler(program, options)
        place = partial(Placement, self._compiler, self._target)
        self.launch = _launcher.Launcher(self._compiler.encoder.signature(), place)

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        return self.launch(*arguments)

    def source(self) -> str:
        return self._compiler.lower(*self._chosen_build()).source

    def assembly(self, form: str | None = None) -> str:
        target, assumptions = self._chosen_build()
        return backend_for(target).assembly(self._compiler.lower(target, assumptions), target, self.options, form)

    def remarks(self) -> tuple[Remark, ...]:
        target, assumptions = self._usual_build()
        return self._compiler.compile(target, assumptions, target).remarks

    def start(self, submit: Callable[[Callable[[], Artifact]], Future[Artifact]]) -> None:
        """Begins the build for aligned tensors, of which `submit` gets the outside compiler's part."""
        target, assumptions = self._usual_build()
        self._compiler.start(target, assumptions, target, submit)

    def _chosen_build(self) -> tuple[Target, Assumptions]:
        target, assumptions = self._usual_build()
        return self._compiler.choose(target, assumptions)[0], assumptions

    def _usual_build(self) -> tuple[Target, Assumptions]:
        target = resolve_target(self._target)
        in_bytes = is_amd(target)
        spans = [_least_span(tensor) * (tensor.dtype.bytes if in_bytes else 1) for tensor in self.program.tensors]
        return target, Assumptions(
            aligned=tuple(span > 0 for span in spans),
            wide=any(span >= 2**31 for span in spans),
            allow_tf32=can_use_tf32(self.program, target) and torch_allows_tf32(),
        )


def _least_span(tensor: Buffer) -> int:
    """The elements that `tensor` spans if each of its run-time sizes and strides is 1."""
    sizes, strides = (
        [1 if (value := known_int(expr)) is None else value for expr in exprs]
        for exprs in (tensor.shape, tensor.strides)
    )
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
