"""Runs Triton's compiler on a generated module, for a named architecture. It needs no GPU."""

from __future__ import annotations

import hashlib
import linecache
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tile_dsl.backends import eviction
from tile_dsl.backends.cache import cache_directory, note_use
from tile_dsl.backends.temporary import check_log, needing_room, temporary_folder
from tile_dsl.backends.triton.hazards import keeps_operand_across_iterations, splits_rows_of_tensor_memory
from tile_dsl.backends.triton.resources import Usage, telling_instructions
from tile_dsl.ir.errors import InternalError, Location, Remark, TileError, UnsupportedError
from tile_dsl.targets.architectures import REGISTER_FILE, Architecture

# The interpreter replaces functions of `triton.language` while it runs, so nothing may compile meanwhile.
LANGUAGE_LOCK = threading.RLock()
_NEARLY = 1.25


def execute(source: str, decorate: Callable[[Any], Any]) -> dict[str, Any]:
    """The module's names. `decorate` stands in for `triton.jit`, which would follow TRITON_INTERPRET."""
    name = "tile_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    file = f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton reads it
    names: dict[str, Any] = {"__name__": name, "_decorate": decorate}
    exec(compile(source.replace("\n@triton.jit\n", "\n@_decorate\n"), file, "exec"), names)
    return names


@cache
def _fallback_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tile-triton-")


@contextmanager
def own_cache() -> Iterator[None]:
    """Points Triton's cache into ours, or at a temporary folder if that cannot be written."""
    folder = cache_directory() / "triton"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    directory = str(folder) if os.access(folder, os.W_OK) else _fallback_folder().name
    with LANGUAGE_LOCK, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        # Knobs would also set variables, and a process that another thread starts meanwhile can then fail with EFAULT.
        propagates, triton.knobs.propagate_env = triton.knobs.propagate_env, False
        triton.knobs.compilation.store_binary_only = False  # we read the other forms
        triton.knobs.cache.dir = directory
        triton.knobs.propagate_env = propagates
        with eviction.using_triton(folder), needing_room(directory):
            yield


