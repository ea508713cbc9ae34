"""float16's loss scale: its value, and the paths by which a gradient must pass through it."""
