import pytest


def slow(*values, id=None):
    """A case of ``parametrize`` that CI leaves out. Its kind should keep a quick case."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)
