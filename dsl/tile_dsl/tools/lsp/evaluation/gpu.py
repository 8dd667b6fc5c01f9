"""Answers what a kernel's file asks torch about the GPU with a typical one of the target, since a worker sees none."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace
from unittest import mock

import torch

from tile_dsl.contrib.nvcc import get_target_compute_version, parse_compute_version
from tile_dsl.targets.architectures import architecture_named
from tile_dsl.targets.selection import Target


def described_gpu(target: Target) -> AbstractContextManager[object]:
    architecture = architecture_named(target.architecture)
    major, minor = parse_compute_version(get_target_compute_version(target))
    properties = SimpleNamespace(
        name=architecture.datasheet.name,
        major=major,
        minor=minor,
        multi_processor_count=architecture.sms,
        shared_memory_per_block_optin=architecture.shared_bytes,
        max_threads_per_multi_processor=architecture.sm_threads,
        warp_size=architecture.wave,
    )
    return mock.patch.multiple(
        torch.cuda,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: properties.name,
        get_device_properties=lambda device=None: properties,
    )
