"""The Triton kernels of the optimizers and of the fused loss. Triton is optional, and only they need it.

It imports nothing from the rest of autotp.
"""
