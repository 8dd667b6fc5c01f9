"""The dense matmuls: `matmul`, `matmul_relu` and `linear`."""
