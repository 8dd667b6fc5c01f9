"""Keeps what a worker evaluates from changing the machine. It guards against accidents, and is no sandbox."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import torch

from tile_dsl.runtime import executable
from tile_dsl.targets import triton_support

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_FILES = "change a file"
_EVENTS = {
    _FILES: "os.remove os.rename os.mkdir os.rmdir os.truncate os.link os.symlink os.chmod os.chown os.utime "
    "shutil.rmtree sqlite3.connect",
    "start or stop a process": "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn os.kill os.killpg",
    "start a thread": "_thread.start_new_thread _thread.start_joinable_thread",
    "use the network": "socket.connect socket.bind socket.sendto socket.getaddrinfo socket.gethostbyname",
}
_TRUSTED = "<frozen importlib", str(triton_support.__file__)
_DEEDS = {event: deed for deed, events in _EVENTS.items() for event in events.split()}


class NotAllowed(PermissionError):
    """Code that falls back on a read-only machine does so here too."""


def _refuse(deed: str) -> NoReturn:
    raise NotAllowed(f"This would {deed}, which the editor does not allow.")


@contextmanager
def without_effects(user_files: Container[str]) -> Iterator[None]:
    """An installed package may still do as it likes while it is imported, and we may ask ptxas its version."""
    is_active = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event == "open" and arguments[2] & _WRITING and arguments[0] != os.devnull
        if is_active and (deed := _FILES if is_write else _DEEDS.get(event)) and not _is_trusted(user_files):
            _refuse(deed)

    sys.addaudithook(audit)
    try:
        with (
            mock.patch.object(torch, "save", lambda *_, **__: _refuse(_FILES)),  # it writes from C++, unaudited
            mock.patch.object(executable, "Placement", lambda *_: _refuse("launch a kernel")),
        ):
            yield
    finally:
        is_active = False


def _is_trusted(user_files: Container[str]) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename not in user_files:
        if frame.f_code.co_filename.startswith(_TRUSTED):
            return True
        frame = frame.f_back
    return False
