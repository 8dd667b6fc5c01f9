"""Finds, in Triton's IR, a pattern that the ptxas of CUDA 12.8 and 12.9 compiles wrongly.

Where a warpgroup's matmul in a loop takes its left operand from registers that were set before the loop, ptxas may
reuse those registers after the first iteration.
"""

from __future__ import annotations

import re

_LOOP = re.compile(r"\bscf\.(for|while)\b")
_MATMUL_FROM_REGISTERS = re.compile(r"ttng\.warp_group_dot (%[\w.$-]+).*#ttg\.dot_op<")
_NAME = re.compile(r"%[\w.$-]+")


def keeps_operand_across_iterations(ttgir: str) -> bool:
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
