"""The size of the disk cache, and its clearing."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tile_dsl.backends import eviction
from tile_dsl.backends.cache import cache_directory
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.wording import counted, in_bytes


@dataclass(frozen=True)
class CacheUsage:
    """Files of compiled kernels, and their bytes. Tuning records are not among them."""

    directory: Path
    files: int
    bytes: int

    def __str__(self) -> str:
        return f"{in_bytes(self.bytes)} in {counted(self.files, 'file')}, in {self.directory}"


def cache_size() -> CacheUsage:
    """What `clear_cache` would delete."""
    folder = cache_directory()
    return _usage(folder, list(eviction.builds(folder)))


def clear_cache() -> CacheUsage:
    """Deletes compiled kernels, and says how much. Tuning records and other files stay; running programs go on."""
    folder = cache_directory()
    builds = list(eviction.builds(folder))
    try:
        for build in builds:
            eviction.delete(folder, build)
        for lock in eviction.locks(folder):
            lock.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Run this as the folder's owner, or point TILE_CACHE_DIR at another."
        raise TileError(f"Cannot delete {error.filename}: {error.strerror}.", remedy=remedy) from None
    return _usage(folder, builds)


def _usage(folder: Path, builds: list[eviction.Build]) -> CacheUsage:
    return CacheUsage(folder, sum(len(build.files) for build in builds), sum(build.size for build in builds))
