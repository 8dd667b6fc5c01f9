"""The `quantization_config` of a model. Tensors may look alike and differ in meaning, so an unknown key is refused."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tile_dsl import TileError
from tile_ops.checkpoints.files import FETCH_AGAIN
from tile_ops.models.quantizing import METHOD, VERSION

_NAMES = ("compression_config", "quantization_config")  # the first, early llm-compressor's, yields to the second
# auto-round may also put these beside `quantization_config`.
_ROTATIONS = ("rotation_config", "spinquant_config")


class Settings(NamedTuple):
    """A JSON object, with its file and the keys that lead to it, for messages."""

    values: dict[str, Any]
    file: Path
    prefix: str = ""

    def check_keys(self, known: Collection[str], ordinary: Mapping[str, Sequence[Any]] | None = None) -> None:
        """Any other key must be unset, or have one of its `ordinary` values."""
        for key, value in self.values.items():
            if value and key not in known and value not in (ordinary or {}).get(key, ()):
                raise self.refusal(key)

    def choice(self, key: str, options: Sequence[Any], default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(option) and value == option for option in options):
            raise unknown(self.file, f"`{self.prefix}{key}`", value, [str(option) for option in options])
        return value

    def section(self, key: str) -> Settings:
        """Empty if the key is unset."""
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.mistake(key, "a JSON object")
        return Settings(values, self.file, f"{self.prefix}{key}.")

    def block(self, key: str) -> tuple[int, int]:
        sizes = self.values.get(key)
        if isinstance(sizes, str):  # as in "128x128"
            sizes = [int(size) if size.isdecimal() else None for size in sizes.split("x")]
        if not isinstance(sizes, list) or len(sizes) != 2 or not all(type(n) is int and n > 0 for n in sizes):
            raise self.mistake(key, "two positive integers")
        return sizes[0], sizes[1]

    def mistake(self, key: str, wanted: str) -> TileError:
        message = f"`{self.prefix}{key}` is {self.values.get(key)!r:.80} in `{self.file}`"
        return TileError(message, remedy=f"it must be {wanted}")

    def refusal(self, key: str) -> TileError:
        setting = f"`{self.prefix}{key}` to {self.values[key]!r:.80}"
        message = f"`{self.file}` sets {setting}, which is not implemented and may change what the weights mean"
        remedy = "use a copy of the model without it; remove the key only if it has no effect when the model runs"
        return TileError(message, remedy=remedy)


def take_settings(config: dict[str, Any], file: Path) -> Settings:
    """Removes them from a model's config, since transformers would hand the model to another package."""
    holders = [holder for holder in (config.get("text_config"), config) if isinstance(holder, dict)]
    for holder, key in ((holder, key) for holder in holders for key in _ROTATIONS if holder.get(key)):
        raise Settings(holder, file).refusal(key)
    found = [each for key in _NAMES for holder in holders if (each := holder.pop(key, None)) is not None]
    settings = found[-1] if found else {}
    if not isinstance(settings, dict):
        raise TileError(f"`quantization_config` in `{file}` is not a JSON object", remedy=FETCH_AGAIN)
    if settings.get("quant_method") == METHOD and settings.get("version") != VERSION:
        message = f"`{file}` is of version {settings.get('version')!r}, and this release reads version {VERSION}"
        raise TileError(message, remedy="load it with the release of tile-ops that wrote it")
    return Settings(settings, file)


def unknown(file: Path, name: str, value: Any, known: Iterable[str]) -> TileError:
    remedy = f"use a copy of the model in which it is {' or '.join(known)}, or quantise the dense one with `accelerate`"
    return TileError(f"`{file}` gives {name} as {value!r:.80}, which cannot be read", remedy=remedy)
