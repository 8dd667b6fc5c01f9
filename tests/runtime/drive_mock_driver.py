"""Takes the launcher's CUDA path with CPU tensors, against the driver whose path is the first argument."""

import ctypes
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import torch

from tile_dsl.backends.interface import KernelPlan, PointerArgument, ScalarArgument, TensorMapArgument
from tile_dsl.ir.dtypes import bfloat16, float16, int32
from tile_dsl.ir.errors import TileError
from tile_dsl.ir.expr import Buffer, Var, as_expr
from tile_dsl.ir.stmt import Launch, Program
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.plan import PlanEncoder


def launcher(stream=41, waits=False, **changes):
    rows, scale, one, width = Var("rows"), Var("scale", float16), as_expr(1), as_expr(64)
    x, count = Buffer("x", (rows, width), bfloat16, "global", (width, one)), Buffer("count", (), int32, "global")
    grid = (as_expr(2), (rows + 7) // 8, as_expr(3))
    launch = Launch((Var("a"), Var("b"), Var("c")), grid, Var("thread"), 128, ())
    encoder = PlanEncoder(Program("probe", (x, scale, count), (rows,), (launch,), outputs=(2,)))
    tensor_map = TensorMapArgument(0, bfloat16, (width, rows), (as_expr(128),), (64, 8), 128)
    arguments = (tensor_map, PointerArgument(1), ScalarArgument(rows), ScalarArgument(scale))
    plans = [encoder.kernel(replace(KernelPlan("probe", grid, 128, 70000, arguments), **changes)) | {"waits": waits}]
    placement = SimpleNamespace(
        allocate=lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype),
        allows_tf32=None,
        counts_bytes=False,
        needs_long_indices=lambda *_: False,
        load=lambda *_: _launcher.CudaBuild(module, plans, {1: stream}.get, None),
    )
    return _launcher.Launcher(encoder.signature(), lambda *_: placement)


def attempt(title, launch, rows):
    try:
        (count,) = launch(torch.ones(rows, 64, dtype=torch.bfloat16), 0.5)
        outcome = f"count={count.item()}" if rows else "returned"
    except (TileError, RuntimeError) as error:
        outcome = f"{type(error).__name__}: {str(error).splitlines()[0]}"
    ctypes.CDLL(None).fflush(None)
    print(f"{title}: {outcome}\n  context afterwards {driver.mock_context()}", flush=True)


driver = ctypes.CDLL(sys.argv[1])
module = _launcher.CudaModule(b"image", 1)
plain = launcher()
attempt("no context", plain, 20)
driver.cuCtxPushCurrent_v2(ctypes.c_void_p(100))
attempt("another device's context", plain, 8)
thread = threading.Thread(target=attempt, args=("new thread", launcher(overlaps=True), 9))
thread.start()
thread.join()
attempt("empty grid", plain, 0)
attempt("oversized grid", launcher(grid=(as_expr(1), as_expr(65536), as_expr(1))), 1)
attempt("too much shared memory", launcher(shared_bytes=200000), 1)
attempt("less shared memory", launcher(shared_bytes=1024), 1)
attempt("more again", plain, 1)
waiting = launcher(stream=0, waits=True)
attempt("waiting blocks, whole device", waiting, 24)
attempt("waiting blocks, green stream", launcher(stream=240, waits=True), 24)
driver.cuCtxPushCurrent_v2(ctypes.c_void_p(200))
attempt("another device's green context", plain, 1)
driver.cuCtxPushCurrent_v2(ctypes.c_void_p(201))
attempt("green context", launcher(stream=0), 24)
attempt("waiting blocks that fit", waiting, 16)
attempt("waiting blocks that do not", waiting, 24)
attempt("more than any device holds", waiting, 800)
attempt("launched by Python", lambda *_: _launcher.check_room(1, 0, "probe", 9, None), 1)
driver.mock_fail_launches()
attempt("failed launch", plain, 1)
