"""What `autotune` makes of a jit function, whichever its style."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tile_dsl.autotuner.inputs import Inputs, get_autotune_inputs
from tile_dsl.autotuner.kernels import Tuning, labelled
from tile_dsl.autotuner.results import AutotuneResult, Config
from tile_dsl.autotuner.settings import Settings, check_names, constants_of, listed
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.library.gradients import Differentiable

_REMEMBERED_CALLS = 4096


class Tuned(Differentiable, ABC):
    """`jit_impl` is the function as `jit` left it."""

    def __init__(
        self, jit_impl: Any, tunable: Collection[str], configs: Any, settings: Settings, unspecialised: Sequence[str]
    ) -> None:
        function = jit_impl.__wrapped__
        functools.update_wrapper(self, function)
        self.jit_impl, self._function, self._settings = jit_impl, function, settings
        self._gradient = jit_impl._gradient
        self._name, self._tunable = str(getattr(function, "__name__", "kernel")), tunable
        self._parameters = inspect.signature(function).parameters
        self._positional = tuple(
            name for name, item in self._parameters.items() if item.kind <= item.POSITIONAL_OR_KEYWORD
        )
        self._configs = configs if callable(configs) else self._checked(configs)
        self._unspecialised = set(unspecialised)
        for name in self._unspecialised - set(self._parameters):
            message = f"`do_not_specialize` names `{name}`, which is not a parameter of `{self._name}`."
            raise refuse(message, f"Choose from {', '.join(self._parameters)}.")
        self._known: dict[str, AutotuneResult] = {}  # by the key of the record
        self._alike: dict[Any, AutotuneResult] = {}  # by the arguments that are specialised on
        self._calls: dict[Any, Any] = {}  # each style's short cut

    def _checked(self, configs: Any) -> list[Config]:
        found = listed(configs)
        if not any(item.kind is item.VAR_KEYWORD for item in self._parameters.values()):
            check_names(self._name, found, self._tunable)
        return found

    def _configs_for(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Config]:
        return self._checked(self._configs(*arguments, **keywords)) if callable(self._configs) else self._configs

    def _given(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._positional, arguments, strict=False)), **keywords}

    @abstractmethod
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """As the jit function, without the tuned parameters."""

    @abstractmethod
    def _key(self, given: dict[str, Any]) -> Any:
        """Equal for calls that can share a choice."""

    def _own_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The run-time arguments of a call."""
        return {}

    def _choose(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[AutotuneResult, bool]:
        """And whether the choice is final. Its configuration holds none of the arguments that were given."""
        if len(self._calls) >= _REMEMBERED_CALLS:
            self._calls.clear()
            self._alike.clear()
        configs = self._configs_for(arguments, keywords)
        placeholders = self._unspecialised & {name for config in configs for name in config}
        keywords = {name: value for name, value in keywords.items() if name not in placeholders}
        given = self._given(arguments, keywords)
        make = functools.partial(self.jit_impl.compile, *arguments, **keywords)
        if any(name in given for config in configs for name in config):
            rest = {name: value for name, value in constants_of(configs[0]).items() if name not in given}
            rest = {name: value for name, value in rest.items() if not self._has_default(name)}
            return AutotuneResult(make(**rest), rest, None, None), True
        alike = self._key({name: value for name, value in given.items() if name not in self._unspecialised})
        result = self._alike.get(alike)
        if result is None or not result.kernel._is_current():
            own = self._own_arguments(given)
            problem = {name: item.default for name, item in self._parameters.items() if self._has_default(name)} | given
            unwanted = {*own, *self._unspecialised, *(name for config in configs for name in config)}
            problem = {name: value for name, value in problem.items() if name not in unwanted}
            inputs = Inputs(self._settings, get_autotune_inputs(), own)
            result = Tuning(self._name, self._function, make, configs, problem, self._settings, inputs).run(self._known)
        kernel = labelled(make(**constants_of(result.config)), result)
        chosen = AutotuneResult(kernel, result.config, result.latency, result.ref_latency, result.trials)
        if result.latency is not None:
            self._alike[alike] = chosen
        return chosen, result.latency is not None

    def _has_default(self, name: str) -> bool:
        """None only holds the place of a tuned value."""
        default = self._parameters[name].default if name in self._parameters else None
        return default is not None and default is not inspect.Parameter.empty

    def tune(self, /, *arguments: Any, **keywords: Any) -> AutotuneResult:
        """The choice for these arguments, with what became of each configuration. It changes no argument."""
        return self._choose(arguments, keywords)[0]

    def compile(self, /, *arguments: Any, **keywords: Any) -> JITKernel:
        """The tuned kernel, as the jit function's own `compile` would give it."""
        return self.tune(*arguments, **keywords).kernel

    def get_kernel_source(self, /, *arguments: Any, **keywords: Any) -> str:
        """The generated source of `compile(...)`."""
        return self.compile(*arguments, **keywords).get_kernel_source()

    def get_tir(self, /, *arguments: Any, **keywords: Any) -> Any:
        """The program of `compile(...)`."""
        return self.jit_impl.get_tir(*arguments, **keywords | constants_of(self.tune(*arguments, **keywords).config))

    def __tile_sources__(self) -> Iterable[Any]:
        return self.jit_impl, self._configs

    def __deepcopy__(self, memo: Any) -> Tuned:
        return self

    def __reduce__(self) -> str:
        return str(self._function.__qualname__)
