"""The Triton back end: AMD GPUs, Blackwell's matmuls, other NVIDIA GPUs on request, and Triton's interpreter."""

from tile_dsl.backends.triton.backend import assembly, build, generate, load, toolchain, usage

__all__ = ["assembly", "build", "load", "generate", "toolchain", "usage"]
