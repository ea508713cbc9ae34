"""Tell from the stack whether the code that touches a shard is to see the shard or the whole tensor."""

from __future__ import annotations

import contextlib
import enum
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from torch import nn

from autotp.core import places
from autotp.passes import torch_internals as internals

from ..context import Context


class Sight(enum.Enum):
    SHARD = enum.auto()  # the code was written for shards
    WHOLE = enum.auto()
    WATCHED = enum.auto()  # the code gets shards, and may take them for whole tensors


class _Author(enum.Enum):
    KNOWS_SHARDS = enum.auto()
    TORCH = enum.auto()  # it works for its caller
    USER = enum.auto()


class _Thread(threading.local):
    families: tuple[object, ...] = ()  # of the models that ``autotp.whole`` was entered for


_thread = _Thread()
_authors: dict[CodeType, _Author] = {}


@contextlib.contextmanager
def entered(*contexts: Context) -> Iterator[None]:
    outer = _thread.families
    _thread.families = (*outer, *(context.family for context in contexts))
    try:
        yield
    finally:
        _thread.families = outer


def is_entered(context: Context) -> bool:
    return context.family in _thread.families


def sight_of(frame: FrameType | None, context: Context) -> Sight:
    """How the code in ``frame`` sees the tensors of a model."""
    caller = frame
    while caller is not None and _author_of(caller) is _Author.TORCH:
        caller = caller.f_back
    if caller is not None and _author_of(caller) is _Author.KNOWS_SHARDS:
        return Sight.SHARD
    if is_entered(context):
        return Sight.WHOLE
    while frame is not None and frame.f_code is not internals.OPTIMIZER_STEP_CODE:
        if frame.f_code in context.own_code:
            return Sight.WHOLE
        frame = frame.f_back
    return Sight.WATCHED


def _author_of(frame: FrameType) -> _Author:
    code = frame.f_code
    author = _authors.get(code)
    if author is None:
        author = _authors[code] = _find_author(str(frame.f_globals.get("__name__")), code)
    return author


def _find_author(module: str, code: CodeType) -> _Author:
    package = module.partition(".")[0]
    if code.co_name == "__torch_function__":  # of a mode or of another operand's class, which passes the call on
        return _Author.TORCH
    if package == "autotp" or internals.is_right_on_shards(module, code):
        return _Author.KNOWS_SHARDS
    return _Author.TORCH if package == "torch" else _Author.USER


def code_of_model(modules: Iterable[nn.Module]) -> frozenset[CodeType]:
    """The code of these modules' own methods, and of torch's functions that run their hooks and ``apply``."""
    classes: set[type] = set()
    for module in modules:
        classes.update(type(module).__mro__)
    found = set(internals.MODULE_CALLING_CODE)
    for cls in classes - set(nn.Module.__mro__):
        for member in vars(cls).values():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and hasattr(inspect.unwrap(function), "__code__"):
                found.add(inspect.unwrap(function).__code__)
    return frozenset(found)


def meet_once(context: Context) -> None:
    """Before a collective. The first time that a line makes one, wait for all ranks, or say that some are missing."""
    if internals.current_backward() != -1:
        return
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("torch.", "autotp.runtime.")):
        frame = frame.f_back
    place = frame.f_code, frame.f_lineno  # the innermost, since ranks may call one helper from different lines
    if place not in context.lines_met:
        try:
            context.mesh.meet("work on whole tensors, as under autotp.whole,")
        except ValueError as error:
            raise type(error)(f"{error}. It was begun at {places.users_own_line(frame)}") from None
        context.lines_met.add(place)
