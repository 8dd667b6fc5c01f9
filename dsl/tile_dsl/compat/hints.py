"""Hints for other compilers. This one works such things out itself, so they change nothing."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

V = TypeVar("V")


def disable_warp_group_reg_alloc() -> None:
    """A hint: registers are shared out among thread groups as the schedule needs."""


def annotate_l2_hit_ratio(l2_hit_ratio_map: Mapping[Any, float]) -> None:
    """A hint: nothing is pinned in the L2 cache."""


def annotate_min_blocks_per_sm(n: int) -> None:
    """A hint: the number of resident blocks follows from registers and shared memory."""


def annotate_restrict_buffers(*buffers: Any) -> None:
    """A hint: arguments that share memory are always found, at the call."""


def pdl_sync() -> None:
    """Not needed: a kernel whose start overlaps the one before always waits for it before touching memory."""


def pdl_trigger() -> None:
    """A hint: the compiler says when the next kernel may start."""


def assume(cond: Any) -> None:
    """A hint: the kernel is right whether or not `cond` holds."""


def likely(cond: V) -> V:
    """`cond` itself."""
    return cond


def reads(*regions: Any) -> None:
    """A hint: what a statement touches is worked out from the statement."""


def sblock(name: str = "", no_realize: bool = False) -> AbstractContextManager[None]:
    """A block of statements, which run as they would without it."""
    return nullcontext()


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Not needed: `T.tma_copy` tells its barrier how many bytes to expect."""


def warpgroup_fence_operand(buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None) -> None:
    """Not needed: the compiler knows which registers a matmul in flight uses."""


def warpgroup_arrive() -> None:
    """Not needed: each matmul is fenced and committed by itself."""


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """A hint. Registers are shared among thread groups by what their fragments need."""


def inc_max_nreg(reg_count: int) -> None:
    """A hint, as `T.set_max_nreg` is."""


def no_set_max_nreg() -> None:
    """A hint, as `T.set_max_nreg` is."""


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """A hint, as `T.set_max_nreg` is."""


def fence_proxy_async() -> None:
    """Not needed: the compiler fences ordinary writes before TMA or wgmma touches them."""


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Not needed: a store by `T.tma_copy` has read its tile when it returns."""


writes, warpgroup_commit_batch, tma_store_arrive = reads, warpgroup_arrive, fence_proxy_async
dec_max_nreg, annotate_consumer_reg_alloc = inc_max_nreg, annotate_producer_reg_dealloc
