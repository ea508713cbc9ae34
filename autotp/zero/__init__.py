"""The runtime of ZeRO and mixed precision: what crosses the regions of a step."""
