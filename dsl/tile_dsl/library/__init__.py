"""Kernels as PyTorch operators in `torch.ops.tile`. The public names serve packages that define their own ops there."""

from tile_dsl.compat.dtensor import register_sharding
from tile_dsl.compat.dynamo import constant_under_compile
from tile_dsl.compat.environment import target_override
from tile_dsl.library.casts import autocast_argument
from tile_dsl.library.fingerprints import fingerprint
from tile_dsl.library.namespace import reserve
from tile_dsl.library.operator import is_plain_call
from tile_dsl.library.replay import forget_replays

__all__ = [
    "autocast_argument",
    "constant_under_compile",
    "fingerprint",
    "forget_replays",
    "is_plain_call",
    "register_sharding",
    "reserve",
    "target_override",
]
