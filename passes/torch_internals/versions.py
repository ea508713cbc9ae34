"""The error for a library whose private parts have moved."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterator

SUPPORTED = {
    "torch": "2.11 to 2.16",
    "transformers": "5.17 to 5.27",
    "accelerate": "1.14 to 1.16",
    "peft": "0.20 to 0.22",
    "trl": "1.14 to 1.21",
    "lightning": "2.6",
    "sentence_transformers": "6.3",
    "torchmetrics": "1.9",
}


def unsupported(library: str, difference: object) -> ImportError:
    return ImportError(
        f"autotp supports {library} {SUPPORTED[library]}, and {library} {importlib.metadata.version(library)} "
        f"has changed something that it uses: {difference}. Install a supported version"
    )


@contextlib.contextmanager
def private_parts_of(library: str) -> Iterator[None]:
    """Around the imports and ``require`` calls that reach into a library."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise unsupported(library, error) from error


def require(owner: object, names: str) -> None:
    """Fail now, and not in the middle of a run, if one of these attributes is gone."""
    for name in names.split():
        getattr(owner, name)


@contextlib.contextmanager
def temporarily(owner: object, **values: object) -> Iterator[None]:
    """Give an object or a library's module other attributes for a while."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
