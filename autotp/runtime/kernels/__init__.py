"""Kernels that a model calls as Python functions, where no op would show them to the passes."""
