"""ZeRO, mixed precision and offload: lending weights, reducing gradients, scaling the loss. Start at coordinator.py.

It may import planner and the layers below it.
"""
