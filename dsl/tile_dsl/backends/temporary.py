"""Temporary folders, and what to say when there is no room for one."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tile_dsl.ir.errors import TileError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDY = "free some space there, or point TMPDIR at a folder that has some"


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix=f"tile-{prefix}-")
    except OSError as error:
        raise TileError(f"cannot make a temporary folder to build a kernel in: {error}", remedy=_REMEDY) from None
    with folder as name, needing_room():
        yield Path(name)


@contextmanager
def needing_room(other_folder: str | None = None) -> Iterator[None]:
    """Around what writes to the temporary folder, and perhaps to one of the cache's."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        folders = " or ".join(filter(None, [f"the temporary folder {tempfile.gettempdir()}", other_folder]))
        remedy = _REMEDY.replace("TMPDIR", "TMPDIR or TILE_CACHE_DIR") if other_folder else _REMEDY
        raise TileError(f"cannot write a kernel's files to {folders}: {error.strerror}", remedy=remedy) from None


def check_log(log: str) -> None:
    """Raises the error of a full disk that an outside compiler has reported."""
    for number in _NO_ROOM:
        if os.strerror(number) in log:
            raise OSError(number, os.strerror(number))
