"""The emulator: the CUDA back end's own source, compiled for the host and run under a sanitizer."""

from tile_dsl.backends.emulator.backend import assembly, build, generate, toolchain

__all__ = ["assembly", "build", "generate", "toolchain"]
