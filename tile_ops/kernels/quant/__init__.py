"""Programs for quantised weights and 8-bit GEMMs."""
