"""A program means the same when one role of a larger block runs it."""

import os
from dataclasses import replace

import pytest

from tile_dsl.checks.pipeline import checked
from tile_dsl.frontend import tracer
from tile_dsl.ir.explicit import ThreadGroup
from tile_dsl.ir.expr import Var

from .generate import generate
from .harness import check

SEEDS = range(*map(int, os.environ.get("TILE_ROLE_SEEDS", "0:4").split(":")))


def in_a_role(program):
    def moved(launch):
        if launch.threads % 32 or launch.threads > 256:
            return launch
        role = ThreadGroup(launch.thread, range(128, 128 + launch.threads), launch.body, location=launch.location)
        return replace(launch, thread=Var("thread"), threads=128 + launch.threads, body=(role,))

    program = checked(program)
    return replace(program, launches=tuple(map(moved, program.launches)))


@pytest.mark.backends("cpu", "emulator", "cuda")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_program_is_right_in_a_role(device, monkeypatch, seed):
    monkeypatch.setattr(tracer, "checked", in_a_role)
    source, expected = generate(seed, with_roles=False)
    outcome = check(source, device, seed, expected)
    assert outcome.verdict == "right", f"{outcome.detail}\n{source}"
