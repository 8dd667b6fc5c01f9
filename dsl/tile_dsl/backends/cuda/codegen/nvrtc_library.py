"""Finds the NVRTC that suits torch and the driver, and calls it.

Several may be installed, and a driver refuses the code of a later major version than its own. So the choice is made
here, and not left to the loader.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from tile_dsl.ir.errors import TileError, UnsupportedError

_MAJORS = (13, 12)
_INSTALL = "Install a CUDA build of torch, or this package with its `cuda` extra."


def _folders() -> Iterator[Path]:
    """Those of NVIDIA's wheels, and then those of toolkits."""
    for root in sys.path:
        yield from sorted(Path(root or ".", "nvidia").glob("cu*/lib"))
    homes = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    for home in filter(None, [sys.prefix, *homes]):
        yield from (Path(home, "lib64"), Path(home, "lib"))
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    yield from (Path("/usr/local/cuda/lib64"), Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu"))


def _driver_major() -> int | None:
    with suppress(OSError):
        version = ctypes.c_int()
        if torch.cuda.is_available() and ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000
    return None


@cache
def path() -> Path:
    """Of torch's major version if there is one, since the driver suits that; else the latest that will do."""
    folders = list(_folders())
    found = {major: [file for each in folders if (file := each / f"libnvrtc.so.{major}").exists()] for major in _MAJORS}
    if own := found.get(int(str(torch.version.cuda or 0).partition(".")[0])):
        return own[0]
    installed = [major for major in _MAJORS if found[major]]
    if not installed:
        raise TileError("Compiling for CUDA needs NVRTC, and none is installed.", remedy=_INSTALL)
    driver = _driver_major() or _MAJORS[0]
    for major in installed:
        if major <= driver:
            return found[major][0]
    raise TileError(
        f"The driver is for CUDA {driver}, and would refuse the code of the only NVRTC, {found[installed[-1]][0]}.",
        remedy="Run `pip install nvidia-cuda-nvrtc-cu12`, or update the driver.",
    )


def include_folders() -> list[Path]:
    """Those of NVIDIA's wheels. From CUDA 13 on they share one, and before that each had its own."""
    major = path().suffix[1:]
    folders = [folder for root in sys.path for folder in sorted(Path(root or ".", "nvidia").glob("cu*/include"))]
    wanted = None if major == "12" else major
    return sorted(folders, key=lambda folder: (re.fullmatch(r"cu(\d+)", folder.parent.name) or [None] * 2)[1] != wanted)


class Nvrtc:
    def __init__(self, file: Path) -> None:
        try:
            # It opens its companion by name, which the loader finds only if it is loaded already.
            for companion in sorted(file.parent.glob(f"libnvrtc-builtins.so{file.suffix}.*")):
                ctypes.CDLL(str(companion))
            self._library = ctypes.CDLL(str(file))
        except OSError as error:
            raise TileError(f"NVRTC cannot be loaded: {error}", remedy=_INSTALL) from None
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        self._library.nvrtcGetSupportedArchs(capabilities := (ctypes.c_int * count.value)())
        self.version, self.capabilities = (major.value, minor.value), list(capabilities)

    def architecture_for(self, name: str) -> str:
        """`name`, or else the first of its family, whose code runs there too."""
        wanted = int(name.removeprefix("sm_").removesuffix("a"))
        if wanted in self.capabilities:
            return name
        if wanted // 10 * 10 not in self.capabilities:
            raise UnsupportedError(
                f"NVRTC {self.version[0]}.{self.version[1]} cannot compile for {name}.",
                remedy="Install a build of torch for CUDA 13, which brings an NVRTC that can.",
            )
        return f"sm_{wanted // 10}0"

    def compile(
        self, source: str, headers: Sequence[tuple[str, str]], flags: Sequence[str], output: str
    ) -> tuple[bytes | None, str]:
        """The "CUBIN" or the "PTX", or None if it fails; and the log."""
        library, program = self._library, ctypes.c_void_p()
        names, texts = (_strings([header[part] for header in headers]) for part in (0, 1))
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names)

        def fetch(what: str) -> bytes:
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
            getattr(library, f"nvrtcGet{what}")(program, result := ctypes.create_string_buffer(size.value + 1))
            return result.raw[:-1]

        try:
            has_failed = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
            return None if has_failed else fetch(output), fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
