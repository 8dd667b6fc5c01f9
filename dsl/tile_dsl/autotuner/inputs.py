"""The arguments on which candidates are checked and timed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from tile_dsl.autotuner.settings import Settings
from tile_dsl.frontend.source import refuse
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.profiler.comparing import as_list
from tile_dsl.targets.selection import default_device
from tile_dsl.utils.parameters import KernelParam
from tile_dsl.utils.tensor import TensorSupplyType, get_tensor_supply

_captured: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Searches in this block use these arguments, given singly or as one list, and leave them unchanged."""
    token = _captured.set(as_list(inputs[0]) if len(inputs) == 1 else list(inputs))
    try:
        yield
    finally:
        _captured.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    """Those of the innermost `set_autotune_inputs`."""
    return _captured.get()


class Inputs:
    """Candidates with the same parameters get the same tuple. `own` are the call's arguments, by name."""

    def __init__(self, settings: Settings, captured: Sequence[Any] | None, own: Mapping[str, Any]) -> None:
        self._settings, self._captured = settings, captured
        self._own = {name: value for name, value in own.items() if not getattr(value, "is_meta", False)}
        self._made: dict[str, tuple[Any, ...]] = {}

    def device(self, kernel: JITKernel) -> torch.device:
        given = self._own.values() if self._captured is None else self._captured
        devices = [each.device for each in given if isinstance(each, torch.Tensor)]
        return devices[0] if devices else default_device(kernel._target)

    def are_at_hand(self, kernel: JITKernel) -> bool:
        """Whether `of` has no tensor to make."""
        is_own = self._settings.supply_prog is None and self._settings.supply_type is TensorSupplyType.Auto
        return self._captured is not None or (is_own and all(name in self._own for name in kernel._names))

    def of(self, kernel: JITKernel) -> tuple[Any, ...]:
        params = [param for position, param in enumerate(kernel.params) if position not in kernel.out_idx]
        key = repr(params)
        if key not in self._made:
            device, is_random = self.device(kernel), not self.are_at_hand(kernel)
            # The user's random numbers are the same as if a record had been found.
            with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=is_random):
                made = self._make(params, device)
            if len(made) != len(params):
                names = ", ".join(param.name for param in params)
                message = f"The tuner was given {len(made)} inputs, but the kernel takes {len(params)}: {names}."
                raise refuse(message, "Give its run-time arguments in order, without the outputs.")
            self._made[key] = tuple(each.detach() if isinstance(each, torch.Tensor) else each for each in made)
        return self._made[key]

    def _make(self, params: list[KernelParam], device: torch.device) -> Sequence[Any]:
        if self._captured is not None:
            return self._captured
        if self._settings.supply_prog is not None:
            return as_list(self._settings.supply_prog(params))
        supply = get_tensor_supply(self._settings.supply_type, device)
        keeps_tensors = self._settings.supply_type is TensorSupplyType.Auto

        def argument(param: KernelParam) -> Any:
            own = self._own.get(param.name)
            if own is None:
                return supply(param)
            if keeps_tensors or param.is_scalar():
                return own
            return supply(KernelParam(param.dtype, list(own.shape), param.name))

        return [argument(param) for param in params]
