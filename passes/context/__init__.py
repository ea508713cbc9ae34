"""Context parallelism: each rank of a cp group computes a stripe of the tokens.

``stripes.py`` says which part of a tensor a rank holds, and ``moves.py`` changes that. ``choosing.py`` reads the ops'
rules to decide how one op runs, ``local.py`` and ``attention.py`` run it, and ``graphs.py`` does both for a graph.
The result is a graph at the shapes of one stripe, which the tensor-parallel pass then splits as it would any other.
"""
