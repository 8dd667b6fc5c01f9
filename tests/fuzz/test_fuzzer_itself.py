"""The fuzzer notices a wrong answer, turns down programs with no single meaning, and shrinks."""

import pytest

from .generate import FAVOURED, THEMES, generate, generate_faulty, theme_of
from .harness import check, expected_values, has_its_fault, parse
from .reference import Illegal
from .shrink import shrink

TEMPLATE = """import tile_dsl.language as T
@T.prim_func
def program(Out: T.Tensor((4,), T.float16)):
    with T.Kernel(1, threads=32) as b:
        s = T.alloc_shared((4,), T.float16)
        v = T.alloc_var(T.int32, 0)
        for i in T.Parallel(6):
            {}
CALL = {{"tf32": False, "scalars": {{}}, "tensors": {{"Out": ("float16", (4,), (1,), 0, (101, 101))}}}}
"""


@pytest.mark.backends("cpu")
def test_a_wrong_element_is_reported(device):
    source = TEMPLATE.format("Out[i] = (i - 3) // 2")
    expected = expected_values(source)
    assert expected["Out"].tolist() == [-2, -1, -1, 0]
    assert check(source, device, 0).verdict == "right"
    expected["Out"][2] = 0
    assert check(source, device, 0, expected).detail == "Out[2] is -1.0, not 0.0; 1 of 4 differ"


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("Out[0] = i", "a race among iterations"),
        ("Out[i] = Out[i + 1]", "a race among iterations"),
        ("Out[0] += 1; Out[0] *= 2", "a race among iterations"),
        ("Out[0] += 1000", "a sum rounds"),
        ("Out[i] = s[i % 4]", "a read of what nothing wrote"),
        ("Out[i] = v; v = i", "a variable that leaks"),
        ("s[i] = 1", "past the edge"),
        ("Out[i] = Out[i] * 101 + 1", "not exact"),
    ],
)
def test_a_program_with_no_single_meaning_is_illegal(statement, reason):
    with pytest.raises(Illegal, match=reason):
        expected_values(TEMPLATE.format(statement))


@pytest.mark.parametrize(
    ("statement", "values"),
    [
        ("Out[i % 2] += i", [107, 110, 101, 101]),
        ("x = Out[i // 3]; Out[i // 3] = T.min(x, 9 - i)", [7, 4, 101, 101]),
        ("Out[i - 5] = 1; Out[-1] = 2", [1, 101, 101, 2]),
        ("Out[i] = (i * 1073741824) // 1073741824", [0, 1, 2, 3]),
        ("Out[i] = T.cast(Out[i], T.int8) << i", [101, 202, 404, 808]),
        ("Out[i] = T.cast(Out[i], T.int8) * T.cast(i, T.int8)", [0, 101, -54, 47]),
        ("Out[i] = T.cast(Out[i] * i - 200, T.int8)", [-128, -99, 2, 103]),
        ("Out[i] = T.cast((i + 16777217) * 1.0, T.int32) - 16777217", [0, 1, 2, 3]),
    ],
)
def test_the_reference_gives_what_python_would(statement, values):
    assert expected_values(TEMPLATE.format(statement))["Out"].tolist() == values


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("statement", "verdict"),
    [("bad = i; Out[i] = bad", "accepted"), ("bad = i; Out[0] = bad", "right"), ("Out[0] = i", "refused")],
)
def test_a_faulty_program_must_be_refused_and_at_the_fault(statement, verdict, device):
    source = TEMPLATE.format(statement).replace('"tf32"', '"fault": "a race among iterations", "tf32"')
    assert check(source, device, 0).verdict == verdict


def test_every_kind_of_statement_survives_the_reference():
    missing = {writer.__name__ for writers in FAVOURED.values() for writer in writers}
    missing |= {"roles_in_turn", "roles_with_barriers", "thin_tiles"}
    for seed in range(20 * len(THEMES)):
        if missing and theme_of(seed) not in ("tiles", "faults"):
            missing -= set(parse(generate(seed)[0])[2]["kinds"])
    assert not missing


def test_triton_is_given_no_roles(monkeypatch):
    monkeypatch.setenv("TILE_TARGET", "triton")
    assert "roles_with_barriers" not in generate(THEMES.index("barriers"))[0]


def test_shrinking_keeps_a_planted_fault():
    source = generate_faulty(0)
    small = shrink(source, lambda text: True)
    assert has_its_fault(small) and len(small) < len(source)


def test_shrinking_keeps_only_what_the_failure_needs():
    source = next(text for text, _ in map(generate, range(100)) if "T.gemm" in text)
    small = shrink(source, lambda text: "T.gemm" in text)
    assert small.count("T.gemm") == 1 and "Out" not in small and len(small) < len(source) / 2
