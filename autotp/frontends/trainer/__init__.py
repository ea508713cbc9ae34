"""transformers' ``Trainer`` and its subclasses, on a parallel model."""
