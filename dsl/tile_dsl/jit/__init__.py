"""Kernel objects, in the eager, lazy and per-thread styles: their options, their specialisation and their calls."""
