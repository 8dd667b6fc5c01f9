"""Questions about a buffer, or about a slice or an element of one."""

from __future__ import annotations

import math
from typing import Any

from tile_dsl.frontend.tensors import Element, Reference, Slice, Tensor
from tile_dsl.frontend.values import ScalarType


def _tensor(buffer: Any) -> Tensor:
    tensor: Tensor = buffer.tensor if isinstance(buffer, Slice | Element) else buffer
    return tensor


def is_global(buffer: Any) -> bool:
    return _tensor(buffer).buffer.scope == "global"


def is_shared(buffer: Any, allow_dynamic: bool = True) -> bool:
    return _tensor(buffer).buffer.scope == "shared"


def is_fragment(buffer: Any) -> bool:
    return _tensor(buffer).buffer.scope == "fragment"


def is_local(buffer: Any) -> bool:
    return _tensor(buffer).buffer.scope == "local" and not isinstance(buffer, Reference)


def to_buffer_region(obj: Any) -> Any:
    return obj.whole() if isinstance(obj, Tensor) else obj


def retrieve_shape(obj: Any) -> list[Any]:
    return list(_tensor(obj).shape if isinstance(obj, Element) else obj.shape)


def retrieve_dtype(obj: Any) -> ScalarType:
    return _tensor(obj).dtype


def get_buffer_elems(buffer: Any) -> Any:
    return math.prod(buffer.shape)


is_shared_dynamic = is_shared
