"""The estimated time of a scheduled program."""
