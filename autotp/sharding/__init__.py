"""Turn a model into one rank's part of it, and do so again for a copy of it or after a change of its vocabulary.

It may import huggingface and the layers below it.
"""
