"""Choose which weights to split, explain the choice and price it."""
