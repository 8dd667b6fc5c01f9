"""A seeded slice of the formula fuzzer."""

import pytest

from tests.formulas.fuzz.__main__ import THEMES
from tests.formulas.fuzz.generate import generate
from tests.formulas.fuzz.harness import check


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("seed", [0, 1, 206, 481, 3986, 6280, 50407])
def test_a_fuzzed_formula_means_its_python(seed, device, tmp_path):
    check(generate(seed), tmp_path / f"formula_{seed}.py", device)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(("theme", "seed"), [("updates", 13), ("indices", 221), ("indices", 335), ("lists", 2)])
def test_other_themes_mean_their_python(theme, seed, device, tmp_path):
    check(THEMES[theme](seed), tmp_path / f"{theme}_{seed}.py", device)
