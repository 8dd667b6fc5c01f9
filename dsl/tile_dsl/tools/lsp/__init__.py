"""`tile-ops lsp`, the language server. The server only parses a file; whatever is evaluated, a worker evaluates."""
