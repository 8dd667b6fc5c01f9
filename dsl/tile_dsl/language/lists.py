"""Parameters that are lists of tensors, all of which one launch reaches."""

from __future__ import annotations

from typing import Any

from tile_dsl.frontend.arguments import ListArgument, TensorListType, as_shape
from tile_dsl.frontend.builder import current
from tile_dsl.frontend.macros import Macro
from tile_dsl.frontend.scalar_types import to_dtype
from tile_dsl.frontend.source import refuse
from tile_dsl.frontend.tensors import Tensor
from tile_dsl.frontend.values import ScalarType, Value, constant, describe
from tile_dsl.ir.stmt import Assert
from tile_dsl.language.memory import alloc_var
from tile_dsl.language.tiles.views import make_tensor

_ADDRESS, _SIZE, _START = range(3)  # the columns of the table


class Tensors:
    """What a kernel sees of a list. `count` is its length, a run-time value."""

    def __init__(self, argument: ListArgument) -> None:
        assert argument.tensor is not None
        self.name, self.description = argument.name, f"the list of tensors `{argument.name}`"
        self.dtype, self.count = ScalarType(argument.kind.dtype), argument.tensor.shape[0]
        self._table, self._total, self._shape = argument.tensor, argument.total, argument.kind.shape

    def __getitem__(self, index: Any) -> Tensor:
        """The tensor at a run-time index: flat, unless the list has a `shape`. One past either end is empty."""
        shape = (self._table[index, _SIZE],) if self._shape is None else self._shape
        if self._shape is not None:
            current().emit(Assert((self._table[index, _SIZE] > 0).use(), f"an index is outside `{self.name}`"))
        return make_tensor(self._table[index, _ADDRESS], shape, self.dtype)

    def __iter__(self) -> Any:
        raise refuse(f"The length of `{self.name}` is a run-time value.", f"Loop over `range({self.name}.count)`.")

    __len__ = __iter__

    def chunks(self, size: int) -> Any:
        """How many blocks `locate` needs to cover every tensor in chunks of `size` elements."""
        return (Value(self._total) // constant(size, "The size of a chunk", least=1) + self.count).astype("int32")

    def locate(self, block: Any, size: int) -> tuple[Any, Any]:
        """The index of a block's tensor, and the first element of its chunk, which may lie past that tensor's end."""
        located: tuple[Any, Any] = _locate(self._table, self.count, block, size)
        return located


@Macro
def _locate(table: Any, count: Any, block: Any, size: int) -> Any:
    # Tensor i starts at block `elements before it // size + i`, which leaves each one enough blocks for any `size`.
    low = alloc_var("int32", init=0)
    high = alloc_var("int32", init=count)
    while high - low > 1:
        middle = (low + high) // 2
        if table[middle, _START] // size + middle <= block:
            low = middle
        else:
            high = middle
    index = low
    return index, (block - table[index, _START] // size - index) * size


def TensorList(dtype: Any = "float32", shape: Any = None, like: Any = None) -> TensorListType:  # noqa: N802
    """Annotates a list of tensors of one dtype, with any shapes, all with `shape`, or with those of the list `like`."""
    if like is not None and not isinstance(like, Tensors):
        raise refuse(f"`like` is {describe(like)}.", "Name a T.TensorList parameter that is annotated above.")
    sizes = None if shape is None else tuple(constant(size, "A size in a list", least=1) for size in as_shape(shape))
    if like is not None and sizes is None:
        sizes = like._shape
    return TensorListType(to_dtype(dtype), sizes, None if like is None else like.name, Tensors)
