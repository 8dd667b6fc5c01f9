"""The Triton back end: AMD GPUs, NVIDIA GPUs on request, and Triton's interpreter for CPU tensors."""

from tile_dsl.backends.triton.backend import assembly, build, generate, load, toolchain

__all__ = ["assembly", "build", "load", "generate", "toolchain"]
