"""A seeded slice of the formula fuzzer."""

import pytest

from tests.formulas.fuzz import updates
from tests.formulas.fuzz.generate import generate
from tests.formulas.fuzz.harness import check


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("seed", [0, 1, 206, 481, 3986, 6280, 50407])
def test_a_fuzzed_formula_means_its_python(seed, device, tmp_path):
    check(generate(seed), tmp_path / f"formula_{seed}.py", device)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("seed", [13])
def test_fuzzed_updates_mean_their_python(seed, device, tmp_path):
    check(updates.generate(seed), tmp_path / f"updates_{seed}.py", device)
