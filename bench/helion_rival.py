"""Helion as a rival of the formulas. It is imported on first use, in a child process.

Written for Helion 1.5.0. Releases 1.5.1 to 1.6.1 cannot be imported beside torch 2.11.
"""

from __future__ import annotations

import importlib
import logging
import os
from functools import cache, cached_property
from typing import Any

import torch


@cache
def _allow_interpreting_on_cpu() -> None:
    """Helion interprets a product by `torch.mm` with an `out_dtype`, which torch has only for GPUs."""
    torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))


class Kernel:
    """A function of `helion_kernels`, for one set of sizes. It never tunes unless it is told to.

    With no `configuration`, which is JSON, it takes Helion's own guess. On the CPU, Helion interprets it.
    """

    def __init__(self, name: str, device: str, configuration: str = "") -> None:
        self._name, self._device, self.configuration = name, device, configuration
        self._arguments: tuple[object, ...] = ()

    def __call__(self, *arguments: object) -> Any:
        self._arguments = arguments
        return self._kernel(*arguments)

    @cached_property
    def _kernel(self) -> Any:
        helion = importlib.import_module("helion")
        if self._device == "cpu":
            _allow_interpreting_on_cpu()
            return self._made(ref_mode=helion.RefMode.EAGER)
        if self.configuration:
            return self._made(config=helion.Config.from_json(self.configuration))
        return self._made(autotune_effort="none")

    def _made(self, **settings: object) -> Any:
        helion, kernels = (importlib.import_module(name) for name in ("helion", "bench.helion_kernels"))
        seeds = [
            helion.Config(block_sizes=sizes, num_warps=warps, num_stages=stages)
            for sizes, warps, stages in kernels.SEEDS.get(self._name, ())
        ]
        return helion.kernel(
            getattr(kernels, self._name),
            static_shapes=True,
            fast_math=True,
            ignore_warnings=[helion.exc.TensorOperationInWrapper],
            autotune_seed_configs=seeds,
            autotune_log_level=logging.WARNING,
            **settings,
        )

    def tuned(self, seconds: int) -> Kernel:
        """Searches on the last call's arguments. Compiles that have begun when the time is up may still finish."""
        # A search that converges early times its finalists again, whatever the budget: by default for 5 s each.
        os.environ.setdefault("HELION_AUTOTUNE_FINAL_REBENCHMARK_TARGET_MS", "200")
        searching = self._made(
            autotune_budget_seconds=seconds,
            # It starts from guesses and seeds. `full` starts from 100 random points, on which a minute would be spent.
            autotune_effort="quick",
            autotune_max_generations=100,  # the budget ends the search, unless it converges
            autotune_compile_timeout=max(15, seconds // 4),
            # The forked compilers do not touch CUDA. A spawned process runs the candidates, and takes their crashes.
            autotune_precompile="fork",
            autotune_precompile_jobs=len(os.sched_getaffinity(0)),
            autotune_benchmark_subprocess=True,
            autotune_ignore_errors=True,
            autotune_progress_bar=False,
            autotune_random_seed=0,
        )
        return Kernel(self._name, self._device, searching.autotune(self._arguments).to_json())
