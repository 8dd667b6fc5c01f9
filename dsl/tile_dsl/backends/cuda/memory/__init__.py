"""Shared memory and its barriers, addresses, TMA, and the epilogue's stores."""
