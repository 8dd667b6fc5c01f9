"""Tensors that have a shape, a dtype and a device, and are computed only if their values are read.

A wrapper subclass can be written only with torch's private names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from tile_dsl import TileError

aten = torch.ops.aten


class LazyTensor(Tensor):
    """`make` gives the values. With a `refusal`, which is a message and a remedy, they cannot be written."""

    make: Callable[[], Tensor]
    refusal: tuple[str, str] | None
    made: Tensor | None
    observers: list[str]  # the calls that asked to see its gradient
    is_view = False

    @staticmethod
    def __new__(cls: Any, make: Callable[[], Tensor], shape: Any, refusal: Any = None, **layout: Any) -> Any:
        """`layout` is the dtype, the device and perhaps the strides."""
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, **layout)
        tensor.make, tensor.refusal, tensor.made, tensor.observers = make, refusal, None, []
        return tensor

    def like(self, make: Callable[[], Tensor], model: Tensor, dtype: torch.dtype | None = None) -> Any:
        layout = {"dtype": dtype or model.dtype, "device": model.device, "strides": model.stride()}
        return LazyTensor(make, model.shape, self.refusal, **layout)

    def computed(self) -> Tensor:
        if self.made is None:
            with torch.no_grad():
                self.made = self.make()
        return self.made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serves what reads memory without going through the dispatcher. Who detaches a result means to keep it."""
        if function in _READERS or (function is Tensor.detach and not args[0].refusal):
            return function(args[0].computed(), *args[1:], **kwargs or {})
        if function is Tensor.retain_grad or (function is Tensor.register_hook and not _is_sharding_hook(args[1])):
            args[0].observers.append(function.__name__)
        if function == _SET_DATA and isinstance(args[0], LazyTensor):
            args[0].check_writable()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_alias = op is aten.view.default and _is_in_autograd_function() and tuple(args[1]) == first.shape
        if is_alias or op is aten.detach.default:
            view = first.like(first.computed, first)
            view.is_view = True
            return view
        # Mixed-precision training casts every output of a model, and DDP copies it, whether or not it is used.
        is_cast = op is aten._to_copy.default and kwargs.keys() == {"dtype"}
        is_copy = is_cast or (op is aten.clone.default and not kwargs and _is_in_autograd_function())
        if is_copy and first.made is None and not first.refusal and not first.is_view:
            make = first.make
            return first.like(lambda: make().to(**kwargs) if kwargs else make(), first, kwargs.get("dtype"))
        given = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)} | kwargs
        for argument in op._schema.arguments:
            if argument.is_write:
                tree_map_only(LazyTensor, LazyTensor.check_writable, given.get(argument.name))
        values, named = tree_map_only(LazyTensor, LazyTensor.computed, (args, kwargs))
        result = op(*values, **named)
        if torch.Tag.inplace_view in op.tags:  # such as `squeeze_`, which changes our shape too
            return return_and_correct_aliasing(op, args, kwargs, result)  # type: ignore[no-untyped-call]
        if op.is_view and isinstance(first, LazyTensor) and first.refusal:
            return tree_map_only(Tensor, lambda view: first.like(lambda: view, view), result)
        return result

    def check_writable(self) -> None:
        if self.refusal:
            raise TileError(self.refusal[0], remedy=self.refusal[1])


def _is_sharding_hook(hook: Any) -> bool:
    """Sharding wrappers hook every output of a model, to learn when its backward pass starts."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.")


def _is_in_autograd_function() -> bool:
    """Whether this is the `forward` of an autograd function, such as those that wrappers pass a model's outputs to."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


_READERS: set[Any] = {Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.untyped_storage}
_READERS |= {Tensor.__array__, Tensor.__deepcopy__, Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.__repr__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
