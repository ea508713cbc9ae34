"""transformers' model folders, read by slices and written a tensor at a time, and PEFT's adapters.

It may import checkpoint and the layers below it.
"""
