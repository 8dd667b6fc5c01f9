"""Layers of experts in other people's models. Nothing here imports transformers."""
