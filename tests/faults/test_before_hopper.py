"""The same faults on the instruction tier of mma.sync and cp.async, which a Hopper GPU runs too."""

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

from . import test_fragment_layouts as layouts
from . import test_pipelines_and_barriers as pipelines
from . import test_remainders_and_edges as edges
from .tensors import integers

pytestmark = pytest.mark.backends("emulator:sm_80", "cuda:sm_80")


@pytest.mark.parametrize(("hazard", "stages"), [("none", 2), ("none", 4), *((h, 3) for h in pipelines.HAZARDS[1:])])
def test_a_pipelined_loop_gives_the_serial_result(device, monkeypatch, hazard, stages):
    pipelines.test_a_pipelined_loop_gives_the_serial_result(device, monkeypatch, hazard, stages)


@pytest.mark.parametrize("pitch", [250, 256])
def test_rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline(device, pitch):
    pipelines.test_rows_that_are_not_multiples_of_16_bytes_pass_through_a_pipeline(device, pitch)


@pytest.mark.parametrize("tile", [(64, 64, 24, 128), (64, 104, 32, 384), (64, 40, 32, 128)])
def test_tiles_that_instructions_do_not_divide_lose_no_term(device, tile):
    edges.test_tiles_that_instructions_do_not_divide_lose_no_term(device, *tile)


def test_ragged_sizes_are_exact_and_touch_no_neighbour(device):
    edges.check_matmul(edges.gemm(129, 72, 40), 129, 72, 40, device)


@pytest.mark.parametrize("threads", [128, 256])
def test_a_result_feeds_the_next_matmul(device, threads):
    layouts.test_a_result_feeds_the_next_matmul_and_two_matmuls_share_an_accumulator(device, 64, threads)


def test_inner_iterations_go_unchecked_and_edge_iterations_do_not(device):
    kernel = edges.gemm("m", 136, "k")
    for depth in (8, 64, 200, 256):
        edges.check_matmul(kernel, 129, 136, depth, device)


@pytest.mark.parametrize("step", [1, 2, -1])
def test_unchecked_iterations_end_before_a_tile_that_is_one_row_short(device, step):
    depth, iterations = T.dynamic("depth"), range(1, 7)[::step]

    @T.prim_func
    def program(A: T.Tensor((depth, 32), T.float16), C: T.Tensor((32, 32))):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 32), T.float16), T.alloc_fragment((32, 32))
            T.clear(c)
            for iteration in T.Pipelined(len(iterations), num_stages=2):
                T.copy(A[(iterations[0] + iteration * step) * 16, 0], a)
                T.gemm(a, a, c, transpose_A=True)
            T.copy(c, C)

    kernel, whole = tile_dsl.compile(program, out_idx=[1]), integers(128, 32, device=device).half()
    for rows in (16, 63, 64, 65, 95, 96, 128):
        tiles = [whole[:rows][16 * iteration : 16 * iteration + 16].float() for iteration in iterations]
        assert torch.equal(kernel(whole[:rows]), sum(tile.T @ tile for tile in tiles))
