"""Interprets a generated program's source with numpy. It shares no code with the compiler.

Threads, and the iterations of a parallel loop, run together as lanes under a mask.
"""

from .statements import interpret
from .values import Fault, Illegal, require

__all__ = ["Fault", "Illegal", "interpret", "require"]
