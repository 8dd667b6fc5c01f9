"""The tile language: `import tile_dsl.language as T`."""

from typing import TYPE_CHECKING

from tile_dsl.compat.hints import (
    annotate_consumer_reg_alloc,
    annotate_l2_hit_ratio,
    annotate_min_blocks_per_sm,
    annotate_producer_reg_dealloc,
    annotate_restrict_buffers,
    assume,
    dec_max_nreg,
    disable_warp_group_reg_alloc,
    fence_proxy_async,
    inc_max_nreg,
    likely,
    no_set_max_nreg,
    pdl_sync,
    pdl_trigger,
    set_max_nreg,
    tma_store_wait,
)
from tile_dsl.frontend.missing import missing_name
from tile_dsl.frontend.scalar_types import Pointer as ptr
from tile_dsl.frontend.values import ScalarType as dtype
from tile_dsl.language import fp8
from tile_dsl.language.branches import Else, If, Then, thread_return
from tile_dsl.language.debugging import device_assert, print
from tile_dsl.language.decorators import macro, prim_func
from tile_dsl.language.formulas import tile_grid, tile_range, zeros
from tile_dsl.language.launch import (
    Kernel,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    thread_binding,
    use_swizzle,
)
from tile_dsl.language.lists import TensorList
from tile_dsl.language.loops import (
    Parallel,
    Persistent,
    Pipelined,
    grid,
    loop_break,
    parallel,
    serial,
    unroll,
    vectorized,
)
from tile_dsl.language.memory import (
    Buffer,
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    const,
    dynamic,
    empty,
)
from tile_dsl.language.threads.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
)
from tile_dsl.language.threads.bits import (
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    dp4a,
    shift_left,
    shift_right,
    truncdiv,
    truncmod,
)
from tile_dsl.language.threads.extern import access_ptr, address_of, call_extern, evaluate, import_source
from tile_dsl.language.threads.functions import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    fma,
    fmod,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    popcount,
    pow,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from tile_dsl.language.threads.random import philox, rand
