"""The CUDA back end: our own lowering to CUDA C++, built by NVRTC."""

from __future__ import annotations

from tile_dsl.backends.cuda.codegen.nvrtc import assembly, build, toolchain
from tile_dsl.backends.interface import Assumptions, Lowered, Options
from tile_dsl.ir.stmt import Program
from tile_dsl.targets.selection import Target

__all__ = ["assembly", "build", "generate", "toolchain"]


def generate(program: Program, target: Target, assumptions: Assumptions, options: Options) -> Lowered:
    # Imported here so that a hit in the disk cache does not pay for loading the passes.
    from tile_dsl.backends.cuda.pipeline import lower_program

    return lower_program(program, target, assumptions, options)
