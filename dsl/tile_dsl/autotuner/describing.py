"""Values and devices as text that is the same in every process, and under every version of Python."""

from __future__ import annotations

import enum
import inspect
import math
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tile_dsl.library.fingerprints import digest
from tile_dsl.targets.selection import Target


def described(value: Any) -> Any:
    """What stands for `value` in a record. It survives a trip through JSON unchanged."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.generic):
        return described(value.item())
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(described(key)): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(described(item)) for item in value)
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, partial):
        return described([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        with suppress(OSError, TypeError, SyntaxError):
            return f"{value.__name__} {digest(inspect.getsource(value))}"
        return str(value.__name__)
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def device_name(target: Target, device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _cpu_name() if target.kind == "cpu" else str(target)


@cache
def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.machine() or "cpu"
