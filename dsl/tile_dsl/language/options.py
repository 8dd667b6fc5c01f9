"""What `pass_configs` and `compile_flags` ask of the device compiler."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tile_dsl.backends.interface import Options
from tile_dsl.frontend.source import refuse

_FAST_MATH = ("--use_fast_math", "-use_fast_math")
# These speak of host code, or ask for what NVRTC does anyway. It would refuse them.
_NVCC_ONLY = re.compile(r"-O[0-3]$|-W|--?expt-|--?extended-lambda|--?std=|-Xcompiler|--compiler-options")
_PASSED_ON = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options")


def _one_option_each(words: Iterator[str]) -> Iterator[str]:
    """nvcc passes on lists, as in `-Xptxas -v,-O2`. NVRTC takes one option at a time."""
    for word in words:
        name, _, values = word.partition("=")
        if name in _PASSED_ON:
            yield from (f"{name}={value}" for value in (values or next(words, "")).split(","))
        else:
            yield word


def read_options(pass_configs: Mapping[Any, Any] | None, compile_flags: str | Sequence[str] | None) -> Options:
    if pass_configs is not None and not isinstance(pass_configs, Mapping):
        raise refuse("`pass_configs` must be a dict.", "Write {tile_dsl.PassConfigKey.TL_ENABLE_FAST_MATH: True}.")
    configs = {getattr(key, "value", key): value for key, value in (pass_configs or {}).items()}
    fast_math = configs.get("tl.enable_fast_math", not configs.get("tl.disable_fast_math", True))
    given = (compile_flags, configs.get("tl.device_compile_flags"))
    flags = [flag for part in given for flag in ([part] if isinstance(part, str) else part or ())]
    if not all(isinstance(flag, str) for flag in flags):
        raise refuse("`compile_flags` must be strings.", 'Write them as ["-flag", ...].')
    words = list(_one_option_each(word for flag in flags for word in shlex.split(flag)))
    fast_math = fast_math or any(word in _FAST_MATH for word in words)
    return Options(
        bool(fast_math), tuple(word for word in words if word not in _FAST_MATH and not _NVCC_ONLY.match(word))
    )
