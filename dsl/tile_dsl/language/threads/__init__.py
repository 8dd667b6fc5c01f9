"""Operations that each thread runs for itself."""
