"""Tensors that have a shape, a dtype and a device, and are computed only if their values are read.

A wrapper subclass can be written only with torch's private names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from tile_dsl import TileError

aten = torch.ops.aten


class _Memory:
    """What a lazy tensor shares with its views."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make
        self.made: Tensor | None = None


class LazyTensor(Tensor):
    """`make` gives the values. With a `refusal`, which is a message and a remedy, they cannot be written."""

    memory: _Memory
    views: tuple[Callable[[Tensor], Tensor], ...]  # that lead from the memory to this tensor
    refusal: tuple[str, str] | None
    made: Tensor | None
    observers: list[str]  # the calls that asked to see its gradient, or that of a lazy copy or view
    defers = False

    @staticmethod
    def __new__(cls: Any, make: Callable[[], Tensor], shape: Any, refusal: Any = None, **layout: Any) -> Any:
        """`layout` is the dtype, the device and perhaps the strides and offset."""
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, **layout)
        tensor.memory, tensor.views, tensor.made = _Memory(make), (), None
        tensor.refusal, tensor.observers = refusal, []
        return tensor

    @property
    def is_read(self) -> bool:
        return self.memory.made is not None

    def like(self, make: Callable[[], Tensor], model: Tensor) -> Any:
        layout = {"dtype": model.dtype, "strides": model.stride(), "storage_offset": model.storage_offset()}
        tensor = type(self)(make, model.shape, self.refusal, device=self.device, **layout)
        tensor.observers = self.observers
        return tensor

    def computed(self) -> Tensor:
        if self.made is None:
            with torch.no_grad():
                if self.memory.made is None:
                    self.memory.made = self.memory.make()
                self.made = _through(self.views, self.memory.made.detach())  # whose shape may be changed in place
        return self.made

    def remaker(self) -> Callable[[], Tensor]:
        """What makes the values anew, as they were before any edit."""
        make, views = self.memory.make, self.views
        return lambda: _through(views, make())

    def lazily(self, function: Callable[[Tensor], Tensor]) -> Any:
        """Applies views and simple arithmetic, of which the result is lazy too. Other operands must never change."""
        self.defers = True
        try:
            # `tanh` saves its result, which someone else's hooks would compute, to offload it.
            with torch._C.DisableTorchFunctionSubclass(), saved_tensors_hooks(_unread, _unread):
                result: Any = function(self)
        finally:
            self.defers = False
        result.defers = False
        return result

    def derived(self, op: Any, args: Any, kwargs: Any) -> Any:
        def apply(tensor: Tensor) -> Any:
            return op(tensor, *args, **kwargs)

        remake = self.remaker()
        model = op(_on_meta(self), *tree_map_only(Tensor, _on_meta, args), **kwargs)
        result = self.like(lambda: apply(remake()), model)
        if op.is_view:
            result.memory, result.views = self.memory, (*self.views, apply)
        result.defers = self.defers
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serves what reads memory without going through the dispatcher. Who detaches a result means to keep it."""
        if function in _READERS or (function is Tensor.detach and not args[0].refusal):
            return function(args[0].computed(), *args[1:], **kwargs or {})
        if function is Tensor.retain_grad or (function is Tensor.register_hook and not _is_sharding_hook(args[1])):
            args[0].observers.append(function.__name__)
        if function is torch.autograd.grad or function is torch.autograd.backward:
            inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
            tree_map_only(LazyTensor, lambda tensor: tensor.observers.append(function.__name__), inputs)
        if function == _SET_DATA and isinstance(args[0], LazyTensor):
            args[0].check_writable()
        if function is Tensor.detach_:
            args[0].computed()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_alias = op is aten.view.default and _is_in_autograd_function() and tuple(args[1]) == first.shape
        if is_alias or op is aten.detach.default:
            view = first.like(first.memory.make, first)
            view.memory, view.views = first.memory, first.views
            view.made = None if first.made is None else first.made.detach()
            return view
        # Mixed-precision training casts every output of a model, and DDP copies it, whether or not it is used.
        is_cast = op is aten._to_copy.default and kwargs.keys() == {"dtype"}
        is_copy = is_cast or (op is aten.clone.default and not kwargs and _is_in_autograd_function())
        is_pending = isinstance(first, LazyTensor) and not (first.is_read or first.refusal)
        if is_pending and (is_copy or (first.defers and op in _DEFERRED)):
            return first.derived(op, args[1:], kwargs)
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


def _through(views: tuple[Callable[[Tensor], Tensor], ...], tensor: Tensor) -> Tensor:
    for view in views:
        tensor = view(tensor)
    return tensor


def _on_meta(tensor: Tensor) -> Tensor:
    memory = torch.empty(0, dtype=tensor.dtype, device="meta")
    return memory.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _unread(tensor: Tensor) -> Any:
    return tensor.like(tensor.remaker(), tensor) if isinstance(tensor, LazyTensor) else tensor


def _is_sharding_hook(hook: Any) -> bool:
    """Sharding wrappers hook every output of a model, to learn when its backward pass starts."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.")


def _is_in_autograd_function() -> bool:
    """Whether this is the `forward` of an autograd function, such as those that wrappers pass a model's outputs to."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


_DEFERRED = {aten.alias.default, aten.select.int, aten.slice.Tensor, aten.view.default, aten._unsafe_view.default}
_DEFERRED |= {aten._reshape_alias.default, aten.clone.default, aten.tanh.default}
_DEFERRED |= {aten.add.Tensor, aten.div.Tensor, aten.mul.Tensor}
_READERS: set[Any] = {Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.untyped_storage}
_READERS |= {Tensor.__array__, Tensor.__deepcopy__, Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.__repr__}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
