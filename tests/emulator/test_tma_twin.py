"""TMA swizzles, fills and clips boxes alike on the emulator and on the GPU, and the emulator holds it to its rules."""

import ctypes

import pytest
import torch
from handwritten import Map, Module, swizzled

from tile_dsl.backends import emulator
from tile_dsl.backends.interface import Lowered, Options
from tile_dsl.ir.errors import TileError
from tile_dsl.targets.selection import Target

MODULE = Module("copies.cu")

# dtype, shape, box, swizzle, where the box starts in the tensor, and where in shared memory.
BOXES = {
    "rank 1": (torch.int32, (100,), (64,), 0, (48,), 128),
    "plain": (torch.float32, (20, 44), (7, 12), 0, (15, 36), 384),
    "swizzle 32": (torch.uint8, (40, 48), (19, 32), 32, (30, 32), 1024),
    "swizzle 64": (torch.float16, (40, 40), (24, 32), 64, (20, 16), 1024),
    "swizzle 128": (torch.bfloat16, (40, 72), (20, 64), 128, (25, 16), 1024),
    "swizzle follows the address": (torch.float16, (40, 72), (20, 64), 128, (3, 8), 1024 + 384),
    "rank 3": (torch.float64, (3, 9, 20), (2, 5, 16), 128, (2, 6, 6), 1024),
    "rank 4": (torch.int16, (3, 4, 5, 24), (2, 3, 4, 16), 32, (1, 2, 3, 16), 1024),
    "rank 5": (torch.int64, (2, 3, 4, 5, 6), (2, 2, 3, 2, 4), 0, (1, 0, 2, 4, 4), 128),
    "box larger than the tensor": (torch.float32, (3, 8), (16, 32), 128, (0, 0), 1024),
    "wholly outside": (torch.float32, (3, 8), (4, 8), 0, (5, 0), 128),
}


def copy(kernel, tensor, box, swizzle, origin, offset, image, blocks=1):
    coordinates = (*origin[::-1], 0, 0, 0, 0)[:5]
    arguments = Map(tensor, box, swizzle), len(box), *coordinates, offset, len(image), image
    MODULE.run(kernel, *arguments, threads=128, grid=(blocks,), shared=8192)


def overlap(shape, box, origin):
    """The slices of the tensor and of the box that coincide."""
    in_tensor, in_box = [], []
    for size, extent, start in zip(shape, box, origin, strict=True):
        low = max(start, 0)
        high = max(low, min(start + extent, size))
        in_tensor.append(slice(low, high))
        in_box.append(slice(low - start, high - start))
    return tuple(in_tensor), tuple(in_box)


def image_of(values, swizzle, offset):
    plain = values.flatten().view(torch.uint8)
    image = torch.empty_like(plain)
    image[swizzled(offset + torch.arange(len(plain)), swizzle or 16) - offset] = plain
    return image


def check_load(tensor, box, swizzle, origin, offset):
    in_tensor, in_box = overlap(tensor.shape, box, origin)
    values = torch.zeros(box, dtype=tensor.dtype)
    values[in_box] = tensor[in_tensor].cpu()
    expected = image_of(values, swizzle, offset)
    image = torch.full_like(expected, 255, device=tensor.device)
    copy("load_box", tensor, box, swizzle, origin, offset, image)
    assert torch.equal(image.cpu(), expected)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("case", BOXES)
