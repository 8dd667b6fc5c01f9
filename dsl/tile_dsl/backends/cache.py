"""The disk cache: checksummed files, named by the hash of all that went into them.

An entry is written aside and renamed into place, so readers need no lock. One that is missing, damaged or from another
version is a miss, and a folder that cannot be written only makes the cache forgetful.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from tile_dsl.backends import eviction
from tile_dsl.backends.sources import include_directory

_FORMAT = eviction.MAGIC + b"1\n"
_COMPILER_PACKAGES = ("ir", "analysis", "transforms", "targets", "backends", "runtime")
_SOURCE_SUFFIXES = (".py", ".h", ".cuh", ".cpp")
_PATIENCE_SECONDS = 60

_is_enabled = True


def enable_cache() -> None:
    """Undoes `disable_cache`."""
    global _is_enabled
    _is_enabled = True


def disable_cache() -> None:
    """Keeps this process from reading or writing builds and tuning records. Kernels that it holds stay compiled."""
    global _is_enabled
    _is_enabled = False


def is_cache_enabled() -> bool:
    """Whether builds and tuning records are read from the disk and written to it."""
    return _is_enabled


def cache_directory() -> Path:
    chosen = os.environ.get("TILE_CACHE_DIR")
    folder = chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tile-ops")
    return Path(os.path.expanduser(folder))


def make_key(*parts: object) -> str:
    """A name for what this compiler makes of `parts`, whose `repr` must be complete."""
    return hashlib.sha256(ascii((_running_compiler(), parts)).encode()).hexdigest()


def read(name: str) -> bytes | None:
    if not _is_enabled:
        return None
    try:
        stored = (cache_directory() / name).read_bytes()
    except OSError:
        return None
    note_use(cache_directory() / name)
    payload = stored[len(_header(name, b"")) :]
    return payload if stored.startswith(_header(name, payload)) else None


def note_use(path: Path) -> None:
    """What has gone longest without use is evicted first."""
    with suppress(OSError):
        os.utime(path)


def write(name: str, payload: bytes) -> None:
    folder = cache_directory()
    aside = folder / f"{name}.{uuid.uuid4().hex}.part"
    try:
        # If the compiler was edited or upgraded under this process, the key no longer says what made the payload.
        if _is_enabled and _compiler_on_disk() == _running_compiler():
            folder.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(_header(name, payload) + payload)
            aside.replace(folder / name)
            eviction.account(folder, len(_header(name, b"")) + len(payload))
    except OSError:
        with suppress(OSError):
            aside.unlink()


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Saves processes from building one entry at once. Results never depend on it, so it gives up rather than fail."""
    import filelock  # slow to import, and a hit does not need it

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # filelock's timeout is an OSError
            if _is_enabled:
                locks = cache_directory() / "locks"
                locks.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(locks / name, timeout=_PATIENCE_SECONDS))
        yield


def _header(name: str, payload: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(name.encode() + payload).hexdigest().encode() + b"\n"


def _compiler_on_disk() -> str:
    """A hash of the names and contents of the files that turn IR into a binary; where they lie does not count."""
    package = Path(__file__).resolve().parents[1]
    headers = [folder for folder in include_directory().iterdir() if folder.is_dir() and folder.name != "launcher"]
    digest = hashlib.sha256()
    for root in (*(package / name for name in _COMPILER_PACKAGES), *sorted(headers)):
        for folder, subfolders, files in os.walk(root):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for name in sorted(name for name in files if name.endswith(_SOURCE_SUFFIXES) and name[0] != "."):
                with open(os.path.join(folder, name), "rb") as file:
                    content = file.read()
                digest.update(f"{root.name}{folder.removeprefix(str(root))}/{name} {len(content)}\n".encode() + content)
    return digest.hexdigest()


_running_compiler = cache(_compiler_on_disk)
