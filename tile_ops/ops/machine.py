"""The device that an operator chooses its tiles for."""

from __future__ import annotations

from functools import cache

import torch

import tile_dsl
from tile_dsl import cdiv
from tile_dsl.library import target_override
from tile_dsl.targets import Machine, Rates, describe_machine

CPU_RATES = Rates(24, 8, 4, iteration_delay=200, block_delay=200, launch_delay=20000, exposed=0.1)  # of one core


def machine_for(device: torch.device) -> Machine:
    return describe_machine(tile_dsl.resolve_target(None, device), device)


def machine_of(tensor: torch.Tensor) -> Machine:
    """For use at every call: asking the device takes longer than a launch."""
    return _remembered(tensor.device, target_override())


@cache
def _remembered(device: torch.device, target: bytes | None) -> Machine:
    return machine_for(device)


def fewest_workers(tiles: int, slots: int) -> int:
    """The fewest persistent blocks that need no further wave: each then has more of the cache's bandwidth and power."""
    workers: int = cdiv(tiles, cdiv(tiles, slots))
    return workers
