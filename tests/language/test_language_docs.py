"""The language's manual is complete."""

import re

import tile_dsl.language as T
from tests.pages import DOCS
from tile_dsl.frontend import limits


def test_every_name_and_limit_is_documented():
    text = (DOCS / "language.md").read_text()
    others = "".join((DOCS / name).read_text() for name in ("warp_specialization.md", "formulas.md"))
    mentioned = set(re.findall(r"\bT\.(\w+)", text + others))
    assert mentioned <= set(T.__all__)
    assert [name for name in T.__all__ if name not in mentioned and not isinstance(getattr(T, name), T.dtype)] == []
    stated = re.findall(r"\d[\d,]*", text.partition("## Limits")[2].partition("A GPU adds")[0])
    values = [value for name, value in vars(limits).items() if name.isupper() and name != "INLINE_NODES"]
    assert sorted(f"{value:,}" for value in values) == sorted(stated)
