"""Mixins for the models of transformers. They import it, so they are imported only once such a model is met."""
