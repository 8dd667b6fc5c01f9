"""The stress command runs with no GPU, and notices what it is there to notice."""

import itertools
from pathlib import Path

import pytest
import torch

import examples

from .__main__ import main
from .trials import Trial, faults_of
from .workers import all_cases


def test_one_run_that_differs_in_one_bit_is_caught():
    runs = itertools.count()
    trial = Trial(lambda: (torch.ones(3), torch.tensor([1.0, -0.0 if next(runs) == 57 else 0.0])))
    assert faults_of(trial, 200) == ["result 1 differs from the first run's in 1 of 200 runs"]


def test_runs_that_agree_on_a_wrong_answer_are_caught():
    trial = Trial(lambda: torch.tensor([1.0, torch.nan, 3.0]), lambda: torch.tensor([1.0, torch.nan, 4.0]))
    assert faults_of(trial, 3) == ["result 0 differs from the reference in 1 of 3 elements"]


def test_a_run_that_writes_nothing_does_not_find_the_answer_in_its_memory():
    memory, runs = torch.zeros(4), itertools.count()
    trial = Trial(lambda: {0: torch.ones(4), 1: memory}.get(run := next(runs), memory).add_(run == 1))
    assert faults_of(trial, 3) == ["result 0 differs from the first run's in 1 of 3 runs"]


def test_every_example_with_a_kernel_of_its_own_has_a_case():
    files = [path for path in Path(examples.__file__).parent.glob("*.py") if "T.Kernel(" in path.read_text()]
    covered = {name.split()[1] for name in all_cases(()) if name.startswith("example")}
    assert {path.stem for path in files} <= covered


@pytest.mark.backends("emulator")
def test_a_dry_run_reports_each_case(backend, capfd):
    only = "thin 1 stages|quant conversions|fuzz"
    assert main(["--target", backend, "--small", "--runs", "3", "--jobs", "1", "--seeds", "0:1", "--only", only]) == 0
    assert "3 ok, 0 failed, 0 not started" in capfd.readouterr().out
