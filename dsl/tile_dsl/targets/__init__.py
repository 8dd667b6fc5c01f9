"""What a kernel is compiled for: one description of each GPU, and the choice of back end."""

from tile_dsl.targets.architectures import Architecture, architecture_named

__all__ = ["Architecture", "architecture_named"]
