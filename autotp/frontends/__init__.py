"""Other libraries' ways to train: Trainer, the torch.compile backend, DeepSpeed's config and engine.

It may import api and the layers below it.
"""
