"""Checkpoints that open on any topology, in autotp's format and DeepSpeed's.

It may import optim and the layers below it.
"""
