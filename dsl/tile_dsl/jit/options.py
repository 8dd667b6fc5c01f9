"""The switches of `jit` and `compile`."""

from __future__ import annotations

import inspect
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tile_dsl.backends.interface import Options
from tile_dsl.frontend.source import refuse
from tile_dsl.library.casts import AutocastRule
from tile_dsl.library.gradients import Gradient

_FAST_MATH = ("--use_fast_math", "-use_fast_math")
# These speak of host code, or ask for what NVRTC does anyway. It would refuse them.
_NVCC_ONLY = re.compile(r"-O[0-3]$|-W|--?expt-|--?extended-lambda|--?std=|-Xcompiler|--compiler-options")
_PASSED_ON = ("-Xptxas", "--ptxas-options", "-Xcompiler", "--compiler-options")


@dataclass(frozen=True)
class Settings:
    """What `jit` or `compile` was told."""

    out_idx: int | Sequence[int] | None = None
    target: str | None = None
    options: Options = Options()
    reference: Callable[..., Any] | None = None
    writes: tuple[str, ...] | None = None
    name: str | None = None
    saved: tuple[str, ...] = ()
    nondifferentiable: tuple[int | str, ...] = ()
    autocast: AutocastRule = False

    def gradient(self) -> Gradient:
        return Gradient(self.reference, self.saved, self.nondifferentiable)


def read_settings(
    out_idx: Any = None,
    target: Any = None,
    pass_configs: Any = None,
    compile_flags: Any = None,
    reference: Any = None,
    writes: Any = None,
    name: Any = None,
    saved: Any = (),
    nondifferentiable: Any = (),
    autocast: Any = False,
    **ignored: Any,
) -> Settings:
    for keyword in sorted(ignored.keys() - {"execution_backend", "target_host", "verbose", "debug_root_path"}):
        known = ", ".join(list(inspect.signature(read_settings).parameters)[:-1])
        raise refuse(f"There is no option `{keyword}`.", f"The options are {known}.")
    if reference is not None and not callable(reference):
        raise refuse(f"`reference` must be a function, not {reference!r}.", "Pass one that computes the same in torch.")
    if name is not None and not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise refuse(f"{name!r} cannot name an op.", "Use ASCII letters, digits and underscores.")
    options, written = _read_options(pass_configs, compile_flags), None if writes is None else _several(writes)
    return Settings(
        out_idx, target, options, reference, written, name, _several(saved), _several(nondifferentiable), autocast
    )


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list | tuple | set) else (given,)


def _one_option_each(words: Iterator[str]) -> Iterator[str]:
    """nvcc passes on lists, as in `-Xptxas -v,-O2`. NVRTC takes one option at a time."""
    for word in words:
        name, _, values = word.partition("=")
        if name in _PASSED_ON:
            yield from (f"{name}={value}" for value in (values or next(words, "")).split(","))
        else:
            yield word


def _read_options(pass_configs: Mapping[Any, Any] | None, compile_flags: str | Sequence[str] | None) -> Options:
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
