"""Operations that the block runs together, on whole tiles."""
