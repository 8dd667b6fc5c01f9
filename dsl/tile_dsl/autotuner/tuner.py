"""`AutoTuner`: tuning as an object, for a function of a configuration alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tile_dsl.autotuner.inputs import Inputs, get_autotune_inputs
from tile_dsl.autotuner.kernels import Tuning, labelled
from tile_dsl.autotuner.results import AutotuneResult
from tile_dsl.autotuner.settings import Settings, check_names, listed
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.options import read_settings


class AutoTuner:
    """`AutoTuner.from_kernel(function, configs).set_compile_args(...).set_profile_args(...).run()`."""

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        """`fn` takes a configuration's values by name, and returns a @T.prim_func or a kernel."""
        if not callable(fn) or isinstance(fn, EagerKernel | JITKernel):
            remedy = "Pass a function that returns a @T.prim_func. An eager-style kernel takes `@tile_dsl.autotune`."
            raise refuse(f"An AutoTuner cannot be made from {fn!r}.", remedy)
        self.fn, self.configs = fn, configs if callable(configs) else listed(configs)
        self._compile_args: dict[str, Any] = {}
        self._settings = Settings()
        self._captured: list[Any] | None = None
        self._known: dict[str, AutotuneResult] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(
        self, out_idx: int | Sequence[int] | None = None, target: str | None = None, **settings: Any
    ) -> AutoTuner:
        """Takes the keywords of `jit`."""
        self._compile_args = {"out_idx": out_idx, "target": target, **settings}
        read_settings(**self._compile_args)
        return self

    def set_profile_args(
        self, warmup: int = Settings.warmup, rep: int = Settings.rep, timeout: float = Settings.timeout, **settings: Any
    ) -> AutoTuner:
        """Takes the keywords of `autotune`. Inputs that `set_autotune_inputs` gives now are kept for `run`."""
        self._settings = Settings().updated(warmup=warmup, rep=rep, timeout=timeout, **settings)
        self._captured = get_autotune_inputs()
        return self

    def run(
        self, warmup: int | None = None, rep: int | None = None, timeout: float | None = None, **settings: Any
    ) -> AutotuneResult:
        """Finds the record, or searches. Arguments override those of `set_profile_args`."""
        counts = {"warmup": warmup, "rep": rep, "timeout": timeout}
        chosen = self._settings.updated(**{name: value for name, value in counts.items() if value is not None})
        chosen = chosen.updated(**settings)
        name = str(getattr(self.fn, "__name__", "kernel"))
        configs = listed(self.configs() if callable(self.configs) else self.configs)
        parameters = inspect.signature(self.fn).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            check_names(name, configs, parameters)
        inputs = Inputs(chosen, get_autotune_inputs() or self._captured, {})
        result = Tuning(name, self.fn, self._make, configs, {}, chosen, inputs).run(self._known)
        labelled(result.kernel, result)
        return result

    __call__ = run

    def _make(self, /, **constants: Any) -> JITKernel:
        made = self.fn(**constants)
        return made if isinstance(made, JITKernel) else JITKernel(made, **self._compile_args)
