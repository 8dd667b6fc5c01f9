"""`tilelang.env`: where the cache is, and whether it is on."""

from __future__ import annotations

import os
from types import ModuleType

from tile_dsl.backends import cache


class Environment(ModuleType):
    """It is a module too, and its own `env`, since both are imported."""

    env = property(lambda self: self)
    enable_cache, disable_cache = staticmethod(cache.enable_cache), staticmethod(cache.disable_cache)
    is_cache_enabled = staticmethod(cache.is_cache_enabled)

    @property
    def TILELANG_CACHE_DIR(self) -> str:
        """For a project's own files. Our cache lies beside it, and `TILE_CACHE_DIR` moves both."""
        return os.environ.get("TILELANG_CACHE_DIR") or str(cache.cache_directory() / "tilelang")

    @property
    def TILELANG_TMP_DIR(self) -> str:
        return os.path.join(self.TILELANG_CACHE_DIR, "tmp")

    @property
    def CUDA_HOME(self) -> str:
        """Nothing here needs it."""
        return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH", "")

    @property
    def ROCM_HOME(self) -> str:
        return os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME", "")


env = Environment("tile_dsl.env")
