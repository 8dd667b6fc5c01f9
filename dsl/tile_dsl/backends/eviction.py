"""Keeps the disk cache within its limit. The folder may be any that a user names, so only builds are ever deleted.

A reader that loses an entry builds it again, so ours go with no lock. Triton does not expect that of its own folders:
they go only while no process is inside `using_triton`.
"""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tile_dsl.ir.errors import TileError

MAGIC = b"tile-ops cache "

_ENTRY = r"[0-9a-f]{64}\.[a-z]+"
_UNFINISHED = _ENTRY + r"\.[0-9a-f]{32}\.part"
_TRITON_FOLDER = r"[A-Z2-7]{52}"  # a hash in base 32
_TRITON_FILE = r".+\.(json|source|ttir|ttgir|llir|ptx|cubin|sass|amdgcn|hsaco|so)"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_DEFAULT_LIMIT = "2G"
_MARKS, _SPARE_MARKS = 100_000, 10_000  # the limit, and the part of it that trimming leaves free


class Build(NamedTuple):
    """An entry, or the files of one of Triton's folders."""

    used: int
    size: int
    files: list[Path]


def size_limit() -> int:
    text = os.environ.get("TILE_CACHE_SIZE") or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if not match:
        raise TileError(f"TILE_CACHE_SIZE is {text!r}, which is not a size", remedy='write it as "500M" or "10G"')
    return int(float(match[1]) * _UNITS[match[2]])


def account(folder: Path, written: int) -> None:
    """Notes that the cache has grown, and trims it if it may be over its limit.

    Listing a large cache is slow. So each writer appends marks to a ledger, which starts anew at each trimming.
    """
    limit = size_limit()
    heading, marks = f"{limit}\n".encode(), min(-(-written * _MARKS // max(limit, 1)), _MARKS)
    with suppress(OSError, TileError):  # a folder that cannot be changed does not grow either
        (folder / "locks").mkdir(exist_ok=True)
        with open(folder / "locks" / "ledger", "a+b", buffering=0) as ledger:
            ledger.write(b"." * marks)
            is_due = ledger.tell() > _SPARE_MARKS or os.pread(ledger.fileno(), len(heading), 0) != heading
            if is_due:
                ledger.truncate(0)
                ledger.write(heading)
        if is_due:
            _trim(folder, limit - limit * _SPARE_MARKS // _MARKS)


def _trim(folder: Path, size: int) -> None:
    found = sorted(builds(folder))
    excess = sum(build.size for build in found) - size
    with _locked(folder / "triton", fcntl.LOCK_EX | fcntl.LOCK_NB) as is_triton_idle:
        for build in found:
            if excess > 0 and (is_triton_idle or build.files[0].parent == folder):
                with suppress(OSError):  # it is another user's
                    delete(folder, build)
                    excess -= build.size


def using_triton(folder: Path) -> AbstractContextManager[bool]:
    """Keeps Triton's builds under `folder` from being evicted for a while."""
    return _locked(folder, fcntl.LOCK_SH)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Gives False if another process is in the way. A file system with no locks has to do without."""
    with ExitStack() as stack:
        is_free = True
        try:
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, how)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may hold the descriptor too
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def builds(folder: Path) -> Iterator[Build]:
    groups = [[path] for path in (*_matching(folder, _UNFINISHED), *filter(_is_entry, _matching(folder, _ENTRY)))]
    groups += [_matching(each, _TRITON_FILE) for each in _matching(folder / "triton", _TRITON_FOLDER, is_folder=True)]
    for files in filter(None, groups):
        with suppress(FileNotFoundError):  # another process was quicker
            facts = [path.stat() for path in files]
            yield Build(max(fact.st_mtime_ns for fact in facts), sum(fact.st_size for fact in facts), files)


def delete(folder: Path, build: Build) -> None:
    # Triton's index of the others goes first, so that no half of a build is left to be found.
    for path in sorted(build.files, key=lambda path: not path.name.startswith("__grp__")):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # there is no lock, or the folder holds something else too
        if path.parent == folder:
            (folder / "locks" / path.name).unlink()
        else:
            path.parent.rmdir()


def locks(folder: Path) -> list[Path]:
    return _matching(folder / "locks", f"{_ENTRY}|ledger")


def _is_entry(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def _matching(folder: Path, pattern: str, is_folder: bool = False) -> list[Path]:
    """Links are someone else's."""
    try:
        with os.scandir(folder) as entries:
            named = [entry for entry in entries if re.fullmatch(pattern, entry.name) and not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise TileError(f"Cannot read {folder}: {error.strerror}.", remedy="Check TILE_CACHE_DIR.") from None
    return [Path(entry.path) for entry in named if (entry.is_dir() if is_folder else entry.is_file())]
