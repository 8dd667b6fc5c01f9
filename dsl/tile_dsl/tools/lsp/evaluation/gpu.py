"""A worker sees no GPU. So a file's questions about one are answered for the target, and its tensors are meta."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tile_dsl.targets.architectures import architecture_named
from tile_dsl.targets.selection import Target, _capability


class _MetaForCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def replaced(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
            return "meta" if is_gpu else value

        if function is torch.Tensor.cuda:
            return arguments[0].to("meta")
        if function in (torch.rand, torch.randn) and replaced((keywords or {}).get("device")) == "meta":
            function = torch.empty  # for meta tensors, torch would first import its compiler
        arguments = map(replaced, arguments) if function is torch.Tensor.to else arguments
        return function(*arguments, **{name: replaced(value) for name, value in (keywords or {}).items()})


@contextmanager
def described_gpu(target: Target) -> Iterator[None]:
    architecture = architecture_named(target.architecture)
    major, minor = divmod(_capability(target), 10)
    properties = SimpleNamespace(
        name=architecture.datasheet.name,
        major=major,
        minor=minor,
        multi_processor_count=architecture.sms,
        shared_memory_per_block_optin=architecture.shared_bytes,
        max_threads_per_multi_processor=architecture.sm_threads,
        warp_size=architecture.wave,
    )
    answers = mock.patch.multiple(
        torch.cuda,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: (major, minor),
        get_device_name=lambda device=None: properties.name,
        get_device_properties=lambda device=None: properties,
    )
    with answers, _MetaForCuda():
        yield
