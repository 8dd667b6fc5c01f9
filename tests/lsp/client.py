"""The real server, driven by pygls's client."""

import asyncio
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

from lsprotocol import types

from bench.editor import Editor

IMPORTS = "import tile_dsl\nimport tile_dsl.language as T\n"


class Buffer:
    """A file that is open in the editor, and not on disk. Each method waits for the server's answer."""

    def __init__(self, session, path):
        self.session, self.editor, self.uri = session, session.editor, path.as_uri()
        self.id = types.TextDocumentIdentifier(self.uri)

    def write(self, text):
        self.text, self.lines = text, re.split(r"\r\n|\n", text)
        self.editor.write(self.uri, text)
        return self

    def replace(self, old, new):
        assert old in self.text
        return self.write(self.text.replace(old, new))

    def hints(self):
        """By the text of their lines, at whose ends they must be."""
        found = {}
        for hint in self.session.run(self.editor.hints(self.uri)):
            line = self.lines[hint.position.line]
            assert hint.position.character == len(line.encode("utf-16-le")) // 2
            found[line.strip()] = "; ".join(filter(None, [found.get(line.strip()), hint.label]))
        return found

    def hint(self, text):
        (found,) = [label for line, label in self.hints().items() if text in line]
        return found

    def diagnostics(self):
        self.hints()
        return list(self.session.run(self.editor.diagnosed(self.uri)))

    def problems(self):
        """The severity, the underlined text and the message of each."""
        return [(each.severity.name, self.under(each.range), each.message) for each in self.diagnostics()]

    def under(self, span):
        lines = [line.encode("utf-16-le") for line in self.lines[span.start.line : span.end.line + 1]]
        lines[-1] = lines[-1][: 2 * span.end.character]
        lines[0] = lines[0][2 * span.start.character :]
        return "\n".join(line.decode("utf-16-le") for line in lines)

    def position(self, text):
        self.hints()
        number = next(number for number, line in enumerate(self.lines) if text in line)
        return types.Position(number, len(self.lines[number].partition(text)[0].encode("utf-16-le")) // 2)

    def hover(self, text):
        found = self.session.run(self.editor.text_document_hover_async(types.HoverParams(self.id, self.position(text))))
        return found and found.contents.value

    def lenses(self):
        return list(self.session.run(self.editor.text_document_code_lens_async(types.CodeLensParams(self.id))))

    def actions(self, text):
        where = self.position(text)
        params = types.CodeActionParams(self.id, types.Range(where, where), types.CodeActionContext([]))
        return list(self.session.run(self.editor.text_document_code_action_async(params)))

    def opened_by(self, command):
        """The name and the text of the file that the editor is then asked to show."""
        self.editor.opened.clear()
        params = types.ExecuteCommandParams(command.command, command.arguments)
        self.session.run(self.editor.workspace_execute_command_async(params))
        self.session.run(self.editor.until(lambda: self.editor.opened))
        path = Path(unquote(urlparse(self.editor.opened[0]).path))
        return path.name, path.read_text()


class Session:
    def __init__(self, **options):
        self.loop, self.editor = asyncio.new_event_loop(), Editor()
        self.run(self.editor.start(**options))

    def run(self, coroutine):
        return self.loop.run_until_complete(coroutine)

    def configure(self, **settings):
        self.editor.workspace_did_change_configuration(types.DidChangeConfigurationParams({"tile-ops": settings}))

    def finish(self):
        self.run(self.editor.finish())
        self.loop.close()