def _compiled(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """`triton.compile`, counted towards the cache's limit."""
    with own_cache():
        started = time.time()
        try:
            kernel = triton.compile(source, target, options)
        except (triton.TritonError, RuntimeError) as error:
            check_log(str(error))
            raise
        files = [Path(path) for path in kernel.metadata_group.values()]
        written = sum(fact.st_size for fact in map(Path.stat, files) if fact.st_mtime >= started - 1)
        note_use(files[0])
    eviction.account(cache_directory(), written)
    return kernel


@contextmanager
def _with_mma_sync(architecture: Architecture) -> Iterator[None]:
    """Triton has no option for it, only these variables, which its cache keys on."""
    variable = "DISABLE_MMA_V5" if architecture.has_tcgen05 else "DISABLE_MMA_V3"
    os.environ[variable] = "1"
    try:
        yield
    finally:
        del os.environ[variable]


def _hazard(ttgir: str) -> str | None:
    if keeps_operand_across_iterations(ttgir):
        return "wgmma, which ptxas gets wrong where a loop multiplies by a left operand that was computed before it"
    if splits_rows_of_tensor_memory(ttgir):
        return "tcgen05, which Triton gets wrong for a computed left operand of 64 rows and over 256 columns of result"
    return None


def _reported(kernel: Any, figure: str) -> int:
    found = re.search(rf"\.{figure}:\s*(\d+)", kernel.asm["amdgcn"])
    return int(found[1]) if found else 0


def _registers_and_stack(kernel: Any) -> tuple[int, int]:
    with temporary_folder("cubin") as folder:
        (file := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(file)]
        with LANGUAGE_LOCK:  # or `_with_mma_sync` might change the environment as the process starts
            report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.search(r"REG:(\d+) STACK:(\d+)", report)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _tensor_columns(kernel: Any) -> int:
    return getattr(kernel.metadata, "tmem_size", None) or 0


class Module:
    def __init__(self, source: str, architecture: Architecture, location: Location | None) -> None:
        self._names = execute(source, triton.JITFunction)
        self._architecture = architecture
        self._location = location
        self._not_pipelined: set[str] = set()
        self._hazards: dict[str, str] = {}  # why a kernel falls back to mma.sync
        self.kernels: dict[str, dict[str, Any]] = self._names["KERNELS"]

    def compiled(self, name: str, uneven: frozenset[str] = frozenset()) -> Any:
        """The kernel with as many of its stages as fit. `uneven` are the likely multiples that turned out not to be."""
        stages, limit = self.kernels[name]["stages"], self._architecture.shared_bytes
        columns = self._architecture.tensor_columns
        for most in range(max(stages.values(), default=1), 0, -1):
            if most > 1 and name in self._not_pipelined:
                continue
            build = partial(self._addressed, name, uneven, {loop: min(count, most) for loop, count in stages.items()})
            try:
                kernel = build()
            except TileError:
                if most == 1:
                    raise
                self._not_pipelined.add(name)  # the pipeliner is the part of Triton that most often fails
                continue
            # On AMD the stage that is arriving waits in registers.
            is_crowded = most > 1 and self._architecture.is_amd and self._spilled_bytes(kernel)
            if kernel.metadata.shared <= limit and _tensor_columns(kernel) <= columns and not is_crowded:
                return self._with_more_waves(kernel, build) if self._architecture.waves_per_eu > 1 else kernel
        if _tensor_columns(kernel) > columns:
            message = f"{name} needs {_tensor_columns(kernel)} columns of tensor memory, and there are {columns}"
            raise UnsupportedError(message, self._location, "use smaller accumulators")
        raise UnsupportedError(
            f"{name} needs {kernel.metadata.shared} bytes of shared memory, and a block on {self._architecture.name} "
            f"can have {limit} ({limit // 1024} KiB)",
            self._location,
            "use smaller tiles",
        )

    def _addressed(self, name: str, uneven: frozenset[str], stages: dict[str, int], waves_per_eu: int = 0) -> Any:
        """With AMD's buffer instructions, unless Triton fails on them, or plain pointers spill less."""
        build, small = partial(self._compile, name, uneven, stages, waves_per_eu), self.kernels[name]["small_tensors"]
        if small:
            with suppress(TileError):
                kernel = build(small)
                return min(kernel, build([]), key=self._spilled_bytes) if self._spilled_bytes(kernel) else kernel
        return build([])

    def _with_more_waves(self, kernel: Any, build: Callable[[int], Any]) -> Any:
        """A kernel that takes a little more than its share of the registers is held to that, unless it then spills."""
        waves = self._architecture.waves_per_eu
        share = self._architecture.registers // waves
        if not share < _reported(kernel, "vgpr_count") <= _NEARLY * share:
            return kernel
        tighter = build(waves)
        return kernel if self._spilled_bytes(tighter) else tighter

    def remarks(self, name: str) -> Iterator[Remark]:
        kernel, asked = self.compiled(name), max(self.kernels[name]["stages"].values(), default=1)
        if name in self._not_pipelined:
            yield Remark(f"Triton {triton.__version__} failed to pipeline {name}", self._location)
        elif (stages := max(kernel.src.constants.values(), default=1)) < asked:
            yield Remark(f"there is room for only {stages} of the {asked} stages of {name}", self._location)
        if name in self._hazards:
            yield Remark(f"{name} does without {self._hazards[name]}", self._location)
        if spilled := self._spilled_bytes(kernel):
            yield Remark(f"{name} spills {spilled} bytes of registers for each thread", self._location)

    def usage(self, name: str) -> Usage:
        kernel = self.compiled(name)
        return Usage(
            max(kernel.src.constants.values(), default=0),
            name in self._not_pipelined,
            self._hazards.get(name),
            kernel.metadata.shared,
            _tensor_columns(kernel),
            *_registers_and_stack(kernel),
            telling_instructions(kernel.asm["ptx"]),
        )

    def _spilled_bytes(self, kernel: Any) -> int:
        if self._architecture.is_amd:
            return 4 * _reported(kernel, "vgpr_spill_count")
        return _registers_and_stack(kernel)[1]

    def _compile(
        self, name: str, uneven: frozenset[str], stages: dict[str, int], waves_per_eu: int, small_tensors: list[str]
    ) -> Any:
        architecture, settings, function = self._architecture, self.kernels[name], self._names[name]
        likely = {size: factor for size, factor in settings["likely_multiples"].items() if size not in uneven}
        attributes = {
            (function.arg_names.index(parameter),): [["tt.divisibility", factor]]
            for parameter, factor in (settings["multiples"] | likely).items()
        }
        for tensor in small_tensors:
            attributes.setdefault((function.arg_names.index(tensor),), []).append(["tt.pointer_range", 32])
        options = {"num_warps": settings["num_warps"], "num_stages": 1, "debug": settings["debug"]}
        options |= {"enable_fp_fusion": True, "sanitize_overflow": False}
        if architecture.is_amd:
            target = GPUTarget("hip", architecture.name, architecture.wave)
            options |= {"kpack": settings["k_pack"], "waves_per_eu": waves_per_eu}
            options |= {"matrix_instr_nonkdim": architecture.matrix_shape[0] if architecture.wave == 64 else 0}
            options |= {"allow_flush_denorm": settings["fast_math"]}
        else:
            target = GPUTarget("cuda", int(architecture.name.removeprefix("sm_").removesuffix("a")), architecture.wave)
            options |= {"enable_reflect_ftz": settings["fast_math"]}
        source = ASTSource(function, settings["signature"] | dict.fromkeys(stages, "constexpr"), stages, attributes)
        try:
            with LANGUAGE_LOCK:
                kernel = _compiled(source, target, options)
                if architecture.has_warpgroups and (hazard := _hazard(kernel.asm["ttgir"])):
                    self._hazards[name] = hazard
                    with _with_mma_sync(architecture):
                        kernel = _compiled(source, target, options)
                elif architecture.has_tcgen05:
                    # Left alone, ptxas spills to fit one more block, for which tensor memory seldom has room.
                    most = min(architecture.registers, REGISTER_FILE // (settings["num_warps"] * architecture.wave))
                    registers, spilled = _registers_and_stack(kernel)
                    if spilled and registers < most:
                        kernel = _compiled(source, target, options | {"maxnreg": most})
                return kernel
        except (triton.TritonError, RuntimeError) as error:
            raise InternalError(
                f"Triton {triton.__version__} could not compile {name} for {architecture.name}: {error}",
                self._location,
                "try other tile sizes, and report this with the output of get_kernel_source()",
            ) from error
