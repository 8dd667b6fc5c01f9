"""A tile language whose kernels are PyTorch operators: `import tile_dsl`, `import tile_dsl.language as T`."""

import importlib
import sys
from typing import TYPE_CHECKING

from tile_dsl import autotuner, contrib, language, layout, library, math, profiler, targets, testing, utils
from tile_dsl.autotuner import autotune
from tile_dsl.backends.cache import disable_cache, enable_cache, is_cache_enabled
from tile_dsl.compat.pass_configs import PassConfigKey
from tile_dsl.frontend.missing import MissingModuleFinder, Unavailable, missing_name
from tile_dsl.frontend.values import ScalarType as DataType
from tile_dsl.ir.errors import InternalError, ProgramError, TileError, UnsupportedError
from tile_dsl.jit.custom_op import custom_op
from tile_dsl.jit.decorator import compile, jit
from tile_dsl.jit.kernel import JITKernel
from tile_dsl.jit.per_thread import kernel, num_programs, num_threads, program_id, thread_id
from tile_dsl.language.formulas import tile_grid, tile_range
from tile_dsl.layout import Fragment, Layout
from tile_dsl.math import cdiv, next_power_of_2
from tile_dsl.ported.engine import lower, par_compile
from tile_dsl.ported.env import env
from tile_dsl.ported.modules import TOP_LEVEL, PortedModuleFinder, offer_ported_names
from tile_dsl.profiler import Profiler, TensorSupplyType
from tile_dsl.runtime.precompilation import compile_ahead
from tile_dsl.targets.selection import resolve_target, triton_architecture
from tile_dsl.utils.log import logger, set_log_level

__all__ = [
    "DataType",
    "Fragment",
    "InternalError",
    "JITKernel",
    "Layout",
    "PassConfigKey",
    "Profiler",
    "ProgramError",
    "TensorSupplyType",
    "TileError",
    "UnsupportedError",
    "autotune",
    "autotuner",
    "cdiv",
    "compile",
    "compile_ahead",
    "contrib",
    "custom_op",
    "disable_cache",
    "enable_cache",
    "env",
    "is_cache_enabled",
    "jit",
    "kernel",
    "language",
    "layout",
    "library",
    "logger",
    "lower",
    "math",
    "next_power_of_2",
    "num_programs",
    "num_threads",
    "par_compile",
    "profiler",
    "program_id",
    "resolve_target",
    "set_log_level",
    "targets",
    "testing",
    "thread_id",
    "tile_grid",
    "tile_range",
    "tools",
    "triton_architecture",
    "utils",
]

__version__ = "0.1.0"

sys.meta_path += [PortedModuleFinder, MissingModuleFinder]
sys.modules["tile_dsl.env"] = env

if TYPE_CHECKING:
    from tile_dsl import tools
else:

    def __getattr__(name):
        if name in (
            "tools",
            *TOP_LEVEL,
        ):  # the tools load all of the CUDA passes, which a hit in the cache does not need
            return importlib.import_module(f"tile_dsl.{name}")
        if name in ("build_date", "deprecated"):
            return getattr(utils, name)
        if name.startswith("register_") and "postproc" in name:
            return Unavailable(f"tile_dsl.{name}")
        raise missing_name("tile_dsl", name, __all__)

    offer_ported_names()
