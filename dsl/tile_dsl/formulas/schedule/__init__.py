"""Rewrites a formula into launches, and chooses their tiles."""
