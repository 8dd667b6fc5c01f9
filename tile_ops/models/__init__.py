"""Puts the shipped operators into a model that someone else wrote."""

from tile_ops.compat.pickles import register_moved_mixins
from tile_ops.models.accelerating import accelerate, restore
from tile_ops.models.reporting import Entry, Report, report

__all__ = ["Entry", "Report", "accelerate", "report", "restore"]

register_moved_mixins()
