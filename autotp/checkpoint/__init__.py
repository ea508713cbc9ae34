"""Checkpoints that open on any topology. docs/checkpoints.md describes the format."""
