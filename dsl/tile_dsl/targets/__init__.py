"""What a kernel is compiled for: one description of each GPU, the cost model, and the choice of back end."""

from tile_dsl.targets.architectures import Architecture, architecture_named
from tile_dsl.targets.cost import Cost, Rates, Work, launch_cost, multicast_pays

__all__ = ["Architecture", "Cost", "Rates", "Work", "architecture_named", "launch_cost", "multicast_pays"]
