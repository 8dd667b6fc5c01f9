"""From a file's text to one of its kernels, traced, without running the file's script. Only workers do this."""
