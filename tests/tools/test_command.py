import json
import re
import runpy
import shlex
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from tile_dsl.tools.command import main

ROOT = Path(__file__).parents[2]
KERNELS = Path(__file__).with_name("inspected_kernels.py")
GUIDE = (ROOT / "docs" / "tools.md").read_text()


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has `kernels.py`, and gives its status and what it printed."""
    (tmp_path / "kernels.py").write_text(KERNELS.read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "kernels", raising=False)  # transformers imports a package of that name

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        printed = capsys.readouterr()
        sys.modules.pop("kernels", None)
        return status, (printed.err if status else printed.out).replace(f"{tmp_path}/", "")

    return run


@pytest.mark.parametrize(
    "line, shown",
    [
        ("explain kernels.py column_read width=34", "2-way on tile at line 65"),
        ("explain kernels:column_read --target sm_86 width=32", "program on cuda:sm_86"),
        ("explain kernels.py:double 'X=float32[3, 1000]'", "2x3 blocks"),
        ("explain kernels.py strided X=float16[32] stride=8 dtype=torch.float16 --grid 1 --block 32", "4-way on tile"),
    ],
)
def test_a_kernel_is_named_by_file_or_module(run, line, shown):
    status, printed = run(line)
    assert status == 0 and shown in printed


def test_a_file_from_windows_in_a_package_is_read_as_a_clean_one(run, tmp_path):
    package = tmp_path / "my work" / "saved_on_windows"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("WIDTH = 34\n")
    text = f"{KERNELS.read_text()}\nfrom . import WIDTH\nprogram = column_read(WIDTH)  # größer\n"
    (package / "kernels.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    saved = run("explain 'my work/saved_on_windows/kernels.py' program")[1]
    assert saved.replace("my work/saved_on_windows/", "") == run("explain kernels.py column_read width=34")[1]


def test_pictures_and_traces_are_written(run, tmp_path):
    assert run("plot-layout kernels.py matmul M=64 N=64 K=64 --buffer y --region :4,:") == (0, "layouts/y.svg\n")
    assert (tmp_path / "layouts" / "y.svg").read_text().count(">r") == 4 * 64
    status, printed = run(
        "timeline kernels.py two_launches rows=32 --target emulator --sampled-blocks 100 --most-spans 32"
    )
    assert status == 0 and "not measured" in printed
    assert json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]


def test_bad_command_lines_get_a_clear_message(run, tmp_path):
    (tmp_path / "broken.py").write_text("def kernel(:\n")
    (tmp_path / "needy.py").write_text("import no_such_package\n")
    (tmp_path / "script.py").write_text("raise SystemExit\n")
    (tmp_path / "sized.py").write_text("def factory(size):\n    return size // 2\n")
    lines = [
        "explain missing.py matmul",
        "explain missing.module matmul",
        "explain kernels.py",
        "explain kernels.py prodcut",
        "explain kernels.py matmul M 64",
        "explain kernels.py matmul M=64 M=32",
        "explain kernels.py matmul M=4k",
        "explain kernels.py matmul M=64 N=64",
        "explain kernels.py matmul X=half16[3]",
        "explain kernels.py column_read width=32 X=3",
        "explain kernels.py column_read width=32 --target sm_75",
        "explain kernels.py strided --grid 4",
        "explain kernels.py double --block 32",
        "explain needy.py kernel",
        "explain script.py kernel",
        "explain sized.py factory size=big",
        "plot-layout kernels.py column_read width=32 -o kernels.py",
        "plot-layout kernels.py double",
        "timeline kernels.py double -o kernels.py",
    ]
    results = [(line, *run(line)) for line in lines]
    assert {status for _, status, _ in results} == {1}
    assert_expected_inline(
        "".join(f"$ {line}\n{printed}" for line, _, printed in results),
        """\
$ explain missing.py matmul
tile-ops: There is no file missing.py.
Remedy: Name a Python file, or a module, and then the kernel.
$ explain missing.module matmul
tile-ops: There is no module or file missing.module.
Remedy: Check its name, and this folder.
$ explain kernels.py
tile-ops: kernels.py has 4 kernels at its top level.
Remedy: Name one of matmul, two_launches, strided, double.
$ explain kernels.py prodcut
tile-ops: kernels.py has no `prodcut`.
Remedy: Name one of matmul, two_launches, strided, double.
$ explain kernels.py matmul M 64
tile-ops: 'M' is not NAME=VALUE.
Remedy: Write such as M=4096, with no spaces.
$ explain kernels.py matmul M=64 M=32
tile-ops: `M` is given twice.
Remedy: Leave one out.
$ explain kernels.py matmul M=4k
tile-ops: `M` is '4k', which is not a number.
Remedy: Write it out in digits.
$ explain kernels.py matmul M=64 N=64
tile-ops: Nothing gives the T.const `K` a value.
  File "kernels.py", line 13
    with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=threads) as (col, row):
         ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
