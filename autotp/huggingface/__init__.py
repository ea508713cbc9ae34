"""transformers' model folders, read and written a slice or a tensor at a time."""
