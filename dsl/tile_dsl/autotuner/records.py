"""Choices kept on disk: one small JSON file for each, in a folder for each kind of device.

A file is named by a digest of all that the choice depends on, so an edit can only make it unused. It is written aside
and renamed into place, so processes need no lock, and folders are merged by copying.
"""

from __future__ import annotations

import json
import os
import re
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tile_dsl.autotuner.describing import described
from tile_dsl.autotuner.results import Config
from tile_dsl.backends.cache import cache_directory, is_cache_enabled
from tile_dsl.frontend.source import refuse
from tile_dsl.library.fingerprints import digest

VERSION = 1

_added: list[Path] = []


class RecordWarning(UserWarning):
    """A record could not be read or written. Tuning goes on without it."""


def add_records(folder: str | os.PathLike[str]) -> None:
    """Also looks for records in `folder`, such as one that ships with a package. It is never written."""
    path = Path(folder).expanduser().absolute()
    if not path.is_dir():
        raise refuse(f"{path} is not a folder.", "Pass one that was TILE_TUNING_DIR while the kernels were tuned.")
    if path not in _added:
        _added.append(path)


def own_folder() -> Path:
    return Path(os.environ.get("TILE_TUNING_DIR") or cache_directory() / "tuning").expanduser()


@dataclass(frozen=True)
class Record:
    """`config` is as `described`, and `program` a digest of the winner's. Times are in milliseconds."""

    config: Config
    latency: float
    ref_latency: float | None = None
    program: str = ""

    def position_in(self, configs: Sequence[Config]) -> int | None:
        """A record only ever picks among the caller's own configurations. In JSON 1, 1.0 and true differ."""
        texts = [_canonical(described(config)) for config in configs]
        return texts.index(_canonical(self.config)) if _canonical(self.config) in texts else None


class Slot:
    """Where the record for one problem belongs. `problem` is also written out for readers; `source` is not."""

    def __init__(self, name: str, device: str, problem: Any, source: Any) -> None:
        self._heading = {"version": VERSION, "name": name, "card": device, "problem": described(problem)}
        self.key = digest(_canonical([name, device, described(problem), described(source)]), 24)
        self._path = Path(_slug(device), f"{_slug(name)}-{self.key}.json")

    def read(self) -> list[Record]:
        """The user's own record first, and then those that were added."""
        folders = [own_folder(), *_added] if is_cache_enabled() else []
        return [record for folder in folders if (record := self._read(folder / self._path))]

    def _read(self, path: Path) -> Record | None:
        try:
            stored = json.loads(path.read_bytes())
            if _is_newer(stored):
                problem = f"has format version {stored['version']}, and this tile_dsl reads {VERSION}: upgrade it"
            else:
                record = Record(stored["config"], stored["latency"], stored["ref_latency"], stored["program"])
                kinds = map(isinstance, asdict(record).values(), (dict, int | float, int | float | None, str))
                if all(kinds) and (stored["version"], stored["key"]) == (VERSION, self.key):
                    return record
                problem = "is damaged: tune again, or delete it"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except (ValueError, KeyError, TypeError):
            problem = "is damaged: tune again, or delete it"
        warnings.warn(f"The tuning record {path} is ignored. It {problem}.", RecordWarning, stacklevel=1)
        return None

    def write(self, record: Record) -> None:
        if not is_cache_enabled():
            return
        path = own_folder() / self._path
        with suppress(OSError, ValueError):
            if _is_newer(json.loads(path.read_bytes())):
                return
        aside = path.with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_text(json.dumps({**self._heading, "key": self.key, **asdict(record)}, indent=1) + "\n")
            aside.replace(path)
        except OSError as error:
            with suppress(OSError):
                aside.unlink()
            message = f"The tuning record {path} cannot be written: {error.strerror}. Set TILE_TUNING_DIR."
            warnings.warn(message, RecordWarning, stacklevel=1)


def _is_newer(stored: Any) -> bool:
    return isinstance(stored, dict) and isinstance(stored.get("version"), int) and stored["version"] > VERSION


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:80] or "unnamed"
