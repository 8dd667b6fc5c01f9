"""What a kernel that Triton has compiled for an NVIDIA GPU uses."""

from __future__ import annotations

import re
from dataclasses import dataclass

# The matmuls, and the asynchronous copies of 16 bytes or more.
_TELLING = re.compile(r"tcgen05\.mma|wgmma\.mma_async|mma\.sync|cp\.async\.bulk\.tensor|cp\.async\.cg")


@dataclass(frozen=True)
class Usage:
    """`registers` and `spilled_bytes` are a thread's. `stages` is 0 without a pipelined loop."""

    stages: int
    failed_to_pipeline: bool
    does_without: str | None  # the matrix instruction that would be compiled wrongly, and why
    shared_bytes: int
    tensor_columns: int
    registers: int
    spilled_bytes: int
    instructions: frozenset[str]

    @property
    def has_tcgen05(self) -> bool:
        return "tcgen05.mma" in self.instructions

    @property
    def loads_ahead(self) -> bool:
        return any(name.startswith("cp.async") for name in self.instructions)


def telling_instructions(ptx: str) -> frozenset[str]:
    return frozenset(_TELLING.findall(ptx))
