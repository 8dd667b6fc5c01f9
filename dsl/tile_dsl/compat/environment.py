"""Environment variables, for code that reads one on every call."""

import functools
import os

# The dictionary behind `os.environ`, whose own `get` takes half a microsecond.
ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# Gives the value of TILE_TARGET as bytes, or None: a key for whatever depends on the target.
target_override = functools.partial(ENVIRONMENT.get, b"TILE_TARGET")
