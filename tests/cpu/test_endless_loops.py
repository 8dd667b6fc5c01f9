"""A `while` loop that never ends gives no value, and Ctrl-C stops it."""

import _thread
import re
import signal
import threading
from contextlib import contextmanager, suppress

import pytest
import torch

import tile_dsl
import tile_dsl.language as T

pytestmark = pytest.mark.backends("cpu", "emulator")


@tile_dsl.jit
def count_down(X):
    """Ends only where X is even."""
    N = T.const("N")
    X: T.Tensor((N,), T.int32)
    Y = T.empty((N,), T.int32)
    with T.Kernel(N, threads=1) as block:
        x = T.alloc_var(T.int32, init=X[block])
        while x != 0:
            x -= 2
        Y[block] = x
    return Y


@tile_dsl.jit
def count_down_in_a_role(X: T.Tensor((1,), T.int32)):
    Y = T.empty((1,), T.int32)
    with T.Kernel(1, threads=64):
        done = T.alloc_barrier(32)
        if T.get_thread_binding() < 32:
            x = T.alloc_var(T.int32, init=X[0])
            while x != 0:
                x -= 2
            T.barrier_arrive(done)
        else:
            T.barrier_wait(done, 0)
            Y[0] = 0
    return Y


@tile_dsl.jit
def wait_for_zero(X: T.Tensor((1,), T.int32)):
    Y = T.empty((1,), T.int32)
    with T.Kernel(3, threads=1):
        while T.atomic_load(X[0]) % 2 != 0:
            pass
        Y[0] = 0
    return Y


@contextmanager
def ctrl_c_soon(handler=signal.default_int_handler):
    previous, timer = signal.signal(signal.SIGINT, handler), threading.Timer(0.1, _thread.interrupt_main)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def no_limit(monkeypatch):
    monkeypatch.setenv("TILE_EMULATOR_STEPS", str(2**62))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "kernel, values",
    [
        (count_down, [1]),
        (count_down, [1, 1, 1]),
        (count_down, [2_000_000, 1, 0]),  # the launching thread is done first
        (count_down_in_a_role, [1]),
        (wait_for_zero, [1]),
    ],
)
def test_ctrl_c_stops_an_endless_loop(device, kernel, values):
    x = torch.tensor(values, dtype=torch.int32)
    assert not kernel(x & 2046).any()
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
        kernel(x)
    assert not kernel(x & 2046).any()


def test_a_handler_that_does_not_raise_lets_the_loop_go_on(device):
    x = torch.zeros(1, dtype=torch.int32)
    wait_for_zero(x)
    with ctrl_c_soon(lambda *_: x.numpy().fill(0)):
        assert wait_for_zero(x.fill_(1)).item() == 0


@pytest.mark.backends("cpu")
def test_nvrtc_keeps_a_loop_that_has_no_side_effect(backend, monkeypatch):
    pytest.importorskip("nvidia")
    monkeypatch.setenv("TILE_TARGET", "cuda:sm_90a")
    kernel = count_down.compile(N=1)
    assert kernel.get_assembly().count("pmevent") == 1  # not unrolled
    with suppress(tile_dsl.TileError):  # it takes nvdisasm
        assert re.search(r"(\.L_x_\d+):[^:]*PMTRIG[^:]*BRA `\(\1\)", kernel.get_assembly("sass"))
