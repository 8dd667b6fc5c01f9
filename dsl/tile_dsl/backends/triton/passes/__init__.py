"""Rewrites that leave only what Triton can express."""
