"""Which thread holds each element of a fragment, and where each element of a shared tile lives."""
