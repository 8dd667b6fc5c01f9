"""One server for all these tests."""

import textwrap

import pytest

from tests.lsp.client import IMPORTS, Buffer, Session


@pytest.fixture(scope="session")
def session():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TILE_TARGET", raising=False)
        session = Session(refreshes=False)
    yield session
    session.finish()


@pytest.fixture
def edit(session, tmp_path):
    """Opens a buffer with our imports and this text; or, if it is `raw`, with just this text."""
    buffers = []

    def edit(text, name="kernels.py", raw=False):
        buffers.append(Buffer(session, tmp_path / name))
        return buffers[-1].write(text if raw else IMPORTS + textwrap.dedent(text))

    yield edit
    for buffer in buffers:
        session.editor.close(buffer.uri)
    session.configure()
    messages, session.editor.messages = session.editor.messages, []
    assert messages == []
