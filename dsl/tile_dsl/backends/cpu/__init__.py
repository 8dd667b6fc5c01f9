"""The CPU back end: C++ for the host compiler, and the simplest statement of what a program means."""

from tile_dsl.backends.cpu.backend import assembly, build, generate, toolchain

__all__ = ["assembly", "build", "generate", "toolchain"]
