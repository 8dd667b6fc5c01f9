"""The Python state that a trace may have read, and a quick test that it is still the same.

`paths` lists what a function's bytecode reaches for, `walker` follows that through live objects, `tensors` watches the
torch calls of the trace itself, and `checks` turns all that they find into one function.
"""

from tile_dsl.jit.reads.checks import Checks
from tile_dsl.jit.reads.recording import Recording

__all__ = ["Checks", "Recording"]
