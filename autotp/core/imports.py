"""Do something to an optional library once the program has imported it, without importing it ourselves."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.waiting:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _ThenCall(spec.loader, self.waiting)
        return spec


class _ThenCall(importlib.abc.Loader):
    def __init__(self, loader: Any, waiting: dict[str, list[Callable[[], object]]]) -> None:
        self._loader, self._waiting = loader, waiting

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__name__
        self._loader.exec_module(module)
        for action in self._waiting.pop(name, ()):
            action()


_watcher = _Watcher()


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call ``action`` as soon as the module of this name has run, which may be now."""
    if name in sys.modules:
        action()
        return
    _watcher.waiting.setdefault(name, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
