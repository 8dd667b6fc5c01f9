"""What the editor shows of each style of kernel."""

import re
from pathlib import Path

from tests.lsp.client import IMPORTS, Buffer, Session
from tests.lsp.samples import MATMUL, filling

ROOT = Path(__file__).parents[2]

FORMULA = """
@tile_dsl.jit
def gather_rows(X, Order):
    M, N = X.shape
    Y = T.empty((M, N), X.dtype)
    for i, j in T.tile_grid(M, N):
        Y[i, j] = 2 * X[Order[i], j]
    return Y
"""


def test_an_eager_kernel_gets_hints_hovers_and_a_lens(edit):
    buffer = edit(MATMUL)
    assert buffer.diagnostics() == []
    assert list(buffer.hints().values()) == [
        "defaults: M=1024 N=1024 K=1024",
        *["global float16[1024, 1024]"] * 3,
        *["shared float16[64, 64], 3 stages, 128-byte swizzle"] * 2,
        "fragment float32[64, 64], 32x4 threads with 2x16 each",
        "x and w: 3 stages (2 asked for), filled by a producer warp",
        *["TMA load, in boxes of 64x64"] * 2,
        "wgmma m64n64k16 on float16, with x from shared memory",
        "each warp gathers its rows in staging; TMA store, in boxes of 16x64",
    ]

    assert "- **wait**: for its result" in buffer.hover("T.gemm") and "```" not in buffer.hover("T.gemm")
    assert buffer.hover("import tile_dsl") is None
    assert re.search(r"registers +\d+ a thread", buffer.hover("def matmul"))
    # The PTX manual's accumulator: four lanes to a row, two elements each; row 8 is lane 0's again.
    fragment = [line.split() for line in buffer.hover("y)").splitlines()]
    assert ["1", "T4:r0", "T4:r1", "T5:r0"] in [row[:4] for row in fragment]
    assert ["8", "T0:r2", "T0:r3", "T1:r2"] in [row[:4] for row in fragment]
    shared = buffer.hover("x = T.alloc_shared")
    assert ["1", "4", "0", "12", "8"] in [line.split()[:5] for line in shared.splitlines()]
    assert Path(re.search(r"\(file://(.*\.svg)\)", shared)[1]).read_text().startswith("<svg")

    (lens,) = buffer.lenses()
    assert buffer.under(lens.range) == "@tile_dsl.jit"
    assert re.fullmatch(r"cuda:sm_90a: \d+ registers, [\d.]+ KiB shared, about [\d.]+ us \(.*\)", lens.command.title)
    name, source = buffer.opened_by(lens.command)
    assert name == "matmul.cu" and "matmul_kernel" in source and "Wgmma" in source
    assert buffer.actions("T.gemm")[-1].title == f"Open matmul.cu ({lens.command.title})"


def test_the_target_is_a_setting_which_a_comment_overrides(edit, session):
    buffer = edit(MATMUL)
    session.configure(target="sm_80")
    assert buffer.hint("T.gemm").startswith("mma.sync m16n8k16")
    assert buffer.hint("T.copy(X") == "cp.async of 16 bytes"
    buffer.replace("@tile_dsl.jit", "# tile-ops: M=256 N=128 K=512 tile=128 --target cuda:sm_86\n@tile_dsl.jit")
    assert buffer.lenses()[0].command.title.startswith("cuda:sm_86")
    assert (buffer.hint("X: "), buffer.hint("Y = ")) == ("global float16[256, 512]", "global float16[256, 128]")
    assert "defaults" not in str(buffer.hints())


def test_a_bad_setting_is_reported_and_changes_nothing(edit, session):
    for settings, named in [
        ({"target": "sm_70"}, "too old"),
        ({"timeLimit": "5"}, "number"),
        ({"tagret": 1}, "tagret"),
    ]:
        session.configure(**settings)
        session.run(session.editor.until(lambda: session.editor.messages))
        assert named in session.editor.messages.pop()
    assert edit(filling(size=8)).hint("T.empty") == "global float32[8]"


def test_a_refusal_is_on_its_expression_with_its_remedy(edit):
    buffer = edit(MATMUL.replace("T.gemm(x, w, y)", "T.gemm(\n                x, w, Y\n            )"))
    ((severity, text, message),) = buffer.problems()
    assert severity == "Error" and "\nRemedy: " in message and "File " not in message
    assert text.split() == ["T.gemm(", "x,", "w,", "Y", ")"] or not hasattr(edit.__code__, "co_positions")
    buffer = edit(MATMUL.replace("tile: int = 64", "tile: int = 1024"), "large.py")
    ((severity, text, message),) = buffer.problems()
    assert severity == "Error" and "T.alloc_" in text and "M=1024" in message
    ((severity, text, message),) = buffer.replace("T.clear(y)", "T.clear(z)").problems()
    assert (severity, message) == ("Error", "NameError: name 'z' is not defined") and text in ("z", "T.clear(z)")


