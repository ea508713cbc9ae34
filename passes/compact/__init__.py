"""The pass behind ``compact_tokens``: what treats each token by itself runs on the distinct real tokens only.

Unlike the other passes it rewrites Dynamo's graph, before autograd. A token that several rows share then gets the sum
of their gradients from the backward of ``index_select``, and no op needs a second rule.
"""
