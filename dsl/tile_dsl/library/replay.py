"""Skips the Python of an op that is called again with arguments of the same kind, by repeating its launches.

A function can be replayed if it only asks for shapes, takes views, allocates, and launches compiled kernels.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tile_dsl.compat import dispatcher
from tile_dsl.compat.environment import target_override
from tile_dsl.runtime import _launcher, precompilation
from tile_dsl.runtime.placement import allocator_for

Function = Callable[..., Any]

call_key = _launcher.key_maker((*dispatcher.SWITCHES, target_override))

_DUE = 3  # the call that is recorded, which takes as long as several
_MOST_KEYS = 1024

_DESCRIBING = {"shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta", "is_neg"}
_DESCRIBING |= {"size", "stride", "dim", "numel", "__len__", "element_size", "data_ptr", "is_contiguous"}
_DESCRIBING |= {"is_floating_point"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Some of these copy if they must, which shows in the storage.
_VIEWING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "__getitem__", "as_strided"}
_VIEWING |= {"transpose", "permute", "T", "mT", "contiguous", "to", "sum_to_size", "resize_"}


class Replays(dict[bytes | None, Function]):
    """For the keys of calls that were recorded, what stands in for `function`."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._counts: dict[bytes, int] = {}
        _everywhere[id(self)] = self

    def call(self, *arguments: Any) -> Any:
        key = call_key(*arguments)
        if replay := self.get(key):
            return replay(*arguments)
        if (torch.is_grad_enabled() and dispatcher.any_requires_grad(*arguments)) or not self.is_due(key):
            return self._function(*arguments)
        with Recorder(arguments) as recorder:
            result = self._function(*arguments)
        if tape := recorder.tape(result):
            self[key] = tape
        return result

    def is_due(self, key: bytes | None) -> bool:
        """Counts a call. This is true once for each key, so a call that cannot be replayed is not tried again."""
        if key is None or dispatcher.is_observed() or dispatcher.is_autocasting() or precompilation.current.listener:
            return False
        if len(self._counts) >= _MOST_KEYS:
            self.clear()
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return count == _DUE

    def clear(self) -> None:
        super().clear()
        self._counts.clear()


_everywhere: weakref.WeakValueDictionary[int, Replays] = weakref.WeakValueDictionary()


def forget_replays() -> None:
    """For when ops with `replay=True` would no longer launch what they did."""
    for replays in list(_everywhere.values()):
        replays.clear()


class _Thread(threading.local):
    is_recording = False


thread = _Thread()


class _Memory(NamedTuple):
    """An argument or an allocation."""

    address: int
    storage: int  # its address
    size: int  # of the storage, in bytes


class _UnfitError(Exception):
    pass


class Recorder(TorchFunctionMode):
    """Follows each tensor to the slot of the memory that it views, and notes the launches. It keeps no tensor alive."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = arguments
        self._slots: Any = WeakIdKeyDictionary()
        self._memories: list[Any] = []
        self._steps: list[tuple[_launcher.Launched, list[tuple[int, int]]]] = []
        self._devices: set[torch.device] = set()
        self._is_fit = True
        for argument in arguments:
            self._add(argument)

    def __enter__(self) -> Recorder:
        thread.is_recording = True
        _launcher.report_launches(self._launched)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        _launcher.report_launches(None)
        thread.is_recording = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _ALLOCATING:
            self._add(result)
        elif name in _VIEWING and args[0] in self._slots:
            slot = self._slots[args[0]]
            self._is_fit &= result.untyped_storage().data_ptr() == self._memories[slot].storage
            # An argument must not be changed, and its place in its storage is not in the key.
            self._is_fit &= slot >= len(self._arguments) or name != "resize_"
            self._is_fit &= name != "as_strided" or len(args) + len(kwargs or ()) == 3
            self._slots[result] = slot
        elif name not in _DESCRIBING:
            self._is_fit = False
        return result

    def _add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            self._slots.setdefault(value, len(self._memories))
            self._devices.add(value.device)
            self._memories.append(_Memory(value.data_ptr(), storage.data_ptr(), storage.nbytes()))
        else:
            self._memories.append(None)

    def _launched(self, launched: _launcher.Launched | None, operands: list[Tensor], allocated: list[Tensor]) -> None:
        with dispatcher.without_function_modes():
            for tensor in allocated:
                if tensor not in self._slots:
                    self._add(tensor)
            slots = [self._slots.get(tensor) for tensor in operands]
            if launched is None or None in slots:
                self._is_fit = False
                return
            pairs = zip(slots, operands, strict=True)
            places = [(slot, each.data_ptr() - self._memories[slot].address) for slot, each in pairs]
            self._steps.append((launched, places))

    def tape(self, result: Any) -> Function | None:
        """What gives `result` for other arguments of the kind, if anything can. That may nest tuples and lists."""
        if not self._is_fit or len(self._devices) != 1:
            return None
        count, returned = len(self._arguments), dict(enumerate(self._arguments))
        try:
            results = self._as_slots(result, returned)
        except _UnfitError:
            return None
        allocations = [
            (tuple(returned[slot].shape), returned[slot].stride(), returned[slot].dtype)
            if slot in returned
            else ((memory.size,), (1,), torch.uint8)
            for slot, memory in enumerate(self._memories[count:], count)
        ]
        (device,) = self._devices
        allocator = allocator_for(-1 if device.type == "cpu" else device.index)
        return _launcher.tape(count, allocator, allocations, self._steps, results)

    def _as_slots(self, result: Any, returned: dict[int, Any]) -> Any:
        """A tensor that is returned is allocated in its final shape, so it must be all of its memory."""
        if result is None:
            return None
        if type(result) is tuple or type(result) is list:
            return type(result)(self._as_slots(each, returned) for each in result)
        slot = self._slots.get(result) if isinstance(result, Tensor) else None
        if slot is None or returned.setdefault(slot, result) is not result:
            raise _UnfitError
        if slot >= len(self._arguments) and _span(result) != self._memories[slot].size:
            raise _UnfitError
        return slot


def _span(tensor: Tensor) -> int:
    """In bytes, from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
