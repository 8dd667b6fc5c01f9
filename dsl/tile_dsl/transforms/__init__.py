"""Target-independent rewrites of the IR."""
