"""Small neural networks, as compiled kernels."""
