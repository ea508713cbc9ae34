"""A model in, a plan and its costs out. It needs no process group.

It may import core and passes.
"""
