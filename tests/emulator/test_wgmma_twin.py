"""wgmma reads its operands from the PTX manual's canonical layouts, on the emulator as on the GPU."""

import pytest
import torch
from handwritten import Module, Shape, swizzled

STEPS = 8
DTYPES = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "i8": torch.int8,
    "u8": torch.uint8,
}
SHAPES = [
    Shape(256, "half"),
    Shape(8, "half", major_m=True),
    Shape(136, "half", major_n=True),
    Shape(24, "half", major_m=True, major_n=True),
    Shape(40, "bfloat16"),
    Shape(128, "bfloat16", major_m=True, major_n=True),
    Shape(72, "float"),
    Shape(48, "i8"),
    Shape(24, "u8"),
]
KERNEL = """TILE_KERNEL(128, 1) matmul{index}(const u32* image, int words, const int* layouts, const u32* fragments,
                                   int from_registers, u32* result) {{
  multiply<{shape}>(image, words, layouts, fragments, from_registers, result);
}}
"""
MODULE = Module("matmuls.cu", SHAPES, after="".join(KERNEL.format(index=i, shape=s) for i, s in enumerate(SHAPES)))


def lay_out(image, start, matrix, major_mn, swizzle):
    """Writes a [M or N, K] matrix as panels `swizzle` bytes wide; returns its entries of the kernel's `layouts`."""
    rows = (matrix.T if major_mn else matrix).contiguous().view(torch.uint8)
    row, byte = torch.meshgrid(*map(torch.arange, rows.shape), indexing="ij")
    panel = len(rows) * swizzle
    image[swizzled(start + byte // swizzle * panel + row * swizzle + byte % swizzle, swizzle)] = rows
    if not major_mn:
        starts = [start + 32 * step // swizzle * panel + 32 * step % swizzle for step in range(STEPS)]
        return [panel if swizzle == 16 else 16, 8 * swizzle, swizzle, *starts]
    offsets = [8 * swizzle, panel] if swizzle == 16 else [panel, 8 * swizzle]
    return [*offsets, swizzle, *(start + 16 * swizzle * step for step in range(STEPS))]


def as_fragments(a):
    """[step, thread, register] from [warp, lower eight, row, step, half of K, lane in its quad]."""
    return a.contiguous().view(torch.int32).view(4, 2, 8, STEPS, 2, 4).permute(3, 0, 2, 5, 4, 1).contiguous()


def from_accumulators(registers):
    """[row, column] from [warp, row, lane in its quad, eight columns, lower eight, pair]."""
    return registers.view(4, 8, 4, -1, 2, 2).permute(0, 4, 1, 3, 2, 5).reshape(64, -1)


def multiply(device, shape, a, b, swizzles, from_registers):
    image = torch.zeros(16384 + 65536, dtype=torch.uint8)
    layouts = lay_out(image, 0, a, shape.major_m, swizzles[0]) + lay_out(image, 16384, b, shape.major_n, swizzles[1])
    result = torch.zeros(128, shape.columns // 2, dtype=torch.int32, device=device)
    MODULE.run(
        f"matmul{SHAPES.index(shape)}",
        image.to(device),
        len(image) // 4,
        torch.tensor(layouts, dtype=torch.int32, device=device),
        as_fragments(a).to(device),
        int(from_registers),
        result,
        threads=128,
        shared=len(image),
    )
    return from_accumulators(result.cpu().view(torch.int32 if shape.accumulator == "i32" else torch.float32)).double()


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: str(shape).replace(", ", "-"))
def test_every_swizzle_and_source_of_a(hopper, shape):
    dtype = DTYPES[shape.input]
    low, high = {"i8": (-128, 128), "u8": (0, 256)}.get(shape.input, (-8, 9))
    a, b = (torch.randint(low, high, (n, STEPS * 32 // dtype.itemsize)).to(dtype) for n in (64, shape.columns))
    expected = a.double() @ b.double().T
    cases = [((32, 128), False), ((64, 32), False), ((128, 64), False), ((16, 16), False), ((128, 128), True)]
    wrong = [case for case in cases if not torch.equal(multiply(hopper, shape, a, b, *case), expected)]
    assert wrong == []


@pytest.mark.backends("emulator", "cuda")
def test_tf32_drops_the_last_thirteen_bits(hopper):
    a, b = torch.randn(64, 64), torch.eye(72, 64)
    truncated = (a.view(torch.int32) & ~0x1FFF).view(torch.float32)
    for from_registers in (False, True):
        matmul = multiply(hopper, Shape(72, "float"), a, b, (128, 128), from_registers)
        assert torch.equal(matmul[:, :64], truncated.double())
