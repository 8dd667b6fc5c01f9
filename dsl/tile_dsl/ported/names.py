"""Further names of TileLang's `T.`, each for something that we have under another name or in another module."""

from __future__ import annotations

import tile_dsl.language as T
from tile_dsl.frontend import source
from tile_dsl.ported.dtypes import (  # noqa: F401
    get_tvm_dtype,
    is_f8f6f4_family,
    is_float4,
    is_float4_e2m1_unpacked,
    is_float4_e2m1fn,
)
from tile_dsl.ported.mma import (  # noqa: F401
    TensorCoreIntrinEmitter,
    get_mma_micro_size,
    get_swizzle_layout,
    make_mma_swizzle_layout,
    mma_store_index_map,
)

DataType, boolean, ramp, broadcast = get_tvm_dtype, T.bool, T.Ramp, T.Broadcast


def tvm_storage_sync(storage_scope: str) -> None:
    """A barrier for the warp or for the block."""
    if storage_scope not in ("warp", "shared", "shared.dyn"):
        raise source.refuse(f"There is no barrier for {storage_scope!r}.", "Use T.sync_threads, or T.sync_grid.")
    return T.sync_warp() if storage_scope == "warp" else T.sync_threads()
