"""Writes launches as the source of a tile program."""
