"""Kernels follow torch's current stream, the tensors' device, graph capture and the calling thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from examples.gemm import elementwise_fed_gemm, small_integers
from tile_dsl import TileError

on_a_gpu = pytest.mark.backends("cuda")


def gemm(columns=128):
    """A new kernel object, which has loaded nothing yet. On Hopper it takes tensor maps."""
    return tile_dsl.compile(elementwise_fed_gemm(128, columns, 64), out_idx=[2])


def operands(device, columns=128):
    return [small_integers(*shape, dtype=torch.float16, device=device) for shape in [(128, 64), (64, columns)]]


def test_threads_may_share_a_kernel_from_its_first_call(device):
    kernel, inputs = gemm(), [operands(device) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: kernel(*pair), inputs))
    for (x, w), result in zip(inputs, results, strict=True):
        assert torch.equal(result.float(), x.float() @ w.float())


@on_a_gpu
def test_a_launch_waits_for_its_side_stream(device):
    kernel, (x, w) = gemm(), operands(device)
    late = torch.zeros_like(x)
    kernel(late, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(x)
        result = kernel(late, w)
    torch.cuda.synchronize()
    assert torch.equal(result, x @ w)


@on_a_gpu
def test_the_first_call_may_be_captured(device):
    # A width that no other test uses, so that compiling and loading both happen inside the capture.
    kernel, (x, w) = gemm(136), operands(device, 136)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kernel(x, w)
    x.copy_(operands(device)[0])
    graph.replay()
    assert torch.equal(result, x @ w)


@on_a_gpu
def test_a_split_gemm_replays_and_runs_on_two_streams(device):
    import tile_ops  # noqa: F401

    x, w = (small_integers(rows, 8192, dtype=torch.float16, device=device) for rows in (4, 256))
    expected = (x.float() @ w.float().T).half()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = torch.ops.tile.linear(x, w)
    results = []
    for _ in range(100):
        graph.replay()
        results.append(replayed.clone())
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 20:
        with torch.cuda.stream(stream):
            results.append(torch.ops.tile.linear(x, w))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@on_a_gpu
def test_tensors_on_two_devices_are_refused(device):
    x, w = operands(device)
    with pytest.raises(TileError, match="`W` is on cpu, but `X` is on cuda:0"):
        gemm()(x, w.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_gpu_is_used_while_another_is_current():
    x, w = operands("cuda:1")
    with torch.cuda.device(0):
        result = gemm()(x, w)
        assert torch.cuda.current_device() == 0
    assert torch.equal(result, x @ w)


@pytest.mark.backends("emulator", "cuda")
def test_tf32_follows_torchs_flag_from_call_to_call(device, request):
    @tile_dsl.jit
    def square(X):
        X: T.Tensor((64, 64), T.float32)
        Y = T.empty((64, 64), T.float32)
        with T.Kernel(1, threads=128):
            x = T.alloc_shared((64, 64), T.float32)
            y = T.alloc_fragment((64, 64), T.float32)
            T.copy(X, x)
            T.gemm(x, x, y, transpose_B=True, clear_accum=True)
            T.copy(y, Y)
        return Y

    fine = 1 + 2**-12  # TF32 keeps ten bits of it
    x = torch.eye(64, device=device)
    x[0, 1] = fine
    flags, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", before))
    gpu = tile_dsl.triton_architecture(tile_dsl.resolve_target(None, x.device))
    coarse = fine if gpu and not gpu.has_tf32 else 1.0
    for precision, expected in [("ieee", fine), ("tf32", coarse), ("ieee", fine)]:
        flags.fp32_precision = precision
        assert square(x)[0, 1].item() == expected
