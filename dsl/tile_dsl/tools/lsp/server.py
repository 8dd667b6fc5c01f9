"""The protocol's messages, and the start of the server."""

from __future__ import annotations

import asyncio
import gc
import os
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from tile_dsl.backends.cache import disable_cache
from tile_dsl.ir.errors import TileError
from tile_dsl.tools.lsp.documents import Document
from tile_dsl.tools.lsp.settings import SECTION, Settings, read_settings
from tile_dsl.tools.lsp.source import Source
from tile_dsl.tools.lsp.views import OPEN_COMMAND, Files, View

_PAUSE = 0.15  # seconds without a keystroke, after which a file is looked at
_REMINDER = 0.25  # seconds
_WORKERS = 4


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, since pygls counts lines otherwise than editors do when it applies a part.
        super().__init__(SECTION, version("tile-ops"), types.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self.settings: Settings = read_settings(None)
        self.files, self.slots = Files(), asyncio.Semaphore(_WORKERS)
        self._reminder: asyncio.TimerHandle | None = None

    def configure(self, sent: Any) -> None:
        try:
            self.settings = read_settings(sent)
        except TileError as error:
            message = f"{SECTION} keeps its earlier settings. {error}"
            self.window_show_message(types.ShowMessageParams(types.MessageType.Error, message))

    def view(self, document: Document) -> View:
        return View(document, self.workspace.position_codec)

    def can_refresh(self, feature: str) -> bool:
        return bool(getattr(getattr(self.client_capabilities.workspace, feature, None), "refresh_support", False))

    async def current_view(self, uri: str, waits: bool) -> View | None:
        """An editor that cannot be told to ask again is answered once the workers have finished."""
        if waits and uri in self.documents:
            await self.documents[uri].settled()
        return self.view(self.documents[uri]) if uri in self.documents else None

    def show(self, document: Document) -> None:
        diagnostics = self.view(document).diagnostics()
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(document.uri, diagnostics, document.version)
        )
        if self.can_refresh("inlay_hint"):
            self.workspace_inlay_hint_refresh(None)
            # If Neovim redraws for the diagnostics before the new hints arrive, it goes on showing the old ones.
            if self._reminder:
                self._reminder.cancel()
            self._reminder = asyncio.get_running_loop().call_later(_REMINDER, self.workspace_inlay_hint_refresh, None)
        if self.can_refresh("code_lens"):
            self.workspace_code_lens_refresh(None)

    async def open_in_editor(self, uri: str) -> None:
        """Helix does this without saying that it can, so it is tried on any editor."""
        with suppress(JsonRpcException):
            if (await self.window_show_document_async(types.ShowDocumentParams(uri, take_focus=True))).success:
                return
        self.window_show_message(types.ShowMessageParams(types.MessageType.Info, f"The source is {to_fs_path(uri)}"))

    def read(self, uri: str, delay: float) -> None:
        held = self.workspace.get_text_document(uri)
        document = self.documents.setdefault(uri, Document(uri, self.show, self.slots))
        path = to_fs_path(uri) or ""
        document.edit(
            Source(path if os.path.basename(path) else os.path.abspath("untitled.py"), held.source), held.version or 0
        )
        document.analyse(self.settings, delay)

    def analyse_all(self) -> None:
        for document in self.documents.values():
            document.analyse(self.settings)


def _initialize(ls: Server, params: types.InitializeParams) -> None:
    ls.configure(params.initialization_options)


def _shut_down(ls: Server, params: None) -> None:
    """Some editors then kill the server."""
    ls.files.delete()


def _configure(ls: Server, params: types.DidChangeConfigurationParams) -> None:
    if params.settings:  # some editors send nothing, to say that something has changed
        ls.configure(params.settings)
        ls.analyse_all()


def _open(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    ls.read(params.text_document.uri, 0)


def _change(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.read(params.text_document.uri, _PAUSE)


def _save(ls: Server, params: types.DidSaveTextDocumentParams) -> None:
    """The other files may import this one."""
    for document in (each for uri, each in ls.documents.items() if uri != params.text_document.uri):
        document.analyse(ls.settings)


def _close(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    if document := ls.documents.pop(params.text_document.uri, None):
        document.stop()
        ls.text_document_publish_diagnostics(types.PublishDiagnosticsParams(document.uri, []))


async def _hints(ls: Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    view = await ls.current_view(params.text_document.uri, waits=not ls.can_refresh("inlay_hint"))
    return view.hints(params.range) if view else []


async def _lenses(ls: Server, params: types.CodeLensParams) -> list[types.CodeLens]:
    uri = params.text_document.uri
    is_edited = uri in ls.documents and ls.documents[uri].edits > 1  # from then on, Neovim 0.12 ignores a refresh
    view = await ls.current_view(uri, waits=is_edited or not ls.can_refresh("code_lens"))
    return view.lenses() if view else []


async def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    view = await ls.current_view(params.text_document.uri, waits=False)
    return view.hover(params.position, ls.files) if view else None


async def _actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    view = await ls.current_view(params.text_document.uri, waits=False)
    return view.actions(params.range.start.line) if view else []


async def _open_source(ls: Server, uri: str, key: str, file_name: str) -> str | None:
    """Returns where the source is."""
    view = await ls.current_view(uri, waits=False)
    for _, _, listing, command in view.listings() if view else ():
        if command.arguments == [uri, key, file_name]:
            written = ls.files.uri_of(file_name, listing.text)
            await ls.open_in_editor(written)
            return written
    return None


_FEATURES: dict[str, Any] = {
    types.INITIALIZE: _initialize,
    types.SHUTDOWN: _shut_down,
    types.WORKSPACE_DID_CHANGE_CONFIGURATION: _configure,
    types.TEXT_DOCUMENT_DID_OPEN: _open,
    types.TEXT_DOCUMENT_DID_CHANGE: _change,
    types.TEXT_DOCUMENT_DID_SAVE: _save,
    types.TEXT_DOCUMENT_DID_CLOSE: _close,
    types.TEXT_DOCUMENT_INLAY_HINT: _hints,
    types.TEXT_DOCUMENT_CODE_LENS: _lenses,
    types.TEXT_DOCUMENT_HOVER: _hover,
    types.TEXT_DOCUMENT_CODE_ACTION: _actions,
}


def serve() -> int:
    """Until the editor ends it, or closes its input."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a context would not survive a fork, and would take a GPU's memory
    os.environ.pop("TILE_DUMP_IR", None)
    disable_cache()  # what is built while typing would only push out the kernels that are in use
    server = Server()
    for method, handler in _FEATURES.items():
        server.feature(method)(handler)
    server.command(OPEN_COMMAND)(_open_source)
    # The protocol gets streams of its own, which nothing else can print to or read from, and which no worker holds.
    streams = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
    os.register_at_fork(after_in_child=lambda: [os.dup2(0, stream) for stream in streams])
    gc.freeze()  # or a worker's collections would copy all of the server's pages
    server.start_io(os.fdopen(streams[0], "rb"), os.fdopen(streams[1], "wb"))
    return 0
