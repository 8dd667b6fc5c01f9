"""Matmuls on tensor cores: the choice of instruction, its operands, and the waits for it."""
