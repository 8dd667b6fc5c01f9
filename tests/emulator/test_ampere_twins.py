"""mma, ldmatrix and cp.async behave alike on the emulator and on the GPU, and sm_80 has nothing of Hopper's."""

import pytest
import torch
from handwritten import Module

from tile_dsl.backends import cuda
from tile_dsl.backends.interface import Lowered, Options
from tile_dsl.ir.errors import TileError
from tile_dsl.targets.selection import Target

MODULE = Module("ampere.cu")
twins = pytest.mark.backends("emulator:sm_80", "cuda")


def multiply(device, a, b, c):
    """c + a b for each of two warps, with the operands dealt to lanes as in the PTX manual's figures."""
    # [warp, row, lane in its quad, half of K, lower eight] from [warp, lower eight, row, half of K, lane in its quad]
    left = a.view(torch.int32).view(2, 2, 8, 2, 4).permute(0, 2, 4, 3, 1).contiguous().view(-1).view(a.dtype)
    right = b.mT.contiguous().view(torch.int32).view(2, 8, 2, 4).mT.contiguous().view(-1).view(b.dtype)
    sums = c.view(2, 2, 8, 4, 2).permute(0, 2, 3, 1, 4).contiguous().to(device)
    MODULE.run(f"mma_{str(a.dtype).removeprefix('torch.')}", left.to(device), right.to(device), sums, threads=64)
    return sums.cpu().permute(0, 3, 1, 2, 4).reshape(2, 16, 8)


@twins
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8], ids=str)
def test_each_warp_adds_its_own_matmul(device, dtype):
    low, high = {torch.int8: (-128, 128), torch.uint8: (0, 256)}.get(dtype, (-8, 9))
    depth = 32 // dtype.itemsize
    a, b = (torch.randint(low, high, shape).to(dtype) for shape in ((2, 16, depth), (2, depth, 8)))
    c = torch.randint(-99, 99, (2, 16, 8)).to(torch.float32 if dtype.is_floating_point else torch.int32)
    assert torch.equal(multiply(device, a, b, c).double(), c + a.double() @ b.double())


@twins
def test_mma_drops_the_last_thirteen_bits_of_a_float(device):
    a = torch.randn(2, 16, 8)
    matmul = multiply(device, a, torch.eye(8).expand(2, 8, 8), torch.zeros(2, 16, 8))
    assert torch.equal(matmul, (a.view(torch.int32) & ~0x1FFF).view(torch.float32))


@twins
def test_ldmatrix_deals_rows_or_columns_to_lanes(device):
    values, rows = torch.arange(1, 257, dtype=torch.int16).view(32, 8), torch.randperm(32, dtype=torch.int32)
    out = torch.zeros(3, 2, 32, 4, 2, dtype=torch.int16, device=device)
    MODULE.run("matrices", values.to(device), rows.to(device), out, threads=32, shared=512)
    matrices = values[rows].view(4, 8, 8)
    dealt = torch.stack([matrices, matrices.mT]).view(2, 4, 32, 2).transpose(1, 2)
    expected = torch.stack([dealt * (torch.arange(4) < count)[:, None] for count in (1, 2, 4)])
    assert torch.equal(out.cpu(), expected)


@twins
def test_a_short_copy_is_filled_with_zeros(device):
    values = torch.randint(1, 255, (32, 16), dtype=torch.uint8)
    out = torch.zeros(3, 32, 16, dtype=torch.uint8, device=device)
    MODULE.run("partial_copies", values.to(device), out, threads=32, shared=512)
    thread, byte = torch.arange(32)[:, None], torch.arange(16)
    expected = [torch.where(byte < size, values * (byte < thread % (size + 1)), 255) for size in (4, 8, 16)]
    assert torch.equal(out.cpu(), torch.stack(expected))


@twins
@pytest.mark.parametrize("seed", ["", "3"])
@pytest.mark.parametrize("steps", [1, 7])
def test_a_pipeline_of_three_stages_multiplies(device, monkeypatch, steps, seed):
    monkeypatch.setenv("TILE_EMULATOR_SEED", seed)
    a, b = (torch.randint(-8, 9, shape, device=device).half() for shape in ((32, 16 * steps), (16 * steps, 8)))
    c = torch.zeros(32, 8, device=device)
    MODULE.run("pipelined", a, b, steps, c, threads=64, shared=3840)
    assert torch.equal(c.double(), a.double() @ b.double())


def test_the_wrappers_assemble_for_sm_80():
    lowered = Lowered(MODULE.source, (), (), headers=(("wgmma_shapes.cuh", ""),))
    assert cuda.build(lowered, Target("cuda", "sm_80"), Options()).binary.startswith(b"\x7fELF")


@pytest.mark.backends("emulator:sm_80")
@pytest.mark.parametrize(
    ("wrapper", "rest"),
    [
        ("tma_commit", "()"),
        ("wgmma_wait", "<0>()"),
        ("store_matrices", "<false>(out, out, 0)"),
        ("mbarrier_wait", "(nullptr, 0, 0)"),
    ],
)
def test_a_wrapper_that_the_architecture_lacks_is_refused(device, wrapper, rest):
    module = Module("ampere.cu", after=f"TILE_KERNEL(32, 1) newer(u16* out) {{ {wrapper}{rest}; }}")
    with pytest.raises(TileError, match=f"uses `{wrapper}`, which sm_80 does not have"):
        module.run("newer", torch.zeros(8, dtype=torch.int16), threads=32)