from tile_dsl.language.threads.scalars import (
    Cast,
    abs,
    align_up,
    all,
    any,
    cast,
    ceildiv,
    clamp,
    floordiv,
    floormod,
    fmul,
    if_then_else,
    index_to_coordinates,
    infinity,
    max,
    max_value,
    min,
    min_value,
    reinterpret,
)
from tile_dsl.language.threads.streams import rng_init, rng_rand, rng_rand_float
from tile_dsl.language.threads.warp_specialization import (
    alloc_barrier,
    async_copy,
    barrier_arrive,
    barrier_wait,
    cp_async_barrier_noinc,
    mbarrier_arrive,
    mbarrier_wait_parity,
    named_barrier_arrive,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    sync_threads,
    tma_copy,
    wait_wgmma,
    wgmma_gemm,
    ws,
)
from tile_dsl.language.threads.warps import (
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    tvm_warp_shuffle,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tile_dsl.language.tiles.arithmetic import (
    GemmWarpPolicy,
    all_of,
    any_of,
    cummax,
    cumsum,
    gemm,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tile_dsl.language.tiles.copies import clear, copy, fill, im2col, transpose
from tile_dsl.language.tiles.layouts import Fragment, Layout, annotate_layout
from tile_dsl.language.tiles.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from tile_dsl.language.tiles.views import make_tensor, reshape, view

bool = dtype("bool")
int4, uint4, float4_e2m1fn = dtype("int4"), dtype("uint4"), dtype("float4_e2m1fn")
int8 = dtype("int8")
int16 = dtype("int16")
int32 = dtype("int32")
int64 = dtype("int64")
uint8 = dtype("uint8")
uint16 = dtype("uint16")
uint32 = dtype("uint32")
uint64 = dtype("uint64")
float8_e4m3 = float8_e4m3fn = dtype("float8_e4m3fn")
float8_e5m2 = dtype("float8_e5m2")
float16 = dtype("float16")
bfloat16 = dtype("bfloat16")
float32 = dtype("float32")
float64 = dtype("float64")
half, float, double, int = float16, float32, float64, int32
short, long, uint = int16, int64, uint32

Serial, Unroll, Vectorized = serial, unroll, vectorized
symbolic, cdiv = dynamic, ceildiv
get_warp_idx_sync, call_pure_extern = get_warp_idx, call_extern
c2d_im2col, handle, fabs, nearbyint, Select = im2col, ptr, abs, round, if_then_else

__all__ = [
    "Buffer", "Cast", "Else", "Fragment", "FragmentBuffer", "GemmWarpPolicy", "If", "Kernel", "Layout", "LocalBuffer",
    "Parallel", "Persistent", "Pipelined", "Ref", "Select", "Serial", "SharedBuffer", "StridedTensor", "Tensor",
    "TensorList", "Then",
    "Unroll", "Vectorized", "abs", "access_ptr", "acos", "acosh", "address_of", "align_up", "all", "all_of", "all_sync",
    "alloc_barrier", "alloc_buffer", "alloc_fragment", "alloc_global", "alloc_local", "alloc_reducer", "alloc_shared",
    "alloc_var", "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio", "annotate_layout",
    "annotate_min_blocks_per_sm", "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "any", "any_of",
    "any_sync", "asin", "asinh", "assume", "async_copy", "atan", "atan2", "atanh", "atomic_add", "atomic_addx2",
    "atomic_addx4", "atomic_load", "atomic_max", "atomic_min", "ballot", "ballot_sync", "barrier_arrive",
    "barrier_wait", "bfloat16", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bool", "c2d_im2col",
    "call_extern", "call_pure_extern", "cast", "cdiv", "ceil", "ceildiv", "clamp", "clear", "clz", "const", "copy",
    "copysign", "cos", "cosh", "cp_async_barrier_noinc", "cummax", "cumsum", "dec_max_nreg", "device_assert",
    "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dynamic", "empty", "erf", "evaluate", "exp", "exp2",
    "exp10", "expm1", "fabs", "fence_proxy_async", "fill", "finalize_reducer", "float", "float4_e2m1fn", "float8_e4m3",
    "float8_e4m3fn", "float8_e5m2", "float16", "float32", "float64", "floor", "floordiv", "floormod", "fma", "fmod",
    "fmul", "fp8", "gemm", "get_block_binding", "get_block_bindings", "get_block_extent", "get_block_extents",
    "get_lane_idx", "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_thread_extents",
    "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync", "grid", "half", "handle", "if_then_else", "im2col",
    "import_source", "inc_max_nreg", "index_to_coordinates", "infinity", "int", "int4", "int8", "int16", "int32",
    "int64", "isfinite", "isinf", "isnan", "likely", "log", "log1p", "log2", "log10", "long", "loop_break", "macro",
    "make_tensor", "match_any_sync", "max", "max_value", "mbarrier_arrive", "mbarrier_wait_parity", "min", "min_value",
    "named_barrier_arrive", "nearbyint", "no_set_max_nreg", "parallel", "pdl_sync", "pdl_trigger", "philox", "popcount",
    "pow", "prim_func", "print", "ptr", "ptx_commit_group", "ptx_cp_async", "ptx_wait_group", "rand", "reduce",
    "reduce_absmax", "reduce_abssum", "reduce_max", "reduce_min", "reduce_sum", "reducer_init", "reducer_update",
    "reinterpret", "reshape", "rng_init", "rng_rand", "rng_rand_float", "round", "rsqrt", "serial", "set_max_nreg",
    "shfl_down", "shfl_sync", "shfl_up", "shfl_xor", "shift_left", "shift_right", "short", "shuffle_elect", "sigmoid",
    "sin", "sinh", "sqrt", "symbolic", "sync_threads", "sync_warp", "tan", "tanh", "thread_binding", "thread_return",
    "tile_grid", "tile_range",
    "tma_copy", "tma_store_wait", "transpose", "trunc", "truncdiv", "truncmod", "tvm_warp_shuffle", "uint", "uint4",
    "uint8", "uint16", "uint32", "uint64", "unroll", "use_swizzle", "vectorized", "view", "wait_wgmma",
    "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "wgmma_gemm",
    "ws", "zeros",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing_name("T", name, __all__)
