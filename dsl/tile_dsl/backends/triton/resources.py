"""What a kernel that Triton has compiled for an NVIDIA GPU uses."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The matmuls, and the copies to shared memory, that say which generation's hardware is in use.
_TELLING = re.compile(r"tcgen05\.mma|wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor|cp\.async(?=\.c[ag])")


@dataclass(frozen=True)
class Usage:
    """`registers` and `spilled_bytes` are a thread's. `stages` is 0 without a pipelined loop."""

    stages: int
    failed_to_pipeline: bool
    shared_bytes: int
    tensor_columns: int
    registers: int
    spilled_bytes: int
    instructions: frozenset[str]


def telling_instructions(ptx: str) -> frozenset[str]:
    return frozenset(_TELLING.findall(ptx))
