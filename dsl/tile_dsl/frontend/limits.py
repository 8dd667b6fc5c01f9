"""Limits on a program's size, set well above real use, so that a runaway trace is refused within seconds."""

STATEMENTS = 50_000  # after macros and Python loops are unrolled
PYTHON_STEPS = 100_000  # macro calls and iterations of unrolled loops, all together
NESTING = 64  # run-time loops and branches inside one another
MACRO_DEPTH = 32
THREADS = 1024
TILE_ELEMENTS = 1 << 20  # of one shared tile or fragment
LOCAL_ELEMENTS = 1 << 14
RANK = 8
STAGES = 64

# An expression is bound to a variable once it has this many nodes. Where that cannot be done (outside T.Kernel) it
# may grow to EXPRESSION_NODES.
INLINE_NODES = 128
EXPRESSION_NODES = 320
