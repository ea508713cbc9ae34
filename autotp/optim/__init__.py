"""autotp's optimizers, and what other optimizers need in order to train a sharded model.

It may import runtime and the layers below it.
"""
