"""``compact_tokens``: decide for each forward which positions of its batch are computed.

- ``batches`` reads a forward's arguments on the host, and ``positions`` works out what can be left out.
- ``trial`` finds whether the model allows that, on the copy with made-up weights that ``made_up`` builds.
- ``choosing`` puts the two together. Its result is a ``Compaction``, which ``tensors/compaction.py`` describes.
- ``calls`` applies that to each module's call: by ``passes/compact/`` in a graph, and otherwise by ``rows``.
"""
