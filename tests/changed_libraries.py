"""Make an installed library look as its next release might: a name is gone, or it takes one more argument.

The library itself keeps working, as it would in such a release. Only autotp finds the name changed.
"""

import contextlib
import inspect
import pkgutil
import sys
import types
from unittest import mock

from autotp.core import patches

ONE_MORE = "one_more"
_GONE = object()


@contextlib.contextmanager
def changed(target, takes_one_more):
    path, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(path)
    seen = patches._seen.pop(target, None)
    stock = inspect.getattr_static(owner, name, None)
    if seen and seen.is_wrapper and seen.value is stock:
        stock = getattr(stock, "stock", None) or stock.__wrapped__
    change = _in_module if isinstance(owner, types.ModuleType) else _in_class
    try:
        with change(owner, name, stock, takes_one_more):
            yield
    finally:
        patches._seen.pop(target, None)
        patches._seen.update({target: seen} if seen else {})


@contextlib.contextmanager
def _in_module(module, name, stock, takes_one_more):
    """The module's own code reads its dict, and others get a property."""
    shown = [_with_one_more(stock) if takes_one_more else _GONE]

    def read(_):
        if shown[0] is _GONE:
            raise AttributeError(name)
        return shown[0]

    def passing_one_more(*args, **kwargs):
        return shown[0](*args, **kwargs, **{ONE_MORE: True})

    passing_one_more.apply = lambda *args: shown[0].apply(*args, True)
    cls, before = type(module), vars(module).pop(name)
    vars(module)[name] = passing_one_more if takes_one_more else stock
    module.__class__ = type("Changed", (cls,), {name: property(read, lambda _, value: shown.insert(0, value))})
    try:
        yield
    finally:
        module.__class__ = cls
        vars(module)[name] = before


def _in_class(cls, name, stock, takes_one_more):
    return mock.patch.object(cls, name, _with_one_more(stock) if takes_one_more else _Hidden(name, stock), create=True)


class _Hidden:
    """An attribute of a class or of its instances, which autotp cannot see."""

    def __init__(self, name, stock):
        self.name, self.stock = name, stock

    def __get__(self, instance, cls):
        is_set = self.name in getattr(instance, "__dict__", ())
        if sys._getframe(1).f_globals["__name__"].startswith("autotp.") or not (is_set or self.stock):
            raise AttributeError(self.name)
        return vars(instance)[self.name] if is_set else self.stock.__get__(instance, cls)

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def _with_one_more(stock):
    if isinstance(stock, type):  # an autograd function

        def forward(ctx, *args):
            return stock.forward(ctx, *args[:-1])

        forward.__signature__ = _longer(stock.forward, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        backward = staticmethod(lambda ctx, *grads: (*stock.backward(ctx, *grads), None))
        return type(stock)(stock.__name__, (stock,), {"forward": staticmethod(forward), "backward": backward})

    def function(*args, **kwargs):
        kwargs.pop(ONE_MORE, None)
        return stock(*args, **kwargs)

    function.__signature__ = _longer(stock, inspect.Parameter.KEYWORD_ONLY)
    return function


def _longer(function, kind):
    parameters = [*inspect.signature(function).parameters.values(), inspect.Parameter(ONE_MORE, kind, default=None)]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
