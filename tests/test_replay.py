"""The comparison of generated source sees everything but names."""

import pytest

from tests.replay import without_names

SOURCE = """\
// the mainloop
__global__ void gemm(float* a, int n) {
  const float top = tile::max(a[n], 2.0f);
  tile::require(n < 4, "too long", "/home/one/gemm.py", 12, 1);
  a[threadIdx.x] = top;
}
"""


@pytest.mark.parametrize("old, new", [("top", "peak"), ("gemm(", "matmul("), ("one", "two"), ("12", "9"), ("main", "")])
def test_names_comments_and_places_do_not_count(old, new):
    assert without_names(SOURCE.replace(old, new), ["matmul" if "gemm" in old else "gemm"]) == without_names(
        SOURCE, ["gemm"]
    )


@pytest.mark.parametrize(
    "old, new", [("max", "min"), ("2.0", "3.0"), ("= top", "= n"), (".x", ".y"), ("int ", "long ")]
)
def test_any_other_change_does(old, new):
    assert without_names(SOURCE.replace(old, new), ["gemm"]) != without_names(SOURCE, ["gemm"])
