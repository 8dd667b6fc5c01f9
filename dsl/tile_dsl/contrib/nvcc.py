"""What an NVIDIA target can do. Despite the module's name, nothing here needs nvcc."""

from __future__ import annotations

import re

from tile_dsl.ir.errors import TileError
from tile_dsl.targets.selection import Target, resolve_target

__all__ = [
    "get_target_arch",
    "get_target_compute_version",
    "have_bf16",
    "have_fp8",
    "have_fp16",
    "have_int8",
    "have_mbarrier",
    "have_pdl",
    "have_tensorcore",
    "have_tma",
    "is_hopper",
    "parse_compute_version",
]


def _capability(target: str | Target | None) -> tuple[int, int] | None:
    match = re.fullmatch(r"sm_(\d+)(\d)a?", resolve_target(target).architecture)
    return (int(match[1]), int(match[2])) if match else None


def get_target_compute_version(target: str | Target | None = None) -> str:
    """Such as "9.0". By default that of TILE_TARGET, or else of the current GPU."""
    capability = _capability(target)
    if capability is None:
        remedy = 'Name an NVIDIA architecture, as in "cuda:sm_90a" or "emulator:sm_80", here or in TILE_TARGET.'
        raise TileError(f"The target {resolve_target(target)} has no compute version.", remedy=remedy)
    return "{}.{}".format(*capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    """The major and the minor version."""
    match = re.fullmatch(r"(\d+)\.(\d+)", str(compute_version))
    if not match:
        raise TileError(f"{compute_version!r} is not a compute version.", remedy='Write it as "9.0".')
    return int(match[1]), int(match[2])


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    """What follows "sm_" in the name of that very architecture, such as "80" or "90a"."""
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}" + ("a" if major >= 9 else "")


def have_fp16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (5, 3)


def have_int8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (6, 0)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def have_tensorcore(compute_version: str | None = None, target: str | Target | None = None) -> bool:
    capability = parse_compute_version(compute_version) if compute_version else _capability(target)
    return capability is not None and capability >= (7, 0)


def have_tma(target: str | Target | None = None) -> bool:
    """Whether the hardware has TMA. Barriers that count bytes and dependent launch came with it."""
    return (_capability(target) or (0, 0)) >= (9, 0)


have_mbarrier = have_pdl = have_tma


def is_hopper(target: str | Target | None = None) -> bool:
    return _capability(target) == (9, 0)
