"""Say where in the user's code something happened, for warnings, plan reasons and errors."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import NamedTuple

import torch
from torch import fx, nn

from autotp.passes.torch_internals import module_under_compile, traced_frames, traced_module

_AUTOTP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = sysconfig.get_path("purelib") + os.sep
_GENERATED = "<"  # generated code has a file name in angle brackets


class Line(NamedTuple):
    """One line of a source file."""

    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number} (`{code}`)"


def users_line(top: FrameType) -> str:
    """``users_own_line``, in words."""
    return str(users_own_line(top))


def users_own_line(top: FrameType) -> Line:
    """The innermost line that belongs to no installed library, or else the outermost one."""
    libraries = (_AUTOTP, _TORCH, _STANDARD_LIBRARY, _INSTALLED, _GENERATED)
    frame = top
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    return _line_of(frame)


@functools.cache
def is_model_code(file: str) -> bool:
    """Whether a file can hold a model's code. Installed packages can, as transformers does."""
    if file.startswith((_AUTOTP, _TORCH, _GENERATED)):
        return False
    return not _is_standard(file)


def _is_standard(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file  # these may lie inside the standard library
    return file.startswith(_STANDARD_LIBRARY) and not is_installed


def outside_standard_library(top: FrameType) -> FrameType | None:
    """The innermost frame on a stack that is not one of Python's own modules."""
    return next((frame for frame in _outwards(top) if not _is_standard(frame.f_code.co_filename)), None)


def is_of_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def model_line(top: FrameType) -> Line | None:
    """The innermost line of model code on a stack."""
    for frame in _outwards(top):
        if is_model_code(frame.f_code.co_filename):
            return _line_of(frame)
    return None


def running_layer(top: FrameType) -> str | None:
    """The path of the innermost module on a stack, or its class if no module further out contains it."""
    modules = [module for module in map(_module_of, _outwards(top)) if module is not None]
    if not modules:
        return None
    innermost = module_under_compile(modules[0])
    for outer in reversed(modules):
        for path, module in module_under_compile(outer).named_modules():
            if module is innermost:
                return path or type(module).__name__
    raise AssertionError("a module contains itself")


def short_place(top: FrameType, paths: Mapping[int, str], bottom: FrameType) -> str:
    """A phrase such as ``blocks.0.mlp (model.py:12)`` for the frames above ``bottom``.

    ``paths`` names modules by their id. It is cheap enough to ask for every op of a trace, because it reads no file
    and stops at the first frames that answer.
    """
    layer, layers_line, line = "", None, None
    for frame in _outwards(top):
        if frame is bottom or (layer and line):
            break
        if line is None and is_model_code(frame.f_code.co_filename):
            line = _line_of(frame)
        if not layer:
            layer, layers_line = paths.get(id(_module_of(frame)), ""), _line_of(frame)
    line = line or layers_line  # a model may consist of torch's own layers alone
    return f"{layer} ({os.path.basename(line.file)}:{line.number})" if line else layer


def traced_line(nodes: Iterable[fx.Node]) -> Line | None:
    """The innermost line of model code behind the first of these captured nodes that has one."""
    for node in nodes:
        for file, number in reversed(traced_frames(node)):
            if is_model_code(file):
                return Line(file, number)
    return None


def traced_layer(nodes: Iterable[fx.Node], region: str | None) -> str | None:
    """The layer behind the first of these captured nodes that has a place. The graph is that of layer ``region``."""
    node = next((node for node in nodes if traced_frames(node)), None)
    module = None if node is None else traced_module(node)
    if module is None:
        return region
    path, class_name = module
    if region is None or path is None:
        return class_name
    return f"{region}.{path}" if path else region


def with_layer_renamed(text: str, old: str, new: str) -> str:
    """``text``, with the places in the layer ``old`` moved to the layer ``new``."""
    return re.sub(rf"(?<![\w.:]){re.escape(old)}(?=\.\w| \()", lambda _: new, text)


def _outwards(top: FrameType) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(top))


def _line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method a frame runs. The compiler's graphs are modules too, and do not count."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    owner = frame.f_locals.get("self")
    return owner if isinstance(owner, nn.Module) and not isinstance(owner, fx.GraphModule) else None
