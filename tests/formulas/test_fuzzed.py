"""A seeded slice of the formula fuzzer."""

import runpy

import pytest
import torch

from tests.formulas.fuzz.__main__ import THEMES
from tests.formulas.fuzz.generate import generate
from tests.formulas.fuzz.harness import HEADER, check
from tile_dsl.runtime.precompilation import precompiling


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("seed", [0, 1, 206, 481, 3986, 6280, 50407])
def test_a_fuzzed_formula_means_its_python(seed, device, tmp_path):
    check(generate(seed), tmp_path / f"formula_{seed}.py", device)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("theme", "seed"), [("updates", 13), ("indices", 221), ("indices", 335), ("lists", 2), ("groups", 35)]
)
def test_other_themes_mean_their_python(theme, seed, device, tmp_path):
    check(THEMES[theme](seed), tmp_path / f"{theme}_{seed}.py", device)


@pytest.mark.backends("emulator")
def test_two_readers_that_want_a_vector_in_other_orders_agree(device, tmp_path):
    """Each would ask for a transposed copy of the other's. Its backward pass is scheduled, and nothing is built."""
    case, file = generate(95238), tmp_path / "formula.py"
    file.write_text(HEADER + case.source)
    given = [x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in case.arguments]
    with precompiling((needs := []).append):
        leaves = [x for x in given if torch.is_tensor(x) and x.requires_grad]
        torch.autograd.grad(runpy.run_path(str(file))["formula"](*given).sin().sum(), leaves, create_graph=True)
    assert len(needs) == 2 and all(len(need.compiler.program.launches) < 40 for need in needs)
