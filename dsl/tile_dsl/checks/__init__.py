"""Refusals of programs that have no one meaning. Each names the user's line."""
