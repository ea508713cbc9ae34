"""Products in float8: which ones, with which scales, and on which kernels."""
