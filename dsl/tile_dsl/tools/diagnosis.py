"""`doctor`: what this machine has, what it lacks, and the fix. It builds and runs a small kernel to be sure."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

import tile_dsl.language as T
from tile_dsl.backends import host_compiler
from tile_dsl.backends.cache import cache_directory
from tile_dsl.backends.cuda.codegen import nvrtc
from tile_dsl.backends.eviction import size_limit
from tile_dsl.backends.interface import Options
from tile_dsl.ir.errors import TileError
from tile_dsl.runtime.executable import Executable
from tile_dsl.targets.architectures import has_tcgen05
from tile_dsl.targets.selection import gpu_target, parse_target, resolve_target
from tile_dsl.targets.triton_support import triton_shortfall
from tile_dsl.tools.disk_cache import cache_size
from tile_dsl.tools.wording import in_bytes

_SIZE = 256
_LONGEST_MESSAGE = 6  # lines


@dataclass(frozen=True)
class Finding:
    """What is "absent" only rules out the use that `detail` names. A "problem" stops what this machine should do."""

    name: str
    status: Literal["ok", "absent", "problem"]
    detail: str
    fix: str = ""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Print it to read it."""

    findings: tuple[Finding, ...]

    @property
    def is_healthy(self) -> bool:
        return all(finding.status != "problem" for finding in self.findings)

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            text = finding.detail + (f"\nFix: {finding.fix}" if finding.fix else "")
            lines.append(f"{finding.status:<9}{finding.name:<14}{textwrap.indent(text, ' ' * 23).lstrip()}")
        return "\n".join(lines)

    __repr__ = __str__


def doctor() -> Diagnosis:
    """Checks the compilers, each GPU, the optional packages, the cache and TILE_TARGET."""
    gpus, is_amd = range(torch.cuda.device_count() if torch.cuda.is_available() else 0), bool(torch.version.hip)
    build = (
        f"ROCm {torch.version.hip}" if is_amd else f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"
    )
    versions = f"{_version('tile-ops')} on Python {platform.python_version()}, torch {torch.__version__} ({build})"
    findings = [
        Finding("tile-ops", "ok", versions),
        _check("CPU", _cpu),
        *([_check(f"GPU {ordinal}", partial(_gpu, ordinal)) for ordinal in gpus] or [_no_gpu()]),
        _check("NVRTC", _nvrtc, is_needed=bool(gpus) and not is_amd),
        _check("nvdisasm", nvrtc.disassembler, is_needed=False),
        _check("Triton", partial(_package, "triton", "the triton and hip targets", "triton"), bool(gpus) and is_amd),
        *_tcgen05({gpu_target(ordinal).architecture: ordinal for ordinal in gpus if _is_blackwell(ordinal)}),
        _check("transformers", partial(_package, "transformers", "whole models", "models"), is_needed=False),
        _check("safetensors", partial(_package, "safetensors", "checkpoints", "models"), is_needed=False),
        _check("pygls", partial(_package, "pygls", "the language server", "lsp"), is_needed=False),
        _check("cache", _cache),
        _check("target", _target),
    ]
    return Diagnosis(tuple(findings))


def _check(name: str, probe: Callable[[], str], is_needed: bool = True) -> Finding:
    try:
        return Finding(name, "ok", probe())
    except (TileError, OSError, RuntimeError, ImportError) as error:
        message, remedy = (error.message, error.remedy) if isinstance(error, TileError) else (str(error), None)
        detail = "\n".join(line[:200] for line in message.splitlines()[:_LONGEST_MESSAGE])
        return Finding(name, "problem" if is_needed else "absent", detail, remedy or "")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def _doubling(target: str) -> Executable:
    tensor: Any = T.Tensor((_SIZE,), T.float32)

    def double(X: tensor, Y: tensor) -> None:
        with T.Kernel(1, threads=128):
            for i in T.Parallel(_SIZE):  # type: ignore[var-annotated]
                Y[i] = 2 * X[i]

    return Executable(T.prim_func(double).program, Options(), target)


def _run_on(target: str, device: str) -> None:
    x = torch.arange(_SIZE, dtype=torch.float32, device=device)
    _doubling(target)(x, y := torch.zeros_like(x))
    if not torch.equal(y, 2 * x):
        raise TileError("a small kernel gave a wrong result", remedy="report this, with all that this command prints")


