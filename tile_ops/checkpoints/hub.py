"""Finds a model's folder, on this machine or on the Hugging Face hub."""

from __future__ import annotations

import glob
import os
import re
from typing import Any

from tile_dsl import TileError
from tile_ops.checkpoints.files import checked_folder, listed_shards

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = ["config.json", "generation_config.json", "quant*_config.json", "*.safetensors.index.json"]


class Source:
    """A hub gives the settings first, so that a model that is refused costs no long download."""

    def __init__(self, path: Any, revision: str | None) -> None:
        if not isinstance(revision, (str, type(None))):
            raise TileError(f"`revision` is a {type(revision).__name__}", remedy="pass a branch, a tag or a commit")
        self.id = path if isinstance(path, str) and _ID.fullmatch(path) and not os.path.lexists(path) else None
        self.folder = checked_folder(self._download(revision, _SETTINGS) if self.id else path)
        if revision is not None and not self.id:
            raise TileError(f"`revision` is given, but `{path}` is a local folder", remedy="leave it out")

    def fetch_tensors(self) -> None:
        """Of the commit that gave the settings, which names their folder. Repositories often hold a second copy."""
        if self.id:
            shards = listed_shards(self.folder)
            patterns = ["model.safetensors", *map(glob.escape, shards)] if shards else ["*.safetensors"]
            self._download(self.folder.name, patterns)
            if not any(self.folder.glob("*.safetensors")):
                remedy = "use a copy of the model that has them; pickles are never downloaded"
                raise TileError(f"`{self.id}` on the hub holds no safetensors file", remedy=remedy)

    def _download(self, revision: str | None, patterns: list[str]) -> Any:
        import huggingface_hub

        try:
            return huggingface_hub.snapshot_download(
                str(self.id),
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*", "adapter_model*"],
                local_files_only=huggingface_hub.is_offline_mode(),  # or its 1.x releases ask for a commit's files
            )
        except Exception as error:  # its own, and those of whichever HTTP client this release uses
            wanted = "it" if revision is None else f"its `revision` {revision!r}"
            message = f"`path` is {self.id!r}, which is not a folder, and the hub did not give {wanted}: {error}"
            remedy = "check the name and the connection; for a private or gated model, run `hf auth login`"
            raise TileError(message, remedy=remedy) from error
