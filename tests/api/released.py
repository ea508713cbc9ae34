"""What commit b4c5a9f released, as tests/data/make_released.py listed it, and a way to call it that misses nothing."""

import inspect
import json
import math

import torch
from stored import DATA

import autotp

SURFACE = json.loads((DATA / "released-b4c5a9f.json").read_text())
SIGNATURES = {
    name: inspect.signature(eval(f"lambda {arguments}: None", {"torch": torch, "inf": math.inf}))
    for name, arguments in SURFACE["calls"].items()
}
_COMPILE_OPTIONS = SIGNATURES["compile"].parameters.keys() - {"model", "tp"}
_PASSED_ON = {  # what each ``**options`` took
    "check": _COMPILE_OPTIONS,
    "from_pretrained": _COMPILE_OPTIONS,
    "trainer": _COMPILE_OPTIONS,
    "initialize": _COMPILE_OPTIONS - {"zero", "dtype"},
    "ZenFlow": SIGNATURES["AdamW"].parameters.keys(),
    "sampler": {"shuffle", "seed", "drop_last"},
}


def named_arguments(name):
    """The released arguments of a function, without ``*args`` and ``**options``."""
    arguments = SIGNATURES[name].parameters.values()
    return [each for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def belonging_to(names):
    """These functions and classes, and the methods of those classes."""
    return [name for name in SIGNATURES if name.partition(".")[0] in names]


class Caller:
    """Calls released names, with arguments by keyword or in their released positions, and notes what it passed."""

    def __init__(self, by_position):
        self.by_position = by_position
        self.passed = {}

    def __call__(self, name, /, **arguments):
        result = self._call(name, getattr(autotp, name), arguments)
        for attribute in SURFACE["attributes"].get(name, "").split():
            value = getattr(result, attribute)
            assert attribute not in arguments or value == arguments[attribute], f"{name}.{attribute}"
        return result

    def method(self, owner, name, /, **arguments):
        return self._call(f"{type(owner).__name__}.{name}", getattr(owner, name), arguments)

    def _call(self, name, function, arguments):
        self.passed.setdefault(name, set()).update(arguments)
        positional, keywords = [], dict(arguments)
        for argument in named_arguments(name) if self.by_position else ():
            if argument.kind is argument.KEYWORD_ONLY or argument.name not in keywords:
                break
            positional.append(keywords.pop(argument.name))
        return function(*positional, **keywords)

    def uncalled(self, names):
        """The functions, methods and arguments of these names that have not been called."""
        missed = []
        for name in belonging_to(names):
            if name not in self.passed:
                missed.append(name)
                continue
            released = {argument.name for argument in named_arguments(name)}.union(_PASSED_ON.get(name, ()))
            missed += [f"{name}({argument})" for argument in sorted(released - self.passed[name])]
        return missed