def _cpu() -> str:
    _run_on("cpu", "cpu")
    return f"built a kernel with {' '.join(host_compiler.compiler_command())}, and ran it"


def _gpu(ordinal: int) -> str:
    gpu, target = torch.cuda.get_device_properties(ordinal), gpu_target(ordinal)
    _run_on(str(target), f"cuda:{ordinal}")
    size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name} ({target.architecture}, {size}): built a kernel, and ran it"


def _is_blackwell(ordinal: int) -> bool:
    try:
        return has_tcgen05(gpu_target(ordinal).architecture)
    except (TileError, RuntimeError):  # the GPU's own finding says why
        return False


def _tcgen05(ordinals: dict[str, int]) -> Iterator[Finding]:
    for architecture, ordinal in ordinals.items():
        if shortfall := triton_shortfall(architecture):
            fix = "install a C compiler, Python's headers, and this package with its `triton` extra"
            yield Finding("tcgen05", "absent", f"{shortfall}, so matmuls on {architecture} use mma.sync", fix)
        else:
            finding = _check("tcgen05", partial(_multiply_on, f"triton:{architecture}", f"cuda:{ordinal}"))
            yield finding if finding.status == "ok" else replace(finding, fix="set TILE_TARGET=cuda, and report this")


def _multiply_on(target: str, device: str) -> str:
    side = 128
    operand: Any = T.Tensor((side, _SIZE), T.float16)
    result: Any = T.Tensor((side, side), T.float32)

    def multiply(A: operand, B: operand, C: result) -> None:
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((side, 64), T.float16), T.alloc_shared((side, 64), T.float16)
            c = T.alloc_fragment((side, side), T.float32)
            T.clear(c)
            for step in T.Pipelined(_SIZE // 64, num_stages=2):  # type: ignore[var-annotated]
                T.copy(A[0, step * 64], a)
                T.copy(B[0, step * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    a, b = (torch.arange(side * _SIZE).view(side, _SIZE) % period for period in (5, 7))
    c = torch.zeros(side, side, dtype=torch.float32, device=device)
    Executable(T.prim_func(multiply).program, Options(), target)(a.half().to(device), b.half().to(device), c)
    if not torch.equal(c.cpu().long(), a @ b.T):
        raise TileError("a small matmul gave a wrong result")
    return f"built a matmul for {target}, and ran it"


def _no_gpu() -> Finding:
    hidden = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
    is_built_for_one = torch.version.cuda or torch.version.hip
    if is_built_for_one and hidden:
        return Finding("GPU", "absent", f"torch sees none, and {hidden[0]} is {os.environ[hidden[0]]!r}", "unset it")
    if not (driver := shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return Finding("GPU", "absent", "none: kernels run on the CPU and in the emulator, and `explain` needs none")
    if not is_built_for_one:
        detail = f"this machine has {driver}, but this build of torch cannot use a GPU"
        return Finding("GPU", "problem", detail, "install a CUDA or ROCm build of torch")
    fix = f"run {driver}; if it lists a GPU, update the driver, or install a torch for an older CUDA or ROCm"
    return Finding("GPU", "problem", "this machine has a driver, but torch sees no GPU", fix)


def _nvrtc() -> str:
    version = nvrtc.version()
    _doubling("cuda:sm_90a").assembly()
    return f"{version}: compiled a kernel"


def _package(name: str, use: str, extra: str) -> str:
    if not getattr(importlib.util.find_spec(name), "origin", None):
        raise TileError(f"not installed; it is for {use}", remedy=f"install this package with its `{extra}` extra")
    return _version(name)


def _cache() -> str:
    folder = cache_directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"cannot write to {folder} ({error.strerror}), so each process compiles anew"
        raise TileError(message, remedy="set TILE_CACHE_DIR to a folder of your own") from None
    return f"{cache_size()}; the limit is {in_bytes(size_limit())}"


def _target() -> str:
    chosen = parse_target(os.environ.get("TILE_TARGET"), "TILE_TARGET")
    return f"{resolve_target(None)}, from TILE_TARGET" if chosen else "follows each call's tensors"
