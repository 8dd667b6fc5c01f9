"""Builds generated source with NVRTC, which needs neither a toolkit nor a GPU."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

from tile_dsl.backends.cuda.codegen import nvrtc_library
from tile_dsl.backends.interface import Built, Lowered, Options
from tile_dsl.backends.sources import include_directory
from tile_dsl.backends.temporary import temporary_folder
from tile_dsl.ir.errors import InternalError, ProgramError, Remark, TileError
from tile_dsl.targets.selection import Target

_MOST_CURABLE_SPILL = 256  # bytes; beyond that the tiles themselves are too large, and a second build only takes time
_MOST_THREADS = 8
_CAUTIOUS = Remark(
    "Registers are so scarce that ptxas runs at -O1 to stay within them, which costs up to 7%. "
    "Smaller tiles or more threads would avoid it."
)


@cache
def _library() -> nvrtc_library.Nvrtc:
    return nvrtc_library.Nvrtc(nvrtc_library.path())


def version() -> str:
    return ".".join(map(str, _library().version))


def toolchain(target: Target) -> str:
    """The library's name and size identify it without loading a hundred megabytes."""
    library = nvrtc_library.path()
    return f"{library.name}:{library.stat().st_size}"


def build(lowered: Lowered, target: Target, options: Options) -> Built:
    return _build(lowered, target, options)[0]


def _build(lowered: Lowered, target: Target, options: Options) -> tuple[Built, str]:
    """With ptxas's log.

    Around mma.sync, ptxas moves loads forward until it expects every register to be in use, and at times overshoots.
    At -O1 it leaves about 20 free, and the kernel is no slower than the one that spills.
    """
    binary, log = _compile(lowered, target, options, "CUBIN")
    has_flags = any("ptxas" in flag for flag in options.compile_flags)
    uses_mma_alone = "tile::mma(" in lowered.source and "tile::wgmma" not in lowered.source
    if uses_mma_alone and not has_flags and 0 < max(_spills(log), default=0) <= _MOST_CURABLE_SPILL:
        cautious = replace(options, compile_flags=(*options.compile_flags, "--ptxas-options=-O1"))
        other_binary, other_log = _compile(lowered, target, cautious, "CUBIN")
        if not _spills(other_log):
            return Built(other_binary, (_CAUTIOUS, *_remarks(other_log))), other_log
    return Built(binary, _remarks(log)), log


def assembly(lowered: Lowered, target: Target, options: Options, form: str | None = None) -> str:
    if form in (None, "ptx"):
        return _compile(lowered, target, options, "PTX")[0].rstrip(b"\0").decode()
    if form != "sass":
        raise TileError(f"CUDA kernels have no assembly of the form {form!r}.", remedy='Ask for "ptx" or "sass".')
    with temporary_folder("cubin") as folder:
        (file := folder / "kernel.cubin").write_bytes(build(lowered, target, options).binary)
        return subprocess.run([disassembler(), "-c", file], capture_output=True, text=True, check=True).stdout


def _compile(lowered: Lowered, target: Target, options: Options, output: str) -> tuple[bytes, str]:
    nvrtc, imports = _library(), "common/imported.h" in lowered.source
    flags = [f"-arch={nvrtc.architecture_for(target.architecture)}", "-std=c++17", "--ptxas-options=-v"]
    flags += [f"-I{folder}" for folder in (include_directory(), *(nvrtc_library.include_folders() if imports else ()))]
    if nvrtc.version >= (12, 9):  # a hit in its own cache has an empty log, so spills and other remarks would be lost
        flags.append("--no-cache")
    if nvrtc.version >= (13, 0) and len(lowered.kernels) > 1:  # the code is the same
        flags.append(f"--split-compile={min(len(lowered.kernels), _MOST_THREADS)}")
    if options.fast_math:
        flags.append("--use_fast_math")
    flags += options.compile_flags
    result, log = nvrtc.compile(lowered.source, lowered.headers, flags, output)
    if result is None:
        message = f"NVRTC could not compile the generated source:\n{log}"
        if imports:
            raise ProgramError(message, remedy="Check the imported source, and the names in T.call_extern.")
        raise TileError(message, remedy="Check `compile_flags`.") if options.compile_flags else InternalError(message)
    return result, log


def resources(lowered: Lowered, target: Target, options: Options) -> tuple[dict[str, tuple[int, int]], Built]:
    """The registers and the spilled bytes of a thread, for each kernel's symbol; and the build that has them."""
    built, log = _build(lowered, target, options)
    found = re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", log, re.DOTALL)
    return {symbol: (int(used), int(spilled)) for symbol, spilled, used in found}, built


def _spills(log: str) -> list[int]:
    return [int(size) for size in re.findall(r"([1-9]\d*) bytes spill stores", log)]


def _remarks(log: str) -> tuple[Remark, ...]:
    """ptxas reports lost speed as information in a successful compile."""
    remarks = [
        Remark(f"Registers spill: {size} bytes a thread. Smaller tiles or more threads would avoid it.")
        for size in _spills(log)
    ]
    return (*remarks, *(Remark(f"ptxas: {text.strip()}") for text in re.findall(r"\(C75(?:0\d|1[0-5])\)(.*)", log)))


def disassembler() -> str:
    candidates = [Path(found)] if (found := shutil.which("nvdisasm")) else []
    for package, pattern in (("nvidia", "cu*/bin/nvdisasm"), ("triton", "backends/nvidia/bin/nvdisasm")):
        spec = importlib.util.find_spec(package)
        candidates += [
            path for root in (spec and spec.submodule_search_locations) or () for path in Path(root).glob(pattern)
        ]
    if not candidates:
        raise TileError("Showing SASS needs nvdisasm.", remedy='`pip install nvidia-cuda-nvdisasm`, or ask for "ptx".')
    return str(candidates[0])
