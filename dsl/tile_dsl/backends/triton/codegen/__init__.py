"""Emits Triton source."""
