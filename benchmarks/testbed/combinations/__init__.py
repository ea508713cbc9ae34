"""The sweep of combinations: two options that are each right can be wrong together.

``choices.py`` declares what can vary, and ``covering.py`` picks the combinations. ``building.py`` makes one's model and
batches, ``training.py`` compares it with one plain process, and ``shrinking.py`` finds the least case of a failure.
"""
