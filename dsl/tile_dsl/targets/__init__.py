"""What a kernel is compiled for: one description of each GPU, the cost model, and the choice of back end."""

from tile_dsl.targets.architectures import Architecture, architecture_named
from tile_dsl.targets.cost import MULTICAST_COST, Cost, Rates, Work, launch_cost, multicast_pays, straddling_cost
from tile_dsl.targets.machines import Machine, describe_machine

__all__ = [
    "MULTICAST_COST",
    "Architecture",
    "Cost",
    "Machine",
    "Rates",
    "Work",
    "architecture_named",
    "describe_machine",
    "launch_cost",
    "multicast_pays",
    "straddling_cost",
]
