"""Rewrites the syntax tree of a function, so that running it traces it."""