def test_a_load_fills_with_zeros_on_every_side(hopper, case):
    dtype, shape, box, swizzle, origin, offset = BOXES[case]
    tensor = torch.randint(1, 120, shape, device=hopper).to(dtype)
    check_load(tensor, box, swizzle, origin, offset)
    check_load(tensor, box, swizzle, (*[-1] * (len(box) - 1), -16 // dtype.itemsize), offset)


@pytest.mark.backends("emulator", "cuda")
def test_a_load_clips_a_row_to_the_element(hopper):
    check_load(torch.randint(1, 120, (9, 32), device=hopper).half()[:, :21], (8, 32), 64, (2, 0), 1024)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("case", BOXES)
def test_a_store_is_clipped_to_the_tensor(hopper, case):
    dtype, shape, box, swizzle, origin, offset = BOXES[case]
    inside = tuple(slice(size) for size in shape)
    surroundings = torch.full([*(size + 1 for size in shape[:-1]), shape[-1] + 16], 127, dtype=dtype)
    values = torch.randint(1, 120, box).to(dtype)
    actual = surroundings.to(hopper, copy=True)
    copy("store_box", actual[inside], box, swizzle, origin, offset, image_of(values, swizzle, offset).to(hopper))
    in_tensor, in_box = overlap(shape, box, origin)
    surroundings[in_tensor] = values[in_box]
    assert torch.equal(actual.cpu(), surroundings)


@pytest.mark.backends("emulator", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_adds_from_many_threads_and_blocks_all_count(hopper, dtype, rank):
    shape, box = (3, 2, 3, 9, 40)[-rank:], (2, 1, 2, 8, 64 // dtype.itemsize)[-rank:]
    origin, swizzle = (2, 1, 0, 4, 32)[-rank:], 64 if rank > 1 else 0
    expected, values = torch.randint(-9, 10, shape).to(dtype), torch.randint(-3, 4, box).to(dtype)
    actual = expected.to(hopper, copy=True)
    copy("add_box", actual, box, swizzle, origin, 1024, image_of(values, swizzle, 1024).to(hopper), blocks=20)
    in_tensor, in_box = overlap(shape, box, origin)
    expected[in_tensor] += 40 * values[in_box]
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.backends("emulator")
def test_adding_in_a_type_that_tma_lacks_is_reported(device):
    with pytest.raises(TileError, match="add in a type that it cannot"):
        copy("add_box", torch.zeros(16, dtype=torch.uint8), (16,), 0, (0,), 0, torch.zeros(16, dtype=torch.uint8))


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    "kernel, columns, swizzle, origin, offset, report",
    [
        ("load_box", 16, 0, (0, 0), 64, "TMA box at byte 64 of shared memory, not a multiple of 128"),
        ("load_box", 16, 0, (0, 0), 8064, "TMA box of 256 bytes at byte 8064 of shared memory, which has 8192"),
        ("load_box", 16, 0, (0, 0), 0, "a TMA load issued by thread 0 overlaps an mbarrier"),
        ("load_box", 16, 0, (0, 2), 128, "at element 2 of a row, not a multiple of 16 bytes"),
        ("load_box", 16, 128, (0, 0), 1024, "uses byte 1088, which was never written"),  # rows keep their pitch
        ("store_box", 16, 0, (-1, 0), 128, "starts a TMA store at coordinate -1"),
        ("store_box", 13, 0, (0, 0), 128, "writes 12 bytes past the end of a row"),
    ],
)
def test_a_copy_that_breaks_a_rule_is_reported(device, kernel, columns, swizzle, origin, offset, report):
    image = torch.zeros(256, dtype=torch.uint8)
    with pytest.raises(TileError, match=report):
        copy(kernel, torch.zeros(8, 16)[:, :columns], (4, 16), swizzle, origin, offset, image)


@pytest.fixture(scope="module")
def emulated_encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "library.so"
    path.write_bytes(emulator.build(Lowered("", ()), Target("emulator", "sm_90a"), Options()).binary)
    return ctypes.CDLL(str(path)).tile_encode_tensor_map


@pytest.mark.backends("emulator", "cuda")
def test_tensor_maps_are_refused_as_the_driver_refuses_them(hopper, request):
    if hopper == "cuda":
        encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
    else:
        encode = request.getfixturevalue("emulated_encoder")
    tensor, storage = torch.zeros(64, device=hopper), torch.zeros(256, dtype=torch.uint8)

    def status(shift=0, sizes=(64, 64), strides=(256,), box=(32, 8), swizzle=0):
        address, float32 = ctypes.c_void_p(tensor.data_ptr() + shift), 7
        wide = [(ctypes.c_uint64 * 6)(*values) for values in (sizes, strides)]
        narrow = [(ctypes.c_uint32 * 6)(*values) for values in (box, [1] * 6)]
        return encode(
            ctypes.c_void_p(storage.data_ptr()), float32, len(sizes), address, *wide, *narrow, 0, swizzle, 0, 0
        )

    accepted = [{}, {"shift": 16}, {"swizzle": 3}, {"box": (256, 4)}, {"sizes": (64, 2**31)}, {"strides": (16,)}]
    refused = [
        {"shift": 8},
        {"sizes": (64, 0)},
        {"sizes": (64, 2**32 + 1)},
        {"sizes": (4,) * 6, "strides": (16, 64, 256, 1024, 4096), "box": (4,) * 6},
        {"strides": (264,)},
        {"strides": (2**40,)},
        {"box": (32, 257)},
        {"box": (32, 0)},
        {"box": (6, 8)},
        {"swizzle": 2},
    ]
    assert [case for case in accepted if status(**case) != 0] == []
    assert [case for case in refused if status(**case) != 1] == []
