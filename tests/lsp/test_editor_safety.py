"""Opening a file runs no script, and whatever goes wrong costs one answer."""

import socket

import pytest
from lsprotocol import types

from tests.lsp.samples import filling

SCRIPT = """
import sys
import torch
import a_package_that_is_not_installed

SIZE = 8
SIZES = {"a": 1}
SIZES["b"] = 2
for power in (2, 3):
    SIZES.update({power: 2**power})
    sys.exit("a call in a loop")
try:
    import another_that_is_not
    EXTRA = 100
except ImportError:
    EXTRA = 0
x = torch.randn(3, 1 << 40, device="cuda")
FILL = sys.exit("a global that only has the name of the kernel's variable")
assert sys.exit("an assertion")

def run_now(function):
    sys.exit("a decorator")

@run_now
KERNEL
SIZE = sys.exit("a later value")
fill()
if __name__ == "__main__":
    SIZES["b"] = sys.exit("the main block")
"""


def test_only_what_the_kernel_needs_is_run(edit):
    """Any other statement would leave a name that the kernel reads unset."""
    kernel = filling(size='SIZE + SIZES["b"] + SIZES[3] + EXTRA + len(x) + len(RAN)').strip()
    script = SCRIPT.replace("KERNEL", kernel).replace("sys.exit(", "note(")
    buffer = edit(f"RAN = []\ndef note(what):\n    RAN.append(what)\n    return what\n{script}")
    assert buffer.problems() == [] and buffer.hint("T.empty") == "global float32[21]"


def test_an_imported_file_runs_no_script_either_and_is_read_again_when_saved(edit, session, tmp_path):
    (package := tmp_path / "layers").mkdir()
    (package / "__init__.py").write_text("from .kernels import fill\nfrom .sizes import *\nraise SystemExit\n")
    (package / "sizes.py").write_text("import missing\nBASE = 4\nSIZE = 2 * BASE\nraise SystemExit\n")
    buffer = edit(
        "from layers import SIZE\nfrom . import sizes\n" + filling(size="SIZE + sizes.BASE"), "layers/kernels.py"
    )
    assert buffer.hint("T.empty") == "global float32[12]"
    (package / "sizes.py").write_text("BASE = 5\nSIZE = missing\n")
    saved = types.TextDocumentIdentifier((package / "sizes.py").as_uri())
    session.editor.text_document_did_save(types.DidSaveTextDocumentParams(saved))
    (diagnostic,) = buffer.diagnostics()
    assert "'missing' is not defined" in diagnostic.message
    assert diagnostic.related_information[0].location.uri == saved.uri


def test_a_constant_may_compute_and_read_but_not_change_anything(edit, tmp_path):
    (kept := tmp_path / "kept.txt").write_text("12")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        deeds = {
            f"open({str(kept)!r}, 'w')": "change a file",
            f"pathlib.Path({str(kept)!r}).unlink()": "change a file",
            f"torch.save(1, {str(kept)!r})": "change a file",
            f"subprocess.run(['rm', {str(kept)!r}])": "start or stop a process",
            f"socket.socket().connect({listener.getsockname()})": "use the network",
            "len(fill())": "launch a kernel",
        }
        text = "import pathlib, socket, subprocess, torch\n"
        text += (
            f"def read():\n    print('Content-Length: 1')\n    return int(open({str(kept)!r}).read())\nSIZE = read()\n"
        )
        text += filling() + "".join(f"S{at} = {deed}\n{filling(f'k{at}', f'S{at}')}" for at, deed in enumerate(deeds))
        buffer = edit(text)
        problems = buffer.problems()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert kept.read_text() == "12" and buffer.hint("T.empty") == "global float32[12]"
    for (deed, said), (severity, underlined, message) in zip(deeds.items(), problems, strict=True):
        assert severity == "Warning" and (deed in underlined or underlined in deed) and said in message


def test_a_name_that_only_the_script_sets_can_be_given(edit):
    buffer = edit(filling() + 'if __name__ == "__main__":\n    SIZE = 4\n')
    ((severity, _, message),) = buffer.problems()
    assert severity == "Warning" and "Only the script sets it" in message
    assert buffer.replace("@tile_dsl", "# tile-ops: SIZE=6\n@tile_dsl").hint("T.empty") == "global float32[6]"


def test_a_gpu_is_described_by_the_target(edit, session):
    session.configure(target="cuda:sm_80")
    size = "torch.cuda.get_device_properties(0).multi_processor_count + torch.cuda.get_device_capability()[0]"
    assert edit(f"import torch\nSIZE = {size}\n{filling()}").hint("T.empty") == "global float32[116]"


def test_a_syntax_error_leaves_the_other_answers_in_place(edit):
    buffer = edit(filling(size=8))
    hints = buffer.hints()
    buffer.replace("@tile_dsl", "def unfinished(:\n\n@tile_dsl")
    ((severity, _, message),) = buffer.problems()
    assert severity == "Error" and message.startswith("SyntaxError") and buffer.hints() == hints != {}
    assert buffer.replace("(:\n", "():\0\n").problems()[0][2].startswith("SyntaxError")
    assert buffer.replace("():\0\n", "(): ...\n").problems() == [] and buffer.hints() == hints
    assert buffer.write("import os\ndef not_a_kernel(:\n").problems() == [] and buffer.hints() == {}


def test_a_kernel_that_hangs_crashes_or_fills_the_memory_costs_only_its_own_answer(edit, session):
    session.configure(timeLimit=3, memoryLimit=200)
    helpers = "import ctypes, os, signal, time\ndef endless():\n    while True: time.sleep(0.01)\n"
    helpers += "def deaf():\n    signal.signal(signal.SIGALRM, signal.SIG_IGN)\n    endless()\n"
    faults = {
        "endless()": "stopped after 3 s",
        "deaf()": "stopped after 3 s",
        "ctypes.string_at(0)": "Segmentation fault",
        "os._exit(3)": "exited with 3",
        "bytearray(1 << 28)": "more than 200 MiB",
        "input()": "EOFError",
    }
    buffer = edit(helpers + "".join(filling(f"k{at}", 8, fault) for at, fault in enumerate(faults)) + filling(size=8))
    problems = buffer.problems()
    assert [said for said, (*_, message) in zip(faults.values(), problems, strict=True) if said not in message] == []
    assert "time.sleep" in problems[0][1] and problems[1][1] == "k1"
    assert buffer.hint("T.empty") == "global float32[8]"


def test_only_kernels_that_an_edit_reaches_are_evaluated_again(edit):
    buffer = edit("import os\nSIZE = 8\n" + filling("same", "os.getpid()") + filling(size="SIZE + 0"))
    before = buffer.hint("SAME = ")
    assert buffer.replace("SIZE = 8", "SIZE = 9").hint("FILL = ") == "global float32[9]"
    assert buffer.hint("SAME = ") == before
    assert buffer.replace("import os", "import  os").hint("SAME = ") != before
