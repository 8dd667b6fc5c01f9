"""Builds C++ for this processor with the host's compiler, for the CPU back end and the emulator."""

from __future__ import annotations

import itertools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache

import ninja

from tile_dsl.backends.sources import include_directory
from tile_dsl.backends.temporary import check_log, temporary_folder
from tile_dsl.ir.errors import TileError

_INSTALL_A_COMPILER = "install g++ or clang++, or set CXX to a C++17 compiler"

_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",  # tensors and tiles are viewed as more than one dtype
    "-ffp-contract=off",  # every operation rounds to its dtype
    "-fno-math-errno",
    "-fno-trapping-math",  # lets both arms of a select be computed, which vectorising needs
    "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native",
    "-pthread",
    "-pipe",
)

# The lines of /proc/cpuinfo that decide what code the compiler picks for this processor.
_PROCESSOR_KEYS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


def build_library(source: str, headers: Iterable[tuple[str, str]] = (), flags: Iterable[str] = ("-O2",)) -> bytes:
    """A shared library built from `source`, which may include `headers` (name, text) and those under `csrc`."""
    return _compile(source, headers, ("-shared", *flags))


def assembly(source: str, headers: Iterable[tuple[str, str]] = (), flags: Iterable[str] = ("-O2",)) -> str:
    """The assembly text of what `build_library` builds."""
    return _compile(source, headers, ("-S", *flags)).decode()


def identity() -> str:
    """Changes when the compiler or the processor does. It starts no process."""
    parts = []
    for word in compiler_command():
        if program := shutil.which(word):
            status = os.stat(program)
            word = f"{os.path.realpath(program)}:{status.st_size}:{status.st_mtime_ns}"
        parts.append(word)
    return " ".join([*parts, _processor()])


def compiler_command() -> list[str]:
    """The command, which may be several words, as in `CXX="ccache g++"`."""
    if words := shlex.split(os.environ.get("CXX", "")):
        if program := shutil.which(words[0]):
            return [os.path.abspath(program), *words[1:]]
        raise TileError(
            f"CXX names {words[0]!r}, which is not a program", remedy=f"unset CXX, or {_INSTALL_A_COMPILER}"
        )
    for name in ("c++", "g++", "clang++"):
        if program := shutil.which(name):
            return [os.path.abspath(program)]
    raise TileError("kernels on CPU tensors need a C++ compiler, and none is on PATH", remedy=_INSTALL_A_COMPILER)


@cache
def _processor() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            first = [line.partition(":") for line in itertools.takewhile(str.strip, lines)]
    except OSError:
        # With no list of features, the machine's name keeps a shared cache from serving another processor's code.
        return f"{platform.machine()} {platform.node()}"
    return " ".join([platform.machine(), *(value.strip() for key, _, value in first if key.strip() in _PROCESSOR_KEYS)])


def _compile(source: str, headers: Iterable[tuple[str, str]], flags: Iterable[str]) -> bytes:
    command = [*compiler_command(), *_FLAGS, "-I.", f"-I{include_directory()}", "kernel.cpp", *flags, "-o", "result"]
    rules = f"rule compile\n  command = {shlex.join(command).replace('$', '$$')}\nbuild result: compile kernel.cpp\n"
    runner = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    if runner is None:
        raise TileError("the ninja program is missing", remedy="run `pip install --force-reinstall ninja`")
    with temporary_folder("build") as directory:
        for file, text in (*headers, ("kernel.cpp", source), ("build.ninja", rules)):
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            (directory / file).write_text(text, encoding="utf-8")
        run = subprocess.run([runner], cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if run.returncode:
            log = (run.stdout + run.stderr).decode(errors="replace").splitlines()
            check_log("\n".join(log))
            raise TileError(
                "the C++ compiler failed:\n" + "\n".join(log[:40]),
                remedy="check CXX; if it names a C++17 compiler, report this with the kernel's source",
            )
        return (directory / "result").read_bytes()