Remedy: Write a bare `K` in the shape or strides of a tensor parameter, or pass `K=` to `compile`.
$ explain kernels.py matmul X=half16[3]
tile-ops: 'half16[3]' does not describe a tensor.
Remedy: Write such as X=float16[8,64].
$ explain kernels.py column_read width=32 X=3
tile-ops: `X` must be a tensor, not 3.
  File "kernels.py", line 61
    def program(X: T.Tensor((32, width), T.float32), Y: T.Tensor((32,), T.float32)):
                ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
Remedy: Pass one, or leave it out. On the command line, write X=float32[...].
$ explain kernels.py column_read width=32 --target sm_75
tile-ops: sm_75 is too old: the CUDA back end needs sm_80 or later
Remedy: use a newer GPU, or CPU tensors
$ explain kernels.py strided --grid 4
tile-ops: `strided` needs a grid and a block.
Remedy: Pass `strided[grid, block]`; on the command line, add --grid and --block.
$ explain kernels.py double --block 32
tile-ops: --grid and --block are for a @tile_dsl.kernel.
Remedy: Leave them out.
$ explain needy.py kernel
tile-ops: ModuleNotFoundError: No module named 'no_such_package'
  File "needy.py", line 1
    import no_such_package
    ^^^^^^^^^^^^^^^^^^^^^^
$ explain script.py kernel
tile-ops: script.py exits when it is imported.
Remedy: Put what it runs under `if __name__ == "__main__":`.
$ explain sized.py factory size=big
tile-ops: TypeError: unsupported operand type(s) for //: 'str' and 'int'
  File "sized.py", line 2
    return size // 2
    ^^^^^^^^^^^^^^^^
$ plot-layout kernels.py column_read width=32 -o kernels.py
tile-ops: kernels.py: File exists.
$ plot-layout kernels.py double
tile-ops: `double` uses no fragment and no shared tile.
Remedy: `explain` shows its accesses.
$ timeline kernels.py double -o kernels.py
tile-ops: The trace cannot go to kernels.py.
Remedy: Name a .json file in a folder that exists.
""",
    )
    assert 'File "broken.py", line 1' in run("explain broken.py kernel")[1]


@pytest.mark.parametrize(
    "line, named",
    [
        ("", "COMMAND"),
        ("explian kernels.py", "explian"),
        ("cache wipe", "wipe"),
        ("doctor now", "now"),
        ("explain kernels.py matmul --M 64", "--M"),
        ("explain kernels.py strided --grid many", "one to three sizes"),
        ("plot-layout kernels.py matmul --region 3", "rows and columns"),
    ],
)
def test_a_line_that_cannot_be_read_shows_the_usage(run, line, named):
    status, printed = run(line)
    assert status == 2 and printed.startswith("usage: tile-ops") and named in printed.splitlines()[-1]


def test_the_script_and_the_module_are_this_command(monkeypatch, capsys):
    declared = re.search(r'\[project.scripts\]\ntile-ops = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert EntryPoint("tile-ops", declared, "console_scripts").load() is main
    monkeypatch.setattr(sys, "argv", ["tile_dsl.tools", "cache"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("tile_dsl.tools", run_name="__main__")
    assert " files, in " in capsys.readouterr().out


def test_the_guide_shows_what_explain_prints(run, monkeypatch):
    line, shown = re.search(r"```console\n\$ tile-ops (explain .*?)\n(.*?)```", GUIDE, re.DOTALL).groups()
    monkeypatch.chdir(ROOT)
    printed = run(f"{line} --target cuda:sm_90a")[1]
    # Figures follow ptxas's version and the GPU.
    shown, printed = (re.sub(r" *\d[\d.]*", "#", text).splitlines() for text in (shown, printed))
    assert [text for text in shown if text not in printed and text.strip() != "..."] == []


def test_explain_prints_json_for_other_tools(run, tmp_path):
    (tmp_path / "kernels.py").write_text(f"{KERNELS.read_text()}\nprint('not JSON')\n")
    status, printed = run("explain kernels.py two_launches rows=32 --target sm_80 --json")
    found = json.loads(printed)
    (program,) = found["programs"]
    assert (status, found["version"], found["target"]) == (0, 1, "cuda:sm_80")
    assert program["tensors"][0]["shape"] == ["rows", 128] and "two_launches_kernel_1" in program["source"]
    first, second = program["launches"]
    assert first["estimate"]["blocks"] == 8 and first["registers"] > 0 and second["threads"] == 32
    assert first["buffers"][0]["layout"] == "4x32 threads with 1x4 each"
    shuffles = next(note["location"] for note in first["notes"] if note["text"].startswith("shuffles"))
    assert (shuffles["line"], shuffles["caller"]["line"]) == (28, 42)
    fields = set(re.findall(r'"(\w+)": ', printed))
    assert [name for name in fields if f"`{name}`" not in GUIDE.partition("### As JSON")[2]] == []


def test_a_refusal_is_json_too(run, capsys):
    assert main(["explain", "kernels.py", "matmul", "M=64", "N=64", "--json"]) == 1
    sys.modules.pop("kernels")
    error = json.loads(capsys.readouterr().out)["error"]
    assert "`K`" in error["message"] and "K=" in error["remedy"] and error["location"]["line"] == 13
