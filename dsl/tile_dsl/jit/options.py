"""The switches of `jit` and `compile`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tile_dsl.backends.interface import Options
from tile_dsl.frontend.source import refuse
from tile_dsl.language.options import read_options
from tile_dsl.library.casts import AutocastRule
from tile_dsl.library.gradients import Gradient
from tile_dsl.targets.selection import spelt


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
    target = spelt(target) if isinstance(target, Mapping) else target
    options, written = read_options(pass_configs, compile_flags), None if writes is None else _several(writes)
    return Settings(
        out_idx, target, options, reference, written, name, _several(saved), _several(nondifferentiable), autocast
    )


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list | tuple | set) else (given,)
