"""A quick slice of the fuzzer. `python -m tests.fuzz` runs more, and shrinks what fails."""

import pytest

from .faults import PLANTERS
from .generate import THEMES, generate, generate_faulty
from .harness import check

SEEDS = range(2 * len(THEMES))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_program_has_the_reference_meaning(seed, device):
    source, expected = generate(seed)
    outcome = check(source, device, seed, expected)
    assert outcome.verdict == "right", f"{outcome.detail}\n{source}"


@pytest.mark.backends("emulator:sm_80", "cuda:sm_80")
@pytest.mark.parametrize("seed", SEEDS[8:17])
def test_generated_program_has_the_same_meaning_before_hopper(seed, device):
    test_generated_program_has_the_reference_meaning(seed, device)


@pytest.mark.parametrize("seed", range(0, 4 * len(PLANTERS), 4))  # each planter, in and out of roles
def test_program_with_a_planted_fault_is_refused_at_its_line(seed, device):
    source = generate_faulty(seed)
    outcome = check(source, device, seed)
    assert outcome.verdict == "right", f"{outcome.detail}\n{source}"
