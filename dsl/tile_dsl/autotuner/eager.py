"""A tuned eager-style kernel. It is an op of its own, so that a compiled graph tunes on its first real tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tile_dsl.autotuner.results import Config
from tile_dsl.autotuner.settings import Settings, constants_of
from tile_dsl.autotuner.tuned import Tuned
from tile_dsl.compat.dispatcher import is_autocasting, is_observed
from tile_dsl.frontend.source import refuse
from tile_dsl.ir.errors import TileError
from tile_dsl.jit.constants import decode, encode, serialise
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.op import CallableOp, default_of, settle_changes
from tile_dsl.library.operator import PLAIN_TENSORS, Operator


class TunedKernel(Tuned, CallableOp):  # type: ignore[misc]
    jit_impl: EagerKernel

    def __init__(self, kernel: EagerKernel, configs: Any, settings: Settings, unspecialised: Sequence[str]) -> None:
        super().__init__(kernel, kernel._constants, configs, settings, unspecialised)
        if kernel._has_lists:
            raise refuse(
                f"`{self._name}` takes a list of tensors, so it cannot be tuned.", "Choose its constants by hand."
            )
        self._scalars = {item.name for item in kernel._definition.parameters if item.kind == "scalar"}
        inner = kernel._operator
        names, identity = [f"{name}_tuned" for name in inner.names()], inner.identity and (inner.identity, "tuned")
        self._adopt(Operator(self, inner.schema, inner.gradient, inner.autocast, inner.stem, lambda: names, identity))
        self._operator.define()

    def _key(self, given: dict[str, Any]) -> Any:
        parts = [
            (name, value.dtype, value.shape, value.device)
            if isinstance(value, torch.Tensor)
            else (name, None if name in self._scalars else serialise(value))
            for name, value in given.items()
        ]
        return frozenset(parts), os.environ.get("TILE_TARGET")

    def _own_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        values = self.jit_impl._defaults | given
        own = {name: values[name] for name in self.jit_impl._run_time if name in values}
        return own | {name: own[name].item() for name in self._scalars if isinstance(own.get(name), torch.Tensor)}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            operands = self._operands(arguments, keywords)
            settle_changes(self.jit_impl._token, operands[-1])
            return self._visible(self._call_op(operands))
        given = self._given(arguments, keywords)
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        is_unusual = any(isinstance(given.get(name), torch.Tensor) for name in self._scalars)
        is_unusual |= self._operator.cast is not None and is_autocasting()
        if (
            is_unusual
            or is_observed()
            or any(type(tensor) not in PLAIN_TENSORS or tensor.is_meta for tensor in tensors)
        ):
            return self._visible(self._call_op(self._operands(arguments, keywords)))
        return self.jit_impl(*arguments, **keywords | self._config(self._key(given), arguments, keywords))

    def _operands(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """The op's arguments. Its text has only the constants that were given."""
        kernel, given = self.jit_impl, self._given(arguments, keywords)
        kernel._bind(arguments, {**{name: None for name in kernel._constants if name not in given}, **keywords})
        run_time = [given[name] if name in given else default_of(kernel._token, name) for name in kernel._run_time]
        return [*run_time, encode((), {name: given[name] for name in kernel._constants if name in given})]

    def _config(self, key: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Config:
        config: Config
        config, kernel = self._calls.get(key, ({}, None))
        if kernel is None or not kernel._is_current():
            self._operator.schema.check(self._operator.stem, tuple(self._operands(arguments, keywords)[:-1]))
            result, is_final = self._choose(arguments, keywords)
            config = constants_of(result.config)
            if is_final:
                self._calls[key] = config, result.kernel
        return config

    def _as_call(self, operands: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The op's arguments as those of a call: by position as far as they go."""
        keywords = dict(zip(self.jit_impl._run_time, operands, strict=False)) | decode(operands[-1])[1]
        count = next((at for at, name in enumerate(self._positional) if name not in keywords), len(self._positional))
        return tuple(keywords.pop(name) for name in self._positional[:count]), keywords

    def _execute(self, *operands: Any) -> Any:
        kernel, (arguments, keywords) = self.jit_impl, self._as_call(operands)
        given = self._given(arguments, keywords)
        key = "op", self._key(given)
        is_new = key not in self._calls
        values = kernel._defaults | given | self._config(key, arguments, keywords)
        outputs = kernel._run(operands[:-1], tuple(values[name] for name in kernel._constants))
        if is_new and [each.shape for each in outputs] != [each.shape for each in self._fake(operands)]:
            self._calls.pop(key, None)
            message = f"The shapes that `{self._name}` returns depend on its configuration, so it cannot be traced."
            raise refuse(message, "Tune it first, with `.compile(...)`, and trace the kernel that this gives.")
        return self._operator.schema.pack(outputs)

    def _fake(self, operands: tuple[Any, ...]) -> list[torch.Tensor]:
        *earlier, last = self._completions(operands)
        for values in earlier:
            try:
                return self.jit_impl._variants.fake(values)
            except (TileError, AssertionError, ValueError):  # the search will refuse this one too
                continue
        return self.jit_impl._variants.fake(last)

    def _named(self, operands: tuple[Any, ...]) -> dict[str, Any]:
        return self._completions(operands)[0]

    def _completions(self, operands: tuple[Any, ...]) -> list[dict[str, Any]]:
        """All of the function's arguments, for each configuration. A trace comes before the choice among them."""
        arguments, keywords = self._as_call(operands)
        given, defaults = self._given(arguments, keywords), self.jit_impl._defaults
        configs = [constants_of(config) for config in self._configs_for(arguments, keywords)]
        if any(name in given for config in configs for name in config):
            configs = [{name: value for name, value in configs[0].items() if not self._has_default(name)}]
        return [defaults | config | given for config in configs]

    def __repr__(self) -> str:
        return f"<tuned {self.jit_impl!r}>"
