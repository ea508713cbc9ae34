"""Find the means over labels that a forward takes, and count their labels. ``zero/label_shares.py`` weighs them."""
