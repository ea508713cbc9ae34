"""An output head fused with what is computed from its logits. ``autotp/logits.py`` is the way in."""
