"""Builds `csrc/emulator/machine` once, with optimisation, for every kernel to link."""

from __future__ import annotations

import functools
import hashlib

from tile_dsl.backends import cache, host_compiler
from tile_dsl.backends.sources import include_directory

_FLAGS = ("-c", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-w")


@functools.cache
def machine_object(compiler: str) -> bytes:
    """The object file. `compiler` is `host_compiler.identity()`."""
    root = include_directory()
    files = sorted(path for folder in ("common", "emulator") for path in (root / folder).rglob("*"))
    sources = [(path.relative_to(root).as_posix(), path.read_text()) for path in files if path.suffix in (".h", ".cpp")]
    # Keyed on these sources alone, not on the whole compiler: work on a pass should not cost this build each time.
    name = hashlib.sha256(ascii((compiler, _FLAGS, sources)).encode()).hexdigest() + ".machine"
    with cache.locked(name):
        binary = cache.read(name)
        if binary is None:
            whole = "".join(f'#include "{file}"\n' for file, _ in sources if file.endswith(".cpp"))
            binary = host_compiler.build_library(whole, sources, _FLAGS)
            cache.write(name, binary)
        return binary
