"""The derivatives of a formula, each of which is a formula again."""
