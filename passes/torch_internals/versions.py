"""The error for a library whose private parts have moved."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterator

SUPPORTED = {"torch": "2.11 to 2.16", "transformers": "5.17 to 5.27", "lightning": "2.6"}


@contextlib.contextmanager
def private_parts_of(library: str) -> Iterator[None]:
    """Around the imports and ``require`` calls that reach into a library."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"autotp supports {library} {SUPPORTED[library]}, and {library} {importlib.metadata.version(library)} "
            f"lacks something that it uses: {error}. Install a supported version"
        ) from error


def require(owner: object, names: str) -> None:
    """Fail now, and not in the middle of a run, if one of these attributes is gone."""
    for name in names.split():
        getattr(owner, name)
