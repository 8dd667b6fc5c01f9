"""A tuned factory: a call gives the fastest kernel for those constants."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch.compiler import is_dynamo_compiling

from tile_dsl.autotuner.settings import Settings
from tile_dsl.autotuner.tuned import Tuned
from tile_dsl.compat.dynamo import constant_under_compile
from tile_dsl.jit.constants import decode, encode
from tile_dsl.jit.factory import KernelFactory, guarded_token, reached
from tile_dsl.jit.kernel import JITKernel

_factories = SimpleNamespace()


@constant_under_compile
def _tuned_token(factory: str, constants: str) -> str:
    arguments, keywords = decode(constants)
    return guarded_token(getattr(_factories, factory).compile(*arguments, **keywords))


class TunedFactory(Tuned):
    def __init__(self, factory: KernelFactory, configs: Any, settings: Settings, unspecialised: Sequence[str]) -> None:
        super().__init__(factory, factory.signature.parameters, configs, settings, unspecialised)
        self._token = f"factory_{id(self)}"
        setattr(_factories, self._token, self)

    def _given(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        rest = arguments[len(self._positional) :]
        starred = {name: rest for name, item in self._parameters.items() if item.kind is item.VAR_POSITIONAL}
        return super()._given(arguments, keywords) | starred

    def _key(self, given: dict[str, Any]) -> Any:
        return encode((), dict(sorted(given.items()))), os.environ.get("TILE_TARGET")

    def __call__(self, /, *arguments: Any, **keywords: Any) -> JITKernel:
        text = encode(arguments, keywords)
        if is_dynamo_compiling():
            self.jit_impl._settle_changes(text)
            return reached(_tuned_token(self._token, text))
        key = text, os.environ.get("TILE_TARGET")
        kernel: JITKernel | None = self._calls.get(key)
        if kernel is None or not kernel._is_current():
            result, is_final = self._choose(arguments, keywords)
            kernel = result.kernel
            if is_final:
                self._calls[key] = kernel
        return kernel
