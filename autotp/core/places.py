"""Find the user's own line on a stack, for messages."""

from __future__ import annotations

import linecache
import os
import sysconfig
import traceback
from types import FrameType

import torch

_OURS = os.path.dirname(os.path.dirname(__file__))
# Generated code has a file name in angle brackets.
_LIBRARIES = (_OURS, os.path.dirname(torch.__file__), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


def users_line(top: FrameType) -> str:
    """The innermost line that belongs to no installed library, or else the outermost one."""
    stack = list(traceback.walk_stack(top))
    own = [(frame, line) for frame, line in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    frame, line = own[0] if own else stack[-1]
    path = frame.f_code.co_filename
    return f"{path}:{line} (`{linecache.getline(path, line).strip()}`)"
