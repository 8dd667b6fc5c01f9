"""Mixins for the layers of plain torch models. Nothing here imports transformers."""
