"""From Python functions to programs: AST rewriting and tracing."""
