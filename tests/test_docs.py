"""The code in the README and the manual runs as a reader's script would."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._triton import has_triton

from tests.pages import examples, run_page, write_page


@pytest.mark.backends("cpu", "cuda")
def test_the_tutorial_runs(device, tmp_path, monkeypatch):
    monkeypatch.delenv("TILE_TARGET")
    if device == "cpu":
        has_triton()  # torch remembers the first answer
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # Inductor is slow to start
    assert run_page("tutorial.md", tmp_path)["w"].grad.device.type == device


def test_the_readme_runs(tmp_path, capsys):
    names = run_page("../README.md", tmp_path)
    torch.testing.assert_close(names["y"], torch.relu(names["x"] @ names["w"]))
    assert names["w"].grad.shape == names["w"].shape
    printed = capsys.readouterr().out
    assert "def relu_matmul_backward" in printed and "Replaced: 2" in printed


def test_the_porting_guide_runs(tmp_path):
    assert "row_softmax" in run_page("porting.md", tmp_path)


@pytest.mark.parametrize(
    "page, least",
    [
        ("formulas.md", 1),
        ("language.md", 1),
        ("warp_specialization.md", 1),
        ("quantization.md", 4),
        ("experts.md", 1),
    ],
)
def test_the_examples_that_check_themselves_pass(page, least, tmp_path):
    blocks = examples(page)
    assert len(blocks) >= least and all("assert" in block for block in blocks)
    run_page(page, tmp_path)


def test_the_examples_of_operators_pass(tmp_path):
    """In a process of their own: they check their names in `torch.ops.tile`, which another test's kernel may hold."""
    subprocess.run([sys.executable, write_page("operators.md", tmp_path)], check=True)


def test_the_example_of_matmuls_runs(tmp_path):
    names = run_page("ops.md", tmp_path)
    torch.testing.assert_close(names["y"], names["x"] @ names["weight"].T, atol=1e-3, rtol=1e-3)


def test_the_example_of_attention_appends_to_its_cache(tmp_path):
    names = run_page("attention.md", tmp_path)
    assert torch.equal(names["k_cache"][1, 900], names["k"][1, 0])


def test_the_architecture_names_only_files_that_exist():
    root = Path(__file__).parents[1]
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (root / "docs/architecture.md").read_text())
    folders = "", "dsl/tile_dsl", "dsl/tile_dsl/backends/cuda", "dsl/tile_dsl/backends/cpu", "tile_ops"
    bases = [root / folder for folder in folders]
    assert len(paths) > 50 and [path for path in paths if not any((base / path).exists() for base in bases)] == []