def test_a_refusal_in_another_files_macro_is_at_the_call(edit, tmp_path):
    (tmp_path / "macros.py").write_text(IMPORTS + "@T.macro\ndef nested():\n    with T.Kernel(1):\n        pass\n")
    buffer = edit("from macros import nested\n" + filling(size=8).replace("T.clear(FILL)", "nested()"))
    (diagnostic,) = buffer.diagnostics()
    assert buffer.under(diagnostic.range) == "nested()" and "cannot be nested" in diagnostic.message
    (place,) = (each.location for each in diagnostic.related_information)
    assert (place.uri, place.range.start.line) == ((tmp_path / "macros.py").as_uri(), 4)


def test_remarks_are_hints(edit):
    text = MATMUL.replace("tile: int = 64", "tile: int = 32").replace("T.gemm(x, w, y)", "T.gemm(x, w, y)  # small")
    (remark,) = [each for each in edit(text).problems() if "wgmma" in each[2]]
    assert remark[0] == "Hint" and remark[1].startswith("T.gemm(x, w, y)")
    spilling = edit(
        """
        # tile-ops: --block 1024
        @tile_dsl.kernel
        def powers(X):
            values = T.alloc_local((80,), T.float32)
            for at in T.unroll(80):
                values[at] = X[tile_dsl.thread_id(0) + 1024 * at]
            T.sync_threads()
            for at in T.unroll(80):
                X[tile_dsl.thread_id(0) + 1024 * at] = values[79 - at]
        """,
        "spilling.py",
    )
    ((severity, text, message),) = spilling.problems()
    assert (severity, text) == ("Hint", "powers") and message.startswith("Registers spill")
    assert "bytes spilled" in spilling.lenses()[0].command.title


def test_the_attention_example_takes_its_defaults_from_its_own_call(edit):
    buffer = edit((ROOT / "examples/attention.py").read_text(), raw=True)
    assert buffer.hint("def plain_attention") == "defaults: batch=1 heads=2 length=256 dim=64 causal=False"
    assert buffer.hint("T.Pipelined").startswith("rotated; ") and buffer.hint("T.copy(scores") == "in registers"
    (change,) = buffer.actions("T.gemm")[0].edit.changes[buffer.uri]
    assert change.new_text == "# tile-ops: batch=1 heads=2 length=256 dim=64 causal=False\n"
    assert buffer.lines[change.range.start.line].startswith("@tile_dsl.jit")


def test_a_per_thread_kernel_gets_a_launch_and_tensors(edit):
    buffer = edit(
        """
        @tile_dsl.kernel
        def spread(X, Places, scale):
            row, column = tile_dsl.thread_id(1), tile_dsl.thread_id(0)
            tile = T.alloc_shared((tile_dsl.num_threads(1), tile_dsl.num_threads(0)), X.dtype)
            tile[row, column] = X[Places[row], column] * scale
            T.sync_threads()
            T.atomic_add(X[row, column], tile[0, column])
        """
    )
    defaults = "defaults: scale=1.0 --grid 16 --block 16,16 X=float32[1024,1024] Places=int32[1024]"
    assert buffer.hint("def spread").startswith(defaults)
    assert "--grid 4 --block 8,2" in buffer.write(f"{buffer.text}spread[4, (8, 2)](x, places, 2)").hint("def spread")
    buffer.replace("@tile_dsl", "# tile-ops: 'X=float16[8, 64]', --grid 1 --block=32x4  # as a shell has it\n@tile_dsl")
    assert buffer.hint("T.alloc_shared").startswith("shared float16[4, 32]")


def test_a_formula_shows_its_tiles_and_both_passes(edit):
    buffer = edit(FORMULA.replace("@tile_dsl", "# tile-ops: N=256\n@tile_dsl"))
    assert buffer.hint("def gather").startswith("defaults: X=float16[1024,256] Order=int32[1024]")
    assert buffer.hint("T.empty") == "global float16[1024, 256]"
    assert re.fullmatch(r"Y, in tiles of \d+ by \d+", buffer.hint("Y[i, j] ="))
    assert "**backward saved**: " in buffer.hover("def gather")
    forward, backward, tiles = (lens.command for lens in buffer.lenses())
    assert forward.title.startswith("cuda:sm_90a: ") and backward.title.startswith("backward: ")
    assert buffer.opened_by(backward)[0] == "gather_rows_backward.cu"
    assert "with T.Kernel(" in buffer.opened_by(tiles)[1]
    ((severity, text, message),) = buffer.replace("Order[i], j]", "i, j, j]").problems()
    assert text == "X[i, j, j]" and message.startswith("`X` has 2 axes, but gets 3 indices.\nRemedy: ")
    assert severity == "Warning" and "X=float16[1024,256]" in message  # a made-up tensor may be at fault


