"""One description of each GPU architecture. The back ends, the cost model and the shipped operators all ask it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tile_dsl.ir.errors import UnsupportedError
from tile_dsl.targets.cost import Rates

INTERPRETER = "interpreter"  # Triton's, which runs on CPU tensors

WARP = 32
WARPGROUP = 128
MOST_THREADS = 1024
REGISTER_FILE = 65536
TENSOR_ROWS = 128  # of tensor memory
RESERVED_SHARED_BYTES = 1024  # what NVIDIA's driver keeps for each resident block

_KIB = 1024
_OCP_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")

# These rank tilings, and promise no times. Only Hopper's were fitted, to an H200.
_MMA = Rates(1024, 32, 10, iteration_delay=60, block_delay=2000, launch_delay=4000, exposed=0.1)
_WGMMA = Rates(2048, 56, 18, iteration_delay=30, block_delay=600, launch_delay=4000, exposed=0.1)
_PRODUCER = Rates(2350, 58.5, 24, 128, 39, 180, 2200, exposed=0.47, contention=0.06, port_bytes=168)
_TCGEN05 = _WGMMA._replace(multiplies=4096, block_delay=2000)
_FMA = Rates(64, 16, 10, iteration_delay=200, block_delay=600, launch_delay=4000, exposed=0.1)
_UNPACKING = Rates(2600, 56, 14, operations=33, launch_delay=740)


class Datasheet(NamedTuple):
    """Nominal figures of one GPU, for times in seconds. `multiplies` and `cache_bytes` are as in `Rates`."""

    name: str
    sms: int
    hertz: float
    multiplies: int
    cache_bytes: float
    memory_bandwidth: float

    @property
    def peak_flops(self) -> float:
        return 2 * self.multiplies * self.sms * self.hertz


_A100 = Datasheet("A100", 108, 1.41e9, 1024, 32, 2.0e12)
_A10 = Datasheet("A10", 72, 1.7e9, 512, 24, 0.6e12)
_L40S = Datasheet("L40S", 142, 2.5e9, 512, 24, 0.86e12)
_H100 = Datasheet("H100 SXM", 132, 1.83e9, 2048, 56, 3.35e12)


@dataclass(frozen=True, eq=False)
class Architecture:
    """A `has_` flag says that our back ends use the feature there. On Blackwell only Triton's uses TMA and tcgen05."""

    name: str
    shared_bytes: int  # the most that one block can have; AMD calls it LDS
    sms: int  # of a typical GPU, for compiling with no device; AMD calls them CUs
    wave: int = 32  # threads that run in step
    registers: int = 255  # of 32 bits, that a thread can have
    sm_threads: int = 2048  # the most threads, and blocks, that one of NVIDIA's SMs runs at a time
    sm_blocks: int = 32
    matrix_shape: tuple[int, int, int] = (16, 8, 16)  # M, N and K of the instruction for 16-bit floats
    operand_copies: int = 1  # RDNA keeps an operand in both halves of a wave
    float8_types: tuple[str, ...] = ()  # those that the hardware converts and multiplies; others are kept as bytes
    has_fnuz: bool = False  # its FP8 instructions take the flavour with no negative zero, and a bias one higher
    has_tf32: bool = True
    has_tma: bool = False  # with the mbarrier transactions and proxy fences that it needs
    has_wgmma: bool = False
    has_stmatrix: bool = False
    has_setmaxnreg: bool = False
    has_dependent_launch: bool = False
    tensor_columns: int = 0  # of tensor memory, where tcgen05 accumulates: each is 32 bits wide
    has_int8_tcgen05: bool = False  # elsewhere Triton multiplies int8 by mma.sync
    has_clusters: bool = False
    has_vector_atomics: bool = False
    stages: int = 3  # through Triton, a deeper pipeline only takes shared memory from other blocks
    k_pack: int = 1  # matrix instructions fed by one read of shared memory
    waves_per_eu: int = 1  # the waves that should share `registers`, so that one computes while another waits
    dies: int = 1  # XCDs: consecutive blocks go to different ones, and each has its own L2 cache
    has_float32_matrices: bool = False  # matrix instructions that keep all the digits of float32
    mma_rates: Rates = _MMA  # of a GEMM on tensor cores
    producer_rates: Rates = _PRODUCER  # of a persistent one that TMA feeds
    tcgen05_rates: Rates = _TCGEN05  # of one through Triton, where there is tensor memory
    fma_rates: Rates = _FMA  # of one without tensor cores
    unpacking_rates: Rates = _UNPACKING  # of one that unpacks an operand in registers, 4 bits in each operation
    datasheet: Datasheet = _A100  # of a GPU of this architecture, or of the nearest one that is listed

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_warpgroups(self) -> bool:
        return self.matrix_shape[0] == 64

    @property
    def has_tcgen05(self) -> bool:
        return self.tensor_columns > 0

    @property
    def has_triton_tma(self) -> bool:
        return self.has_tma or self.has_tcgen05

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """On one of NVIDIA's SMs. Each quarter of it deals its registers to whole warps, by eights for a thread."""
        warps = -(-threads // WARP)
        warps_by_registers = 4 * (REGISTER_FILE // 4 // (-(-registers // 8) * 8 * WARP))
        taken = -(-(shared_bytes + RESERVED_SHARED_BYTES) // 128) * 128
        by_memory = (self.shared_bytes + RESERVED_SHARED_BYTES) // taken
        return min(by_memory, min(warps_by_registers, self.sm_threads // WARP) // warps, self.sm_blocks)


_cdna = partial(
    Architecture,
    wave=64,
    registers=512,
    matrix_shape=(16, 16, 16),
    has_tf32=False,
    stages=2,
    waves_per_eu=2,
    has_float32_matrices=True,
)

_small_sm = partial(Architecture, sm_threads=1536, sm_blocks=24)
_blackwell = partial(Architecture, matrix_shape=(64, 8, 16), float8_types=_OCP_FLOAT8, stages=8, tensor_columns=512)

_ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        _cdna("gfx90a", 64 * _KIB, 104, k_pack=2),
        _cdna("gfx942", 64 * _KIB, 304, k_pack=2, has_tf32=True, has_fnuz=True, dies=8),
        _cdna("gfx950", 160 * _KIB, 256, matrix_shape=(16, 16, 32), float8_types=_OCP_FLOAT8, dies=8),
        Architecture(
            "gfx1100",
            64 * _KIB,
            48,
            registers=256,
            matrix_shape=(16, 16, 16),
            operand_copies=2,
            has_tf32=False,
            stages=2,
        ),
        Architecture("sm_80", 163 * _KIB, 108, stages=4),
        _small_sm("sm_86", 99 * _KIB, 82, sm_blocks=16, datasheet=_A10),
        _small_sm("sm_87", 163 * _KIB, 16, sm_blocks=16),
        _small_sm("sm_89", 99 * _KIB, 128, float8_types=_OCP_FLOAT8, datasheet=_L40S),
        Architecture(
            "sm_90a",
            227 * _KIB,
            132,
            matrix_shape=(64, 8, 16),
            float8_types=_OCP_FLOAT8,
            stages=8,
            has_tma=True,
            has_wgmma=True,
            has_stmatrix=True,
            has_setmaxnreg=True,
            has_dependent_launch=True,
            has_clusters=True,
            has_vector_atomics=True,
            mma_rates=_WGMMA,
            datasheet=_H100,
        ),
        _blackwell("sm_100", 227 * _KIB, 148, has_int8_tcgen05=True),
        _blackwell("sm_103", 227 * _KIB, 148),
        _blackwell("sm_110", 227 * _KIB, 20, sm_threads=1536, sm_blocks=24),
        _small_sm("sm_120", 99 * _KIB, 170, float8_types=_OCP_FLOAT8, datasheet=_L40S),
        _small_sm("sm_121", 99 * _KIB, 48, float8_types=_OCP_FLOAT8, datasheet=_L40S),
        Architecture(INTERPRETER, 227 * _KIB, 4, float8_types=_OCP_FLOAT8),
    )
}


def has_tcgen05(name: str) -> bool:
    """False also for a GPU that is not described here."""
    return name in _ARCHITECTURES and _ARCHITECTURES[name].has_tcgen05


def architecture_named(name: str) -> Architecture:
    if name not in _ARCHITECTURES:
        known = ", ".join(name for name in _ARCHITECTURES if name != INTERPRETER)
        raise UnsupportedError(
            f"The architecture {name!r} is not supported.",
            remedy=f"Use one of {known}, or run on CPU tensors.",
        )
    return _ARCHITECTURES[name]
