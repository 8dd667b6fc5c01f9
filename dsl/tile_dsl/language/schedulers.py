"""Objects that hold a kernel's state: a scheduler for persistent loops, and the means to write others."""

from __future__ import annotations

import ast
from types import FunctionType
from typing import Any, TypeVar

from tile_dsl.frontend import source
from tile_dsl.frontend.builder import current
from tile_dsl.frontend.macros import Macro
from tile_dsl.language.memory import alloc_var
from tile_dsl.language.threads import scalars
from tile_dsl.targets.machines import multiprocessors

C = TypeVar("C", bound=type)


def meta_class(cls: C) -> C:
    """Makes a macro of each method that stores to an element, so that it may loop and branch on run-time values."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and not name.startswith("__"):
            nodes = ast.walk(source.definition(method))
            if any(isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes):
                setattr(cls, name, Macro(method))
    return cls


class BaseTileScheduler:
    """Walks through numbered tiles. A subclass sets `_total_tiles`, and defines `update_current_idx`."""

    _total_tiles: Any = 0

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._m_idx, self._n_idx, self._linear_idx, self._current_iter = (
            _counter(f"{name or 'tile'}_{part}") if stateful else None
            for part in ("m_idx", "n_idx", "linear_idx", "current_iter")
        )

    m_idx = property(lambda self: self._m_idx.read())
    n_idx = property(lambda self: self._n_idx.read())
    linear_idx = property(lambda self: self._linear_idx.read())
    current_iter = property(lambda self: self._current_iter.read())

    def update_current_idx(self, linear_idx: Any) -> None:
        raise NotImplementedError

    def _go_to(self: Any, tile: Any, iteration: Any) -> None:
        self._linear_idx.write(tile)
        self._current_iter.write(iteration)
        self.update_current_idx(self.linear_idx)

    def init(self, linear_init: Any) -> None:
        self._go_to(linear_init, 0)

    def next_tile(self, step: Any) -> None:
        self._go_to(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._total_tiles


def _counter(name: str) -> Any:
    variable = alloc_var("int32")
    current().offer_name(variable.tensor.buffer, name)
    return variable


class PersistentTileScheduler(BaseTileScheduler):
    """Deals tiles to `num_workers` blocks, in panels of `swizzle_size` columns, or of rows if not `column_major`."""

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful, name)
        self.num_workers = multiprocessors() // cluster_size if num_workers is None else num_workers
        self.swizzle_size, self.cluster_size, self._order = swizzle_size, cluster_size, 1 if column_major else -1
        self._long, self._cut = (scalars.ceildiv(num_m_tiles, cluster_size), num_n_tiles)[:: self._order]
        self._total_tiles = self._long * self._cut

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """The row and column of a tile."""
        panel, place = divmod(tile_id, self._long * self.swizzle_size)
        width = scalars.clamp(self._cut - panel * self.swizzle_size, 1, self.swizzle_size)
        return (place // width, panel * self.swizzle_size + place % width)[:: self._order]

    def update_current_idx(self: Any, linear_idx: Any) -> None:
        self._m_idx[0], self._n_idx[0] = self.coord(linear_idx)

    def next_tile(self, step: Any = None) -> None:
        super().next_tile(self.num_workers if step is None else step)
