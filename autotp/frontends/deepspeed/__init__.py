"""For users of DeepSpeed: its config files and its training loop. DeepSpeed itself is not needed."""
