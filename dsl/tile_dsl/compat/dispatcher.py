"""The private parts of torch's dispatcher, autograd and allocators that operators need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad, profiler

TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
_VMAP_LEVELS = 64
AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | DispatchKeySet(DispatchKey.AutocastCUDA)

any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad  # it looks into lists
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")  # -1 outside forward mode
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
increment_versions: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
with_function_modes: Any = torch._C._EnableTorchFunction
without_function_modes: Any = torch._C.DisableTorchFunction
without_autocast: Any = functools.partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST)

_function_modes = torch._C._is_torch_function_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_jit_tracing = torch._C._is_tracing

# What `is_observed` asks, and torch's settings that change what a call launches. None has a Python frame.
SWITCHES: tuple[Callable[[], object], ...] = (
    _function_modes,
    _dispatch_modes,
    is_transforming,
    _jit_tracing,
    functools.partial(getattr, profiler, "_is_profiler_enabled"),
    dual_level,
    is_autocasting,
    torch.is_grad_enabled,
    torch._C._get_deterministic_algorithms,
    functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
)


def is_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see every op."""
    return bool(
        _function_modes()
        or _dispatch_modes()
        or is_transforming()
        or _jit_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def node_maker(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, without the Python that serves torch.func and takes longer than the rest."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def tensors_to_save(ctx: Any) -> tuple[Any, ...]:
    """What an autograd.Function's `forward` has passed to `save_for_backward`."""
    return tuple(ctx.to_save or ())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@functools.cache
def reaches_device(keys: int) -> bool:
    """Of a key set's `raw_repr()`: whether no mode, subclass or lazy negation stands below autograd."""
    below = DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    return below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


def below_autograd(overload: Any, keys: Any, arguments: Iterable[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def when_functionalised(library: Any, overload: Any, replace: Callable[..., tuple[Any, Any]]) -> None:
    """As torch.compile lowers a call, `replace` takes its arguments and gives the overload and arguments to use."""

    def rule(mode: Any, _: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        with mode:
            other, arguments = replace(*arguments)
        return mode.__torch_dispatch__(other, types, tuple(arguments), keywords)

    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule, lib=library)


def for_each_member(function: Callable[[Sequence[Any]], list[Any]], tensors: Sequence[Any]) -> list[Any]:
    """`is_grads_batched` uses torch's older vmap. If that batches any of the tensors, this loops over its batch."""
    if not any(levels := [0 if each is None else _vmap_level(each) for each in tensors]):
        return function(tensors)
    level = max(levels)
    pairs = list(zip(tensors, levels, strict=True))
    split = [torch._remove_batch_dim(each, level, 1, 0).unbind() if own == level else () for each, own in pairs]
    results = [
        for_each_member(function, [parts[at] if parts else each for each, parts in zip(tensors, split, strict=True)])
        for at in range(max(map(len, split)))
    ]
    return [torch._add_batch_dim(torch.stack(members), 0, level) for members in zip(*results, strict=True)]


def _vmap_level(tensor: torch.Tensor) -> int:
    """The tensor is asked, since a GPU's backward pass has a thread of its own, which knows of no vmap."""
    levels = range(_VMAP_LEVELS - 1, 0, -1) if _is_batched(tensor) else ()
    return next((level for level in levels if len(torch._remove_batch_dim(tensor, level, 0, 0))), 0)


def is_defined(qualified_name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(qualified_name))


def on_missing_op(namespace: str, define: Callable[[str], Any]) -> None:
    """`define` is asked first for each unknown name in `torch.ops.<namespace>`, which is a module."""
    getattr(torch.ops, namespace).__getattr__ = define


def undefine(library: Any, namespace: str, name: str) -> None:
    """Handles to the op that are still held will call whichever op next has the name."""
    ops = getattr(torch.ops, namespace)
    packet = getattr(ops, name)
    handles = [packet, *(getattr(packet, overload) for overload in packet.overloads())]
    library._op_defs = {f"{namespace}::{name}"}  # torch 2.11 would look the name up again for each overload
    library._destroy()
    vars(ops).pop(name, None)
    for handle in handles:  # the dispatcher has freed what they point to
        handle._op = lambda *arguments, **keywords: getattr(ops, name)(*arguments, **keywords)


def direct_allocator(device_type: str) -> Callable[..., torch.Tensor] | None:
    """Inductor's, which skips the dispatcher and so halves the cost. The CUDA one uses the current device."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}", None)


def stream_getter() -> Callable[[int], int]:
    """What gives the handle of a GPU's current stream."""
    return torch._C._cuda_getCurrentRawStream
