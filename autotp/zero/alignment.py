"""Sizes that keep what follows them aligned."""


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
