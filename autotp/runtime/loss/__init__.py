"""An output head fused with what is computed from its logits. ``runtime/loss/logits.py`` is the way in.

From the script down to the device:

- ``heads`` says which layers are heads, and ``product`` keeps the operands of one call.
- ``forms`` follows the ops that leave logits unmade, and ``reductions`` answers those that give a number a token.
- ``ledger`` collects the statistics behind those answers, for one backward.
- ``chunks`` computes statistics and gradients a chunk of tokens at a time, with the ``kernels``.
- For any other use, ``replay`` makes the logits after all, and ``promises`` carries gradients that bypass it.
"""
