"""What runs in and around forward: compiled regions, split tensors, the fused loss, the accessors.

It may import zero and the layers below it.
"""
