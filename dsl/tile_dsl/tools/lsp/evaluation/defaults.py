"""A value for a parameter or a size that nothing gives, from the words in its name."""

from __future__ import annotations

import re
from typing import Any

from tile_dsl.frontend.values import ScalarType

USUAL_SIZE = 1024

# The first pattern that matches decides. Names are in lower case, with a space between their words.
_BY_NAME: tuple[tuple[str, Any], ...] = (
    (r"\b(acc|accum|gate|state)\b.*dtype", ScalarType("float32")),
    (r"\b(index|indices|idx|seqlen|offset)\b.*dtype", ScalarType("int32")),
    (r"dtype", ScalarType("float16")),
    (r"^(is|has|use|enable|with|store|save|keep|trans|transposed?)\b|\b(causal|mode)$", False),
    (r"\beps(ilon)?\b", 1e-5),
    (r"\b(scale|alpha|beta|cap|softcap|temperature)\b", 1.0),
    (r"\b(threads|thread num)\b", 128),
    (r"\bstages?\b", 2),
    (r"\b(sms?|workers|blocks)\b", 132),
    (r"^(stride|dilation|pad|padding)\b|\bgroups?$", 1),
    (r"^kernel\b", 3),
    (r"\b(splits?|top ?k|npt|per thread)\b", 4),
    (r"\b(block|blk|tile|chunk|page|group)\b|^b[cdkstv]$|^(rows|cols)$", 64),
    (r"\bbatch\b|^b$", 2),
    (r"\bdim\b|^d[kv]?$|^d (head|state)$", 128),
    (r"\b(heads?|experts)\b|^(h|hq|hkv|e)$", 8),
)
_BY_TYPE: dict[Any, Any] = {bool: False, float: 1.0}


def default_for(name: str, annotation: Any = None, usual: int = USUAL_SIZE) -> Any:
    """`usual` is for a name that says nothing."""
    words = name.lower().replace("_", " ").strip()
    found = next((value for pattern, value in _BY_NAME if re.search(pattern, words)), usual)
    kind = next((kind for kind in (bool, float, int) if str(annotation).startswith((kind.__name__, repr(kind)))), None)
    return found if kind is None or type(found) is kind else _BY_TYPE.get(kind, usual)
