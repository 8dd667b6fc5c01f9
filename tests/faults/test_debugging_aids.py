"""What shows a user the fault in their own program."""

import subprocess
import sys

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

SCRIPT = """
import sys, torch, tile_dsl, tile_dsl.language as T

@tile_dsl.jit
def ordered(A: T.Tensor((2,), T.int32)):
    with T.Kernel(1, threads=32):
        T.print(A[0] + A[1], "sum")
        T.device_assert(A[0] < A[1], "not sorted")

for values in ([3, 4], [4, 3]):
    ordered(given := torch.tensor(values, dtype=torch.int32, device=sys.argv[1]))
    print("passed", given.tolist(), flush=True)
"""


@pytest.mark.backends("cuda:sm_80")  # Triton prints in a format of its own
def test_a_gpu_prints_and_stops_at_a_failed_assertion(device, tmp_path):
    """In a process of its own, since the assertion ends the CUDA context."""
    (path := tmp_path / "ordered.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, path, device], capture_output=True, text=True)
    assert "sum 7" in result.stdout and "passed [3, 4]" in result.stdout, result.stderr
    assert result.returncode and "passed [4, 3]" not in result.stdout
    assert "not sorted" in result.stdout + result.stderr and "ordered.py" in result.stdout + result.stderr


@tile_dsl.jit(out_idx=[1])
def row_sums(start):
    @T.prim_func
    def program(X: T.Tensor((3, 8, 8)), Y: T.Tensor((8,))):
        with T.Kernel(1, threads=32):
            x, part, total = T.alloc_fragment((8, 8)), T.alloc_fragment((8,)), T.alloc_fragment((8,))
            for step in range(3):
                T.copy(X[step, :, :], x)
                T.reduce_sum(x, part, clear=start != "no part")
                for i in T.Parallel(8):
                    total[i] = part[i] + (total[i] if start == "no total" or step > 0 else 0)
            T.copy(total, Y)

    return program


@pytest.mark.backends("emulator")
def test_a_sum_that_nothing_starts_is_reported_at_its_line(device):
    x = torch.ones(3, 8, 8)
    assert row_sums("both")(x).tolist() == [24] * 8
    for name, line in [("part", "T.reduce_sum"), ("total", r"total\[i\] = part")]:
        with pytest.raises(tile_dsl.TileError, match=rf"(?s)`{name}` is uninitialised.*{line}.*T.clear"):
            row_sums(f"no {name}")(x)