def test_kernels_are_found_in_functions_classes_and_branches(edit):
    buffer = edit(
        """
        import functools
        from tile_dsl import autotune, jit as compiled

        class Layer:
            @functools.cache
            def build(self, rows, kind):
                size = rows * 2
                if kind == "wide":
                    @autotune(configs=[{"block": 48}])
                    @compiled(target="cpu")
                    def factory(block=None):
                        @T.prim_func
                        def program(Wide: T.Tensor((size, block), T.int8)):
                            with T.Kernel(1):
                                T.clear(Wide)
                        return program
                else:
                    @T.prim_func
                    def narrow(X: T.Tensor((size,), T.int8)):
                        with T.Kernel(1):
                            T.clear(X)
                raise RuntimeError("the rest is not run")

        import triton_or_another as other

        @other.jit
        def not_ours(X): ...
        """
    )
    assert buffer.hint("def factory") == "defaults: rows=64 kind='wide' block=48"
    assert buffer.hint("Wide: ") == "global int8[128, 48]"
    ((severity, text, message),) = buffer.problems()
    assert (severity, text) == ("Hint", "narrow") and "branch" in message


def test_a_file_for_tilelang_is_read_as_ours(edit):
    text = filling(size=8, decorator='@tl.jit(target="llvm")')
    assert edit(f"import tilelang as tl\nfrom tilelang import language as T\n{text}", raw=True).hint("T.empty")


def test_a_comment_takes_expressions_and_shows_its_mistakes(edit):
    text = filling(size="shape[0] * twice(SIZE)").replace("fill()", "fill(shape, twice)")
    comment = "# tile-ops: shape=fractions.Fraction(3, 2).as_integer_ratio()\n# tile-ops: twice=double SIZE=5"
    buffer = edit(f"SIZE = 1 / 0\ndef double(x): return 2 * x\n{comment}{text}")
    assert buffer.problems() == [] and buffer.hint("T.empty") == "global float32[30]"
    original = buffer.text
    for wrong, severity, said in [
        ("M = 4", "Error", "not NAME=VALUE"),
        ("M=4k", "Error", "not a number"),
        ("M=double()", "Error", "missing 1 required"),
        ("--target hip:gfx942", "Error", "CUDA back end"),
        ("SIEZ=4", "Warning", "no parameter, size or constant"),
    ]:
        ((found, text, message),) = buffer.write(original.replace("SIZE=5", f"SIZE=5 {wrong}")).problems()
        assert (found, text) == (severity, wrong.partition(" = ")[0]) and said in message


def test_a_file_from_windows_with_tabs_and_other_alphabets_has_the_same_places(edit):
    text = IMPORTS + "\f# a line separator \u2028 is no new line\n" + filling(size="größe", before="größe = 8")
    text = text.replace("T.clear(FILL)", '名 = "😀😀"; T.clear(FILL)').replace("float32)", "float32)  # 😀")
    buffer = edit("\ufeff" + text.replace("    ", "\t").replace("\n", "\r\n"), "größe #1.py", raw=True)
    assert buffer.hint("T.empty") == "global float32[8]"
    ((_, underlined, _),) = buffer.replace("T.clear(FILL)", "T.clear(7)").problems()
    assert underlined == ("T.clear(7)" if hasattr(edit.__code__, "co_positions") else '名 = "😀😀"; T.clear(7)')
    assert buffer.replace("import tile_dsl\r", "import tile_dsl $\r").problems()[0][1] == "$"


def test_an_editor_that_refreshes_is_answered_at_once_and_told_of_news(tmp_path):
    session = Session(refreshes=True, encoding="utf-8", timeLimit=60)
    editor, buffer = session.editor, Buffer(session, tmp_path / "kernels.py")
    buffer.write(IMPORTS + filling(size=8).replace("float32)", "float32)  # é"))
    session.run(editor.hinted(buffer.uri, "float32[8]"))
    (before,) = session.run(editor.hints(buffer.uri))
    assert before.position.character == len(buffer.lines[before.position.line].encode())

    buffer.replace("    pass", "    import time\n    time.sleep(50)")
    (moved,) = session.run(editor.hints(buffer.uri))
    assert (moved.label, moved.position.line) == (before.label, before.position.line + 1)
    session.finish()
    assert editor._server.returncode == 0
