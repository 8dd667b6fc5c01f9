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
    mbarrier_expect_tx,
    no_set_max_nreg,
    pdl_sync,
    pdl_trigger,
    reads,
    sblock,
    set_max_nreg,
    tma_store_arrive,
    tma_store_wait,
    warpgroup_arrive,
    warpgroup_commit_batch,
    warpgroup_fence_operand,
    writes,
)
from tile_dsl.frontend.missing import Unavailable, missing_name
from tile_dsl.frontend.scalar_types import NAMED_TYPES
from tile_dsl.frontend.scalar_types import Pointer as ptr
from tile_dsl.frontend.tracer import PrimFunc
from tile_dsl.frontend.values import ScalarType as dtype
from tile_dsl.frontend.values import Value as PrimExpr
from tile_dsl.language import fp8, unavailable
from tile_dsl.language.annotations import annotate_compile_flags, annotate_pass_configs, annotate_safe_value, func_attr
from tile_dsl.language.bindings import thread_binding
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
from tile_dsl.language.meetings import (
    ClusterKernel,
    block_rank_in_cluster,
    cluster_arrive,
    cluster_sync,
    cluster_wait,
    get_cluster_dims,
    get_cluster_extent,
    get_cluster_extents,
    get_cluster_id,
    get_cluster_ids,
    get_cluster_size,
    sync_grid,
)
from tile_dsl.language.memory import (
    Buffer,
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    Var,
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
from tile_dsl.language.schedulers import BaseTileScheduler, PersistentTileScheduler, meta_class
from tile_dsl.language.threads import bits, rounding, vectors
from tile_dsl.language.threads.allreduce import (
    attr,
    comm_reducer,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    tvm_thread_allreduce,
)
from tile_dsl.language.threads.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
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
from tile_dsl.language.threads.builders import (
    EQ,
    GE,
    GT,
    LE,
    LT,
    NE,
    Add,
    And,
    Div,
    FloatImm,
    FloorDiv,
    FloorMod,
    IntImm,
    Max,
    Min,
    Mod,
    Mul,
    Not,
    Or,
    Sub,
)
from tile_dsl.language.threads.extern import (
    access_ptr,
    address_of,
    call_extern,
    evaluate,
    import_source,
    tvm_access_ptr,
    type_annotation,
)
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
    hypot,
    isfinite,
    isinf,
    isnan,
    ldexp,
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
from tile_dsl.language.threads.rounding import (
    fast_rcp,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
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
from tile_dsl.language.threads.tensor_cores import ptx_mma
from tile_dsl.language.threads.vectors import (
    Broadcast,
    Ramp,
    Shuffle,
    abs2,
    add2,
    extract_lane,
    fma2,
    ldg32,
    ldg64,
    ldg128,
    ldg256,
    lds32,
    lds64,
    lds128,
    max2,
    min2,
    mul2,
    stg32,
    stg64,
    stg128,
    stg256,
    sts32,
    sts64,
    sts128,
    sub2,
)
from tile_dsl.language.threads.warp_specialization import (
    alloc_barrier,
    async_copy,
    barrier_arrive,
    barrier_wait,
    cp_async_barrier_noinc,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_wait_parity,
    named_barrier_arrive,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    sync_threads,
    tma_copy,
    wait_wgmma,
    warpgroup_wait,
    wgmma_gemm,
    ws,
)
from tile_dsl.language.threads.warps import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from tile_dsl.language.tiles.combining import scan
from tile_dsl.language.tiles.copies import clear, copy, fill, im2col, transpose
from tile_dsl.language.tiles.layouts import Fragment, Layout, annotate_layout
from tile_dsl.language.tiles.matmuls import GemmWarpPolicy, gemm
from tile_dsl.language.tiles.ordering import argmax, argmin, sort, topk
from tile_dsl.language.tiles.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from tile_dsl.language.tiles.reductions import (
    all_of,
    any_of,
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from tile_dsl.language.tiles.sparse import gemm_sp
from tile_dsl.language.tiles.views import make_tensor, make_tensor_from_addr, match_buffer, reshape, view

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
float8_e4m3fnuz, float8_e5m2fnuz = dtype("float8_e4m3fnuz"), dtype("float8_e5m2fnuz")
float8_e8m0fnu, tfloat32 = dtype("float8_e8m0fnu"), dtype("tfloat32")
half, float, double, int = float16, float32, float64, int32
short, long, uint = int16, int64, uint32

Serial, Unroll, Vectorized = serial, unroll, vectorized
symbolic, cdiv = dynamic, ceildiv
get_warp_idx_sync, call_pure_extern = get_warp_idx, call_extern
c2d_im2col, handle, fabs, nearbyint, Select = im2col, ptr, abs, round, if_then_else
inline, break_loop, WarpSpecialize, wgmma_gemm_sp = macro, loop_break, ws, gemm_sp
alloc_cluster_barrier, cluster_arrive_relaxed = alloc_barrier, cluster_arrive

# The vector types; and names that Python would mangle inside a class, if they were written out.
globals().update({name: dtype(name) for name in NAMED_TYPES if name not in globals()}, **rounding.FAST_FUNCTIONS)
globals().update(__ldg=vectors.read_only_load, __ffs=bits.first_set_bit, __fns=bits.nth_set_bit)

__all__ = [
    "Add", "And", "BaseTileScheduler", "Broadcast", "Buffer", "Cast", "ClusterKernel", "Div", "EQ", "Else", "FloatImm",
    "FloorDiv", "FloorMod", "Fragment", "FragmentBuffer", "GE", "GT", "GemmWarpPolicy", "If", "IntImm", "Kernel", "LE",
    "LT", "Layout", "LocalBuffer", "Max", "Min", "Mod", "Mul", "NE", "Not", "Or", "Parallel", "Persistent",
    "PersistentTileScheduler", "Pipelined", "PrimExpr", "PrimFunc", "Ramp", "Ref", "Select", "Serial", "SharedBuffer",
    "Shuffle", "StridedTensor", "Sub", "Tensor", "TensorList", "Then", "Unroll", "Var", "Vectorized", "WarpSpecialize",
    "abs", "abs2", "access_ptr", "acos", "acosh", "activemask", "add2", "address_of", "align_up", "all", "all_of",
    "all_sync", "alloc_barrier", "alloc_buffer", "alloc_cluster_barrier", "alloc_fragment", "alloc_global",
    "alloc_local", "alloc_reducer", "alloc_shared", "alloc_var", "annotate_compile_flags",
    "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio", "annotate_layout", "annotate_min_blocks_per_sm",
    "annotate_pass_configs", "annotate_producer_reg_dealloc", "annotate_restrict_buffers", "annotate_safe_value", "any",
    "any_of", "any_sync", "argmax", "argmin", "asin", "asinh", "assume", "async_copy", "atan", "atan2", "atanh",
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_and", "atomic_cas", "atomic_exchange", "atomic_load",
    "atomic_max", "atomic_min", "atomic_or", "atomic_store", "atomic_xor", "attr", "ballot", "ballot_sync",
    "barrier_arrive", "barrier_wait", "bfloat16", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor",
    "block_rank_in_cluster", "bool", "break_loop", "c2d_im2col", "call_extern", "call_pure_extern", "cast", "cdiv",
    "ceil", "ceildiv", "clamp", "clear", "cluster_arrive", "cluster_arrive_relaxed", "cluster_sync", "cluster_wait",
    "clz", "comm_reducer", "const", "copy", "copysign", "cos", "cosh", "cp_async_barrier_noinc", "cummax", "cumsum",
    "dec_max_nreg", "device_assert", "disable_warp_group_reg_alloc", "double", "dp4a", "dtype", "dynamic", "empty",
    "erf", "evaluate", "exp", "exp10", "exp2", "expm1", "extract_lane", "fabs", "fast_rcp", "fence_proxy_async", "fill",
    "finalize_reducer", "float", "float16", "float32", "float4_e2m1fn", "float64", "float8_e4m3", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "floor", "floordiv", "floormod", "fma",
    "fma2", "fmod", "fmul", "fp8", "func_attr", "gemm", "gemm_sp", "get_block_binding", "get_block_bindings",
    "get_block_extent", "get_block_extents", "get_cluster_dims", "get_cluster_extent", "get_cluster_extents",
    "get_cluster_id", "get_cluster_ids", "get_cluster_size", "get_lane_idx", "get_thread_binding",
    "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_warp_group_idx", "get_warp_idx",
    "get_warp_idx_sync", "grid", "half", "handle", "hypot", "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp",
    "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub", "if_then_else", "im2col", "import_source", "inc_max_nreg",
    "index_to_coordinates", "infinity", "inline", "int", "int16", "int32", "int4", "int64", "int8", "isfinite", "isinf",
    "isnan", "ldexp", "ldg128", "ldg256", "ldg32", "ldg64", "lds128", "lds32", "lds64", "likely", "log", "log10",
    "log1p", "log2", "long", "loop_break", "macro", "make_tensor", "make_tensor_from_addr", "match_all_sync",
    "match_any_sync", "match_buffer", "max", "max2", "max_value", "mbarrier_arrive", "mbarrier_arrive_expect_tx",
    "mbarrier_expect_tx", "mbarrier_wait_parity", "meta_class", "min", "min2", "min_value", "mul2",
    "named_barrier_arrive", "nearbyint", "no_set_max_nreg", "parallel", "pdl_sync", "pdl_trigger", "philox", "popcount",
    "pow", "prim_func", "print", "ptr", "ptx_commit_group", "ptx_cp_async", "ptx_mma", "ptx_wait_group", "rand",
    "reads", "reduce",
    "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor", "reduce_bitxor", "reduce_max", "reduce_min",
    "reduce_sum", "reducer_init", "reducer_update", "reinterpret", "reshape", "rng_init", "rng_rand", "rng_rand_float",
    "round", "rsqrt", "sblock", "scan", "serial", "set_max_nreg", "shfl_down", "shfl_sync", "shfl_up", "shfl_xor",
    "shift_left", "shift_right", "short", "shuffle_elect", "sigmoid", "sin", "sinh", "sort", "sqrt", "stg128", "stg256",
    "stg32", "stg64", "sts128", "sts32", "sts64", "sub2", "symbolic", "sync_grid", "sync_threads", "sync_warp",
    "syncthreads_and", "syncthreads_count", "syncthreads_or", "tan", "tanh", "tfloat32", "thread_binding",
    "thread_return", "tile_grid", "tile_range", "tma_copy", "tma_store_arrive", "tma_store_wait", "topk", "transpose",
    "trunc", "truncdiv", "truncmod", "tvm_access_ptr", "tvm_thread_allreduce", "tvm_warp_shuffle",
    "tvm_warp_shuffle_down", "tvm_warp_shuffle_up", "type_annotation", "uint", "uint16", "uint32", "uint4", "uint64",
    "uint8", "unroll", "use_swizzle", "vectorized", "view", "wait_wgmma", "warp_reduce_bitand", "warp_reduce_bitor",
    "warp_reduce_max", "warp_reduce_min", "warp_reduce_sum", "warpgroup_arrive", "warpgroup_commit_batch",
    "warpgroup_fence_operand", "warpgroup_wait", "wgmma_gemm", "wgmma_gemm_sp", "writes", "ws", "zeros",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in unavailable.NAMES:
            return Unavailable(f"T.{name}")
        if name.startswith("_") and (plain := name[name.find("__", 1) :]) in globals() and not name.endswith("_"):
            return globals()[plain]  # as `T.__exp` is spelt inside a class
        raise missing_name("T", name, __all__)
