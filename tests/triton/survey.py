"""Compiles the shipped kernels for GPUs that need not be present, and checks the assembly.

    python -m tests.triton.survey [--targets hip:gfx942 cuda:sm_86 triton:sm_90a] [--match attention]

Each operator is called on CPU tensors of a realistic size, so that it chooses its tiles for the target as it would on
the GPU. Nothing is launched. Every kernel must fit, multiply on matrix instructions, load 16 bytes at a time, and not
spill. A case named "wide" may spill, and one named "fp32" may use plain multiplications. Under "auto", a matmul must
have tcgen05 and TMA, unless `WITHOUT_TCGEN05` names its case.
"""

import argparse
import ast
import os
import re
import sys
from pathlib import Path
from unittest import mock

import tile_ops.kernels
from tile_dsl import TileError
from tile_dsl.backends.interface import Assumptions
from tile_dsl.ir.stmt import Gemm
from tile_dsl.ir.visit import walk
from tile_dsl.runtime import _launcher
from tile_dsl.runtime.compilation import backend_for
from tile_dsl.runtime.placement import Placement, _with_views
from tile_dsl.targets import architecture_named
from tile_dsl.targets.selection import parse_target

from .shipped_cases import CASES

AMD = ["hip:gfx90a", "hip:gfx942", "hip:gfx950", "hip:gfx1100"]
NVIDIA = ["cuda:sm_80", "cuda:sm_86", "cuda:sm_89", "cuda:sm_90a", "cuda:sm_100", "cuda:sm_120"]
NVIDIA += ["auto:sm_100", "auto:sm_103"]
WITHOUT_TCGEN05 = re.compile(r"fp32|skinny|reordered|^decode( paged)?$|^quant (nf4|mxfp4)$")
MATRIX_INSTRUCTION = re.compile(r"v_mfma|v_wmma|mma\.sync|wgmma\.mma|tcgen05\.mma")
_SIXTEEN_BYTES = r"(v4\.[bufs]32|v2\.[bufs]64|v8\.[bufs]32|v4\.[bufs]64)"
WIDE_LOAD = re.compile(
    rf"_load_(lds_)?(dwordx4|b128)|ld\.global[.\w:]*\.{_SIXTEEN_BYTES}|cp\.async\.bulk|cp\.async\.c[ag].*, (16|0x10)"
)
WIDE_STORE = re.compile(rf"_store_(dwordx4|b128)|st\.global[.\w:]*\.{_SIXTEEN_BYTES}")
# These read fewer than 16 bytes, or scattered ones, for each 16 that they write.
JUDGED_BY_STORES = ("dequantize_weight", "dequantize_tiles", "gather_columns", "clear_after")
MOVING_ONLY_INDICES = ("route", "cut_into_tiles")


def builds_for(target, call):
    """The compiler and the assumptions of each kernel that `call` launches for the first time.

    Those kernels do nothing from then on, so this needs a process of its own.
    """
    builds = []

    def record(placement, *assumptions):
        builds.append((placement._compiler, _with_views(placement._compiler.program, Assumptions(*assumptions))))
        return _launcher.PythonBuild([], None)

    on_cpu = f"{dict(cuda='emulator', hip='triton').get(target.kind, target.kind)}:{target.architecture}"
    with mock.patch.dict(os.environ, TILE_TARGET=on_cpu), mock.patch.object(Placement, "load", record):
        call()
    return builds


def faults_of(case, compiler, assumptions, target):
    try:
        remarks = [remark.message for remark in compiler.compile(target, assumptions, target).remarks]
        chosen, _ = compiler.choose(target, assumptions)
        assembly = backend_for(chosen).assembly(compiler.lower(chosen, assumptions), chosen, compiler.options)
    except TileError as error:
        return [error.message[:300]]
    pattern = "kept in global memory|failed to|does without" + "|spill" * ("wide" not in case)
    objections = [remark for remark in remarks if "without tcgen05" in remark]
    faults = [remark for remark in remarks if re.search(pattern, remark) and remark not in objections]
    lacks_int8 = case == "scaled_mm int8" and not architecture_named(target.architecture).has_int8_tcgen05
    faults += objections * (not (lacks_int8 or WITHOUT_TCGEN05.search(case)))
    if target.kind == "auto" and chosen.kind == "triton" and "cp.async.bulk.tensor" not in assembly:
        faults.append("no TMA")
    multiplies = any(isinstance(stmt, Gemm) for stmt in walk(compiler.program.launches))
    if multiplies and "fp32" not in case and not MATRIX_INSTRUCTION.search(assembly):
        faults.append("no matrix instruction")
    wide = WIDE_STORE if compiler.program.name in JUDGED_BY_STORES else WIDE_LOAD
    if compiler.program.name not in MOVING_ONLY_INDICES and not wide.search(assembly):
        faults.append("does not move 16 bytes at a time")
    return faults


def shipped_kernels():
    modules = (ast.parse(path.read_text()) for path in Path(tile_ops.kernels.__file__).parent.rglob("*.py"))
    functions = (node for module in modules for node in module.body if isinstance(node, ast.FunctionDef))
    return {node.name for node in functions if any(".jit" in ast.unparse(each) for each in node.decorator_list)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="+", default=AMD + NVIDIA)
    parser.add_argument("--match", default="", help="a regular expression for the names of cases")
    options = parser.parse_args()
    built = failed = 0
    for target in map(parse_target, options.targets):
        for case in (case for case in CASES if re.search(options.match, case)):
            for compiler, assumptions in builds_for(target, CASES[case]):
                faults = faults_of(case, compiler, assumptions, target)
                built, failed = built + 1, failed + bool(faults)
                print(f"{target}  {case}  {compiler.program.name}: {'; '.join(faults) or 'ok'}", flush=True)
    print(f"{built - failed} of {built} programs are in order")
    return bool(failed) or not built


def unreached():
    """The shipped kernels that no case launches. Some run only on Hopper."""
    hopper = parse_target("cuda:sm_90a")
    return shipped_kernels() - {each.program.name for call in CASES.values() for each, _ in builds_for(hopper, call)}


if __name__ == "__main__":
    sys.exit(main())
