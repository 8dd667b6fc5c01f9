"""`autotune`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tile_dsl.autotuner.eager import TunedKernel
from tile_dsl.autotuner.factory import TunedFactory
from tile_dsl.autotuner.formulas import fastest_plan
from tile_dsl.autotuner.settings import Settings, listed
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.formulas.kernel import FormulaKernel

Configs = Iterable[Mapping[str, Any]]


def autotune(
    func: Any = None,
    *,
    configs: Configs | Callable[..., Configs] | None = None,
    do_not_specialize: str | Sequence[str] | None = None,
    **settings: Any,
) -> Any:
    """Stands above `jit`, and fills in the fastest of `configs` that gives the right result.

    A call that passes any tuned parameter itself is not tuned.

    Args:
        configs: Dicts of compile-time arguments, or a function that takes the call's arguments and returns them.
            A formula needs none: its own schedules are searched, and the options below do not apply.
        do_not_specialize: Parameters whose change calls for no new search in this process. A tuned one that is
            named here may be passed by keyword, and is tuned all the same.
        ref_prog: Takes the kernel's run-time arguments, and gives the right result. By default `jit`'s `reference`;
            with neither, the result on which most candidates agree is right.
        rtol, atol, max_mismatched_ratio: How far elements may be off, and what share may be off by more. All 0.01.
        manual_check_prog: Compares in their place. It takes two lists of results, and raises AssertionError.
        skip_check: Takes every result for right.
        supply_type: A `TensorSupplyType` for random inputs. By default an eager-style call's own tensors are used.
        supply_prog: Takes a list of `KernelParam`, and returns the inputs.
        warmup, rep: The most calls that warm up (25), and that are timed for each of the closest candidates (100).
        timeout: Seconds that a candidate may take to compile, and to run once (100).
        backend: How calls are timed, as in `do_bench`.
        prune: False measures every configuration, whatever the cost model says.
    """
    chosen = Settings().updated(**settings)
    if configs is None and isinstance(func, FormulaKernel):
        return func.tuned(fastest_plan)
    if configs is None and func is None and not settings:
        return autotune
    if configs is None:
        raise refuse("`autotune` needs `configs`.", 'Write `@tile_dsl.autotune(configs=[{"tile": 64}, ...])`.')
    configs = configs if callable(configs) else listed(configs)
    if func is None:
        return functools.partial(autotune, configs=configs, do_not_specialize=do_not_specialize, **settings)
    unspecialised = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
    if isinstance(func, EagerKernel):
        return TunedKernel(func, configs, chosen, unspecialised)
    if isinstance(func, KernelFactory):
        return TunedFactory(func, configs, chosen, unspecialised)
    raise refuse(f"`autotune` takes a jit function, not {func!r}.", "Put `@tile_dsl.jit` directly below it.")
