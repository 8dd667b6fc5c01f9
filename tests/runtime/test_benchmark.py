"""The benchmark reports wrong answers, crashes and hangs, and carries on."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch

from bench import encoders, gemm, measuring, report, sweep
from bench.__main__ import run_section
from bench.cases import Candidate, Row, Section
from bench.processes import in_turns

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_only_right_answers_are_timed():
    case = gemm.cpu_case(32)
    rivals = {
        "wrong": Candidate(lambda a, b: a @ b.T, torch.mm),
        "unwritten": Candidate(lambda a, b: (a @ b).fill_diagonal_(float("nan")), torch.mm),
        "broken": Candidate(lambda a, b: 1 / 0, torch.mm),
    }
    (row,) = measuring.wall_time(replace(case, candidates=rivals | case.candidates), "cpu", calls=1)
    assert list(row.values) == ["ours", "torch"]
    assert list(row.failures) == list(rivals)


@pytest.mark.parametrize(
    ("ending", "seconds", "failure"),
    [(lambda: os._exit(3), 60, "the process died with status 3"), (signal.pause, 2, "stopped after 2 s")],
    ids=["crash", "hang"],
)
def test_a_section_that_ends_early_keeps_its_rows_and_meets_no_goal(tmp_path, ending, seconds, failure):
    def measure(case, device):
        yield Row(case.name, "us", 2e6, {"ours": 1.0, "torch": 2.0})
        ending()

    goals = gemm.sections([])[-1].goals
    result = run_section(Section("cpu", [gemm.cpu_case(100)], measure, goals, "cpu"), seconds)
    assert report.table(result).splitlines()[1:] == [
        "  TFLOP/s           ours  torch",
        "  100x100x100 fp32  2     1 (2.00x)",
        f"  FAILED: {failure}",
        "  least speed over torch: -, goal >= 0.6: not measured",
    ]
    report.write_json(tmp_path / "gemm.json", {}, [result])
    assert json.loads((tmp_path / "gemm.json").read_text())["sections"][0]["failure"] == failure


def test_a_seed_draws_the_same_shapes_of_every_kind():
    matmuls, attentions, *_ = (section.cases for section in sweep.sections([], seed=3))
    names = [case.name for case in matmuls]
    assert names == [case.name for case in sweep.sections([], seed=3)[0].cases]
    assert names != [case.name for case in sweep.sections([], seed=4)[0].cases]
    assert (len(names), len(attentions)) == (200, 100) and 60 < sum("unaligned" in name for name in names) < 120
    for case in (sweep.matmul_case((5, 24, 17), "TN", "bf16"), sweep.gradients_case((5, 24, 16))):
        (row,) = measuring.wall_time(case, "cpu", calls=1)
        assert list(row.values) == ["ours", "torch"], row.failures


def test_processes_finish_what_they_have_prepared():
    prepared = []
    found = in_turns("abc", prepared.append, lambda item: [item in prepared], seconds=60)
    assert sorted(found) == [(0, True), (1, True), (2, True)] and not prepared


def test_an_encoder_is_checked_and_timed_in_both_modes(monkeypatch):
    monkeypatch.setitem(encoders.MODELS, "GPT-2", (*encoders.MODELS["GPT-2"][:2], (2, 8)))
    case = encoders.model_case("GPT-2", "fp32", n_layer=1, n_embd=32, n_head=1, vocab_size=64)
    rows = list(encoders.sections([])[0].measure(case, "cpu"))
    assert [(row.case, len(row.values)) for row in rows] == [("GPT-2 fp32 training", 2), ("GPT-2 fp32 inference", 2)]
