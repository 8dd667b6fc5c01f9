"""What TileLang offers its users for getting along with its versions."""

from __future__ import annotations

import re
from typing import Any

import typing_extensions


def build_date(version_str: str | None = None) -> int | None:
    """The date in a nightly build's version. Ours has none."""
    found = re.search(r"\.d(\d{8})\.", version_str or "")
    return int(found[1]) if found else None


def deprecated(method_name: str, new_method_name: str, phaseout_version: str | None = None) -> Any:
    """A decorator that makes each call warn."""
    end = f", before {phaseout_version} removes it" if phaseout_version else ""
    return typing_extensions.deprecated(f"{method_name} is deprecated: use {new_method_name}{end}.")
