"""Kernels that share a binary stay apart, and launches follow torch's green contexts."""

from contextlib import contextmanager

import pytest
import torch

import tile_dsl
import tile_dsl.language as T
from tile_dsl import TileError
from tile_dsl.runtime.waiting import blocks_may_wait

on_nvidia = pytest.mark.skipif(torch.version.hip is not None, reason="AMD has no green contexts")


@tile_dsl.jit
def reverse(X: T.Tensor((128,), T.float32), room: int):
    Y = T.empty((128,), T.float32)
    with T.Kernel(1, threads=128):
        s = T.alloc_shared((room,), T.float32)
        for i in T.Parallel(128):
            s[i] = X[i]
        for i in T.Parallel(128):
            Y[i] = s[127 - i]
    return Y


@tile_dsl.jit
def meet(Arrived: T.Tensor((1,), T.int32), blocks: int):
    with T.Kernel(blocks, threads=1):
        T.atomic_add(Arrived[0], 1)
        seen = T.alloc_var(T.int32)
        while seen < blocks:
            seen = T.atomic_load(Arrived[0])


@tile_dsl.jit
def take_from_queue(Next: T.Tensor((1,), T.int32), Y: T.Tensor((4096,), T.int32), blocks: int):
    with T.Kernel(blocks, threads=1):
        item = T.alloc_var(T.int32, init=T.atomic_add(Next[0], 1, return_prev=True))
        while item < 4096:
            Y[item] = item
            item = T.atomic_add(Next[0], 1, return_prev=True)


def green_context():
    torch.zeros(1, device="cuda")
    return torch.cuda.GreenContext.create(num_sms=8, device_id=0)


@contextmanager
def in_green_context():
    context = green_context()
    context.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        context.pop_context()


@contextmanager
def on_green_stream():
    context = green_context()
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        yield
        torch.cuda.current_stream().synchronize()


@pytest.mark.backends("emulator", "cuda")
def test_one_source_may_have_several_sizes_of_shared_memory(device):
    x = torch.arange(128.0, device=device)
    for room in (16384, 256, 16384, 20000, 256, 16384):
        assert torch.equal(reverse(x, room), x.flip(0))


def test_polling_counts_as_waiting_and_a_work_queue_does_not():
    kernels = meet.compile(blocks=4), take_from_queue.compile(blocks=4), reverse.compile(room=128)
    assert [blocks_may_wait(kernel.program.launches[0]) for kernel in kernels] == [True, False, False]


@on_nvidia
@pytest.mark.backends("cuda")
@pytest.mark.parametrize(("scope", "room"), [(in_green_context, 128), (on_green_stream, 132)])
def test_launches_keep_their_order_in_a_green_context(device, scope, room):
    x = torch.zeros(128, device=device)
    reverse(x, room)
    for _ in range(2):  # the second context may get the address of the first
        with scope():
            for step in range(1, 6):
                for size in (room, room + 16384):  # one loaded before, and one inside
                    torch.cuda._sleep(5_000_000)
                    assert reverse(x.fill_(step + size), size).eq(step + size).all().item()
    assert reverse(x.fill_(7), room + 16384).eq(7).all().item()


@on_nvidia
@pytest.mark.backends("cuda")
def test_a_persistent_gemm_runs_in_a_green_context(device):
    import tile_ops  # noqa: F401

    x, w = torch.randint(-2, 3, (2, 2048, 512), device=device).half()
    expected = (x.float() @ w.float().T).half()
    with in_green_context():
        assert torch.equal(torch.ops.tile.linear(x, w), expected)


@on_nvidia
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("scope", [in_green_context, on_green_stream])
def test_blocks_that_would_wait_for_ever_in_a_green_context_are_refused(device, scope):
    many = 4 * torch.cuda.get_device_properties().multi_processor_count
    meet(torch.zeros(1, dtype=torch.int32, device=device), many)
    with scope():
        arrived, taken, items = (torch.zeros(size, dtype=torch.int32, device=device) for size in (1, 1, 4096))
        meet(arrived, 8)
        take_from_queue(taken, items, many)
        assert arrived.item() == 8 and items.tolist() == list(range(4096))
        with pytest.raises(TileError, match="blocks that may wait for each other"):
            meet(arrived.fill_(many), many)  # were it launched, it would not wait
