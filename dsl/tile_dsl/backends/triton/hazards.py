"""Finds, in Triton's IR, the matmuls that are known to be compiled wrongly."""

from __future__ import annotations

import re

_LOOP = re.compile(r"\bscf\.(for|while)\b")
_MATMUL_FROM_REGISTERS = re.compile(r"ttng\.warp_group_dot (%[\w.$-]+).*#ttg\.dot_op<")
_NAME = re.compile(r"%[\w.$-]+")
_HALF_HEIGHT_MATMUL = re.compile(
    r"tc_gen5_mma .* : !ttg\.memdesc<64x[^>]*tensor_memory.*memdesc<64x(\d+)x[fi]32, #tmem"
)
_WIDEST_INSTRUCTION = 256


def splits_rows_of_tensor_memory(ttgir: str) -> bool:
    """A wider accumulator of 64 rows lies in both halves of tensor memory, and a left operand there in only one."""
    return any(int(columns) > _WIDEST_INSTRUCTION for columns in _HALF_HEIGHT_MATMUL.findall(ttgir))


def keeps_operand_across_iterations(ttgir: str) -> bool:
    """Where wgmma's left operand was set before a loop, ptxas 12.8 and 12.9 may reuse its registers inside."""
    loops: list[tuple[int, int]] = []  # the indentation and the line of each open one
    defined: dict[str, int] = {}
    for number, line in enumerate(ttgir.splitlines()):
        indentation = len(line) - len(line.lstrip())
        if not line.lstrip().startswith(("} do", "^")):
            loops = [loop for loop in loops if loop[0] < indentation]
        if _LOOP.search(line):
            loops.append((indentation, number))
        if (matmul := _MATMUL_FROM_REGISTERS.search(line)) and loops and defined.get(matmul[1], 0) <= loops[-1][1]:
            return True
        if line.lstrip().startswith("%"):
            defined |= dict.fromkeys(_NAME.findall(line.partition(" = ")[0]), number)
    return False
