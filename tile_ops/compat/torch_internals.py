"""The private names of torch that the layers use. `tests/models/test_contracts.py` holds torch to each."""

from __future__ import annotations

import sys
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor as FakeTensor
from torch.nn.modules import module as every_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_map_only as tree_map_only

from tile_dsl.library import constant_under_compile
from tile_ops.compat.checkpointing import as_in_forward

assert_async = torch._assert_async
is_under_func_transform = torch._C._are_functorch_transforms_active
will_backward_run = torch._C._will_engine_execute_node
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
version_of = attrgetter("_version")

# By name, since importing DTensor is slow. The others stand for plain tensors while a graph is traced or data arrives.
ORDINARY_TENSORS = ("Tensor", "Parameter", "DTensor", "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")
_SUBCLASSING = ("torch.distributed.fsdp.", "torch.nn.utils.parametrize")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_wrapper_class(kind: type) -> bool:
    """Whether FSDP2 or a parametrisation made the class, as a subclass of a module's own."""
    return kind.__module__.startswith(_SUBCLASSING) and not hasattr(sys.modules[kind.__module__], kind.__name__)


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true in any compile."""
    return torch.compiler._is_exporting_flag


def is_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def is_computed(module: Any, name: str) -> bool:
    """Whether to read the attribute runs code, which may change state: a parametrisation's, or the class's own."""
    kind = type(module)
    return hasattr(kind, name) or kind.__getattr__ is not nn.Module.__getattr__


def stored_parameter(module: Any, name: str) -> Any:
    """None unless the attribute is that parameter."""
    return None if name in module.__dict__ or is_computed(module, name) else module._parameters.get(name)


def bias_of(layer: Any) -> Any:
    """`layer.bias`, in half the time of `Module.__getattr__`, for a layer whose class keeps that."""
    stored = layer._parameters
    is_stored = "bias" in stored and "bias" not in layer.__dict__ and not hasattr(type(layer), "bias")
    return stored["bias"] if is_stored else layer.bias


@constant_under_compile
def reason_to_use_math() -> str | None:
    """The math back end is chosen for what a fused kernel lacks, such as second derivatives."""
    if torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled():
        return None
    return "SDPA was restricted to its math back end" if torch._C._get_math_sdp_enabled() else None


def reason_to_call_sdpa() -> str | None:
    """None if ours may stand for torch's attention. Context parallelism takes that over, to reach the other shards."""
    return as_in_forward("sdpa", reason_to_use_math() or _reason_of_takeover())


def _reason_of_takeover() -> str | None:
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "F.scaled_dot_product_attention was replaced, as context parallelism does"
    if torch.compiler.is_compiling():
        return None
    if is_under_func_transform():
        return "it was under a transform of torch.func"
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return next((f"a {type(mode).__name__} was active" for mode in modes if not isinstance(mode, DeviceContext)), None)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_called_plainly(module: Any) -> bool:
    """Whether to call the module is to run its `forward`, with no hook, compiled copy or `__call__` of its own."""
    is_wrapped = module._compiled_call_impl is not None or type(module).__call__ is not nn.Module.__call__
    return as_in_forward(module, not is_wrapped and not is_hooked(module))


def is_differentiating_forward() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def axes_by_stride(tensor: Tensor) -> list[int] | None:
    """A fake tensor's axes, outermost first, with no guard on its strides. None if one depends on data."""
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
    return None if None in strides else sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def compile_with_inductor(graph: Any, inputs: list[Any], mode: str | None, options: dict[str, Any]) -> Any:
    from torch import _inductor

    return _inductor.compile(graph, inputs, {**(_inductor.list_mode_options(mode) if mode else {}), **options})
