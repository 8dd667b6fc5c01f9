"""Whole programs in Triton's interpreter, as the source that a named GPU would get."""

import pytest

from tests.fuzz.generate import generate
from tests.fuzz.harness import check
from tests.test_examples import CHECKS


@pytest.mark.backends("triton:gfx942", "triton:sm_90a")
@pytest.mark.parametrize("name", CHECKS)
def test_example_matches_torch(name, device):
    CHECKS[name](device)


@pytest.mark.backends("triton:gfx942")
@pytest.mark.parametrize("seed", range(24, 40))
def test_generated_program_has_the_reference_meaning(seed, device):
    source, expected = generate(seed)
    outcome = check(source, device, seed, expected)
    assert outcome.verdict == "right", f"{outcome.detail}\n{source}"
