"""Frozen weights that bitsandbytes or torchao has quantized, in one form that can be split.

A weight becomes bytes of the shape (outputs, blocks, bytes of a block). A block has its codes and then its float32
scale, so any cut of the first two dimensions falls between quantization blocks.
"""
