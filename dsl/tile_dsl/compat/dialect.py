"""Where TileLang's meaning differs from ours, and `tile_dsl.as_tilelang` asks for TileLang's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

OWN_MEANING = "__tile_own_meaning__"  # a global of a module or of its package, whose kernels then keep our meaning

is_requested = False


def is_tilelang(names: Mapping[str, Any]) -> bool:
    """For a kernel that is defined among these globals."""
    package = sys.modules.get(str(names.get("__name__")).partition(".")[0])
    return is_requested and OWN_MEANING not in names and OWN_MEANING not in getattr(package, "__dict__", ())
