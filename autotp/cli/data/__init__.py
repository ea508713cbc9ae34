"""Turn a data file into rows of tokens. docs/train.md says what a file may hold.

In order: ``reading`` gives lines, ``records`` objects, ``layouts`` and ``chats`` the text of each, ``sources`` a whole
file's text, ``documents`` tokens, and ``rows`` batches. ``survey`` goes through all of that once before training.
"""

from .documents import IGNORED
from .rows import Rows, TokenStream, batches
from .sources import SAMPLE, Source, passages
from .survey import Survey, require_text

__all__ = ["IGNORED", "SAMPLE", "Rows", "Source", "Survey", "TokenStream", "batches", "passages", "require_text"]
