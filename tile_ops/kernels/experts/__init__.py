"""A mixture of experts. A *pair* is a token with one of its experts; its *slot* is its place in the experts' order."""
