"""Gathering weights as float8, at stage 3."""
