"""Optimizers that make one pass for the gradient norm and one for the update."""
