"""Fused kernels that a model calls as Python functions, given the form of ops so that the passes can see them."""
