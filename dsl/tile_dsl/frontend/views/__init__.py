"""Buffers that name another's memory."""
