"""The names of TileLang's language that we cannot honour."""

_BLACKWELL = """alloc_tmem deallocate_tmem
    alloc_tcgen05_instr_desc alloc_tcgen05_instruction_desc alloc_tcgen05_smem_desc
    initialize_tcgen05_descriptor tcgen05_after_thread_sync tcgen05_before_thread_sync tcgen05_cp_warpx4 tcgen05_gemm
    tcgen05_gemm_blockscaled tcgen05_gemm_sp tcgen05_mma_arrive tcgen05_sf_warp_transpose gemm_blockscaled
    mma_gemm_blockscaled make_blockscaled_gemm_layout tma_gather4 tma_gather4_bytes tma_scatter4 tma_load_2sm
    clc_try_cancel clc_try_cancel_multicast clc_is_canceled clc_get_first_ctaid_x clc_get_first_ctaid_y
    clc_get_first_ctaid_z"""
_RAW_INSTRUCTIONS = """alloc_descriptor alloc_wgmma_desc create_tma_descriptor increase_descriptor_offset
    initialize_wgmma_descriptor tma_load copy_cluster ptx_arrive_cluster_barrier ptx_ldmatrix ptx_mma_sp
    ptx_wgmma_sp_rs ptx_wgmma_sp_ss wgmma_mma tcgen05_mma ptx_wgmma_rs ptx_wgmma_ss
    ptx_cp_async_bulk mma_fill mma_store"""
_COMPILER_INTERNALS = """CUDASourceCodeKernel call_intrin call_packed launch_thread env_thread decl_buffer
    annotate_ws_schedule annotate_ws_pipeline_depth ws_op WSID WSPipeline WSRole WSSchedule WSScope WSSync"""

_EMITTERS = """SparseTensorCoreIntrinEmitter TCGEN05DescriptorParams TCGEN05TensorCoreIntrinEmitter
    TensorCoreIntrinEmitterSM120 TensorCoreIntrinEmitterWithLadderTransform WGMMADescriptorParams
    WGMMATensorCoreIntrinEmitter WGSparseTensorCoreIntrinEmitter"""
_RAW_BARRIERS = """create_barriers ptx_arrive_barrier ptx_arrive_barrier_expect_tx ptx_cp_async_barrier
    ptx_fence_barrier_init ptx_init_barrier_thread_count ptx_wait_barrier"""
_TVM_NODES = """AnyDType Assert BufferLoad Call CommReducer IterVar JITFunc KernelLaunchFrame Let PartialFragment Ptr
    Range SizeVar StringImm While allocate buffer_store let"""

NAMES = frozenset(
    " ".join((_BLACKWELL, _RAW_INSTRUCTIONS, _RAW_BARRIERS, _EMITTERS, _COMPILER_INTERNALS, _TVM_NODES)).split()
)
