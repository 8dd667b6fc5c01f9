"""Times the language server as an editor meets it: from an edit of the attention example to what is then shown."""

from __future__ import annotations

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.client import LanguageClient

EXAMPLE = Path(__file__).parents[1] / "examples" / "attention.py"
GOALS = {"refusal": 1.0, "refusal gone": 1.0, "hints": 3.0}  # seconds

_PATIENCE = 60


class Editor(LanguageClient):
    """A client of `tile-ops lsp`. It keeps what the server sends unasked."""

    def __init__(self) -> None:
        super().__init__("editor", "1")
        self.diagnostics: dict[str, types.PublishDiagnosticsParams] = {}
        self.messages: list[str] = []
        self.opened: list[str] = []
        self.refreshes = 0
        self._versions: dict[str, int] = {}
        self._news = asyncio.Event()

        @self.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def publish(params: types.PublishDiagnosticsParams) -> None:
            self.diagnostics[params.uri] = params
            self._news.set()

        @self.feature(types.WINDOW_SHOW_MESSAGE)
        def show_message(params: types.ShowMessageParams) -> None:
            self.messages.append(params.message)
            self._news.set()

        @self.feature(types.WINDOW_SHOW_DOCUMENT)
        def show_document(params: types.ShowDocumentParams) -> types.ShowDocumentResult:
            self.opened.append(params.uri)
            self._news.set()
            return types.ShowDocumentResult(True)

        @self.feature(types.WORKSPACE_INLAY_HINT_REFRESH)
        def refresh(params: None) -> None:
            self.refreshes += 1
            self._news.set()

    async def start(self, refreshes: bool, encoding: str = "utf-16", **settings: Any) -> None:
        """Unless it `refreshes` hints when told to, its requests wait for the server's work."""
        await self.start_io(sys.executable, "-m", "tile_dsl.tools", "lsp")
        capabilities = types.ClientCapabilities(
            workspace=types.WorkspaceClientCapabilities(
                inlay_hint=types.InlayHintWorkspaceClientCapabilities(refreshes)
            ),
            window=types.WindowClientCapabilities(show_document=types.ShowDocumentClientCapabilities(True)),
            general=types.GeneralClientCapabilities(position_encodings=[encoding]),
        )
        await self.initialize_async(types.InitializeParams(capabilities, initialization_options=settings))
        self.initialized(types.InitializedParams())

    async def finish(self) -> None:
        await self.shutdown_async(None)
        self.exit(None)
        await self.stop()  # type: ignore[no-untyped-call]

    def write(self, uri: str, text: str) -> None:
        """Opens the buffer with this text, or changes it."""
        version = self._versions[uri] = self._versions.get(uri, 0) + 1
        if version == 1:
            item = types.TextDocumentItem(uri, "python", version, text)
            self.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            changes = [types.TextDocumentContentChangeWholeDocument(text)]
            self.text_document_did_change(
                types.DidChangeTextDocumentParams(types.VersionedTextDocumentIdentifier(version, uri), changes)
            )

    def close(self, uri: str) -> None:
        del self._versions[uri]
        self.text_document_did_close(types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri)))

    async def until(self, has_happened: Callable[[], object]) -> None:
        while not has_happened():
            self._news.clear()
            await asyncio.wait_for(self._news.wait(), _PATIENCE)

    async def diagnosed(self, uri: str) -> Sequence[types.Diagnostic]:
        """The first diagnostics for the latest text."""
        await self.until(lambda: uri in self.diagnostics and self.diagnostics[uri].version == self._versions[uri])
        return self.diagnostics[uri].diagnostics

    async def hints(self, uri: str) -> Sequence[types.InlayHint]:
        everything = types.Range(types.Position(0, 0), types.Position(1 << 20, 0))
        params = types.InlayHintParams(types.TextDocumentIdentifier(uri), everything)
        return await self.text_document_inlay_hint_async(params) or []

    async def hinted(self, uri: str, text: str) -> None:
        """Asks whenever it is told to, until a hint has this text."""
        while True:
            seen = self.refreshes
            if any(text in str(hint.label) for hint in await self.hints(uri)):
                return
            await self.until(lambda seen=seen: self.refreshes > seen)  # type: ignore[misc]


async def measure(rounds: int) -> dict[str, list[float]]:
    """Each round makes a mistake, and mends it with another size, so that nothing can have been remembered."""
    editor, uri, text = Editor(), EXAMPLE.as_uri(), EXAMPLE.read_text()
    seconds: dict[str, list[float]] = {name: [] for name in ("start", "first hints", *GOALS)}

    def note(name: str, since: float) -> None:
        seconds[name].append(time.perf_counter() - since)

    started = time.perf_counter()
    await editor.start(refreshes=True, target="cuda:sm_90a")
    note("start", started)
    editor.write(uri, text)
    await editor.hinted(uri, "wgmma")
    note("first hints", started)
    for length in range(2048, 2048 + 128 * rounds, 128):
        sized = text.replace(
            "@tile_dsl.jit", f"# tile-ops: batch=4 heads=16 length={length} dim=128 causal=True\n@tile_dsl.jit"
        )
        started = time.perf_counter()
        editor.write(uri, sized.replace("T.gemm(weights, v, out", "T.gemm(weights, v, top"))
        if not any(each.severity == types.DiagnosticSeverity.Error for each in await editor.diagnosed(uri)):
            raise RuntimeError("The mistake was not refused.")
        note("refusal", started)
        started = time.perf_counter()
        editor.write(uri, sized)
        if left := await editor.diagnosed(uri):
            raise RuntimeError(f"The mended kernel has a diagnostic: {left[0].message}")
        note("refusal gone", started)
        await editor.hinted(uri, f"[4, 16, {length}, 128]")
        note("hints", started)
    await editor.finish()
    return seconds


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if an edit missed its goal."""
    parser = argparse.ArgumentParser(prog="python -m bench editor", description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="of two edits each")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the JSON")
    options = parser.parse_args(arguments)
    seconds = asyncio.run(measure(max(1, options.rounds)))
    print(f"{'seconds until':<16}{'median':>8}{'worst':>8}{'goal':>8}")
    for name, times in seconds.items():
        print(f"{name:<16}{statistics.median(times):>8.2f}{max(times):>8.2f}{GOALS.get(name, ''):>8}")
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "editor.json").write_text(json.dumps({"seconds": seconds, "goals": GOALS}, indent=2))
    return int(any(max(seconds[name]) > goal for name, goal in GOALS.items()))
