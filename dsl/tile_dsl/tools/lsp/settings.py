"""What a user can set in the editor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tile_dsl.ir.errors import TileError
from tile_dsl.tools.subject import cuda_target

SECTION = "tile-ops"


@dataclass(frozen=True)
class Settings:
    """`target` is as TILE_TARGET would be. The limits are for one kernel, in seconds and in MiB."""

    target: str
    time_limit: float
    memory_limit: float

    @property
    def build_limit(self) -> float:
        """A build runs none of the user's code, and a formula's backward pass may be a dozen kernels."""
        return 6 * self.time_limit


def read_settings(sent: Any) -> Settings:
    """Editors differ in whether they put the settings under the server's name."""
    sent = sent.get(SECTION, sent) if isinstance(sent, dict) else sent
    sent = {key: value for key, value in sent.items() if value not in (None, "")} if isinstance(sent, dict) else {}
    limits = {"timeLimit": 20, "memoryLimit": 2048}
    for key in sorted(sent.keys() - {"target", *limits}):
        raise TileError(f"There is no setting `{key}`.", remedy="Choose from target, timeLimit and memoryLimit.")
    for key in limits.keys() & sent.keys():
        if type(sent[key]) not in (int, float) or not 0 < sent[key] <= 1e6:
            raise TileError(f"`{key}` is {sent[key]!r}.", remedy=f"Give a positive number, such as {limits[key]}.")
    kind = "auto" if str(sent.get("target")).startswith("auto:") else "cuda"
    target = f"{kind}:{cuda_target(sent.get('target'), None).architecture}"
    return Settings(target, *(sent.get(key, usual) for key, usual in limits.items()))
