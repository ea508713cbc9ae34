"""What a name of another library must look like, for autotp's wrapper of it to be right."""

from __future__ import annotations

import inspect
from typing import Any

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class Has:
    """An object with these attributes. Without any, it only has to exist."""

    def __init__(self, attributes: str = "") -> None:
        self.attributes = attributes.split()

    def difference(self, value: Any) -> str | None:
        missing = [name for name in self.attributes if not hasattr(value, name)]
        return f"has no {missing[0]}" if missing else None


class Takes:
    """A function with one of these lists of parameters, or an autograd function whose forward has one.

    ``*`` and ``**`` stand for ``*args`` and ``**kwargs``. A list ends in ``...`` if the wrapper passes all further
    arguments on, and is right whatever they mean.
    """

    def __init__(self, *forms: str) -> None:
        self.forms = [form.split() for form in forms]

    def difference(self, value: Any) -> str | None:
        if not callable(value):
            return "is not a function"
        if ["..."] in self.forms:
            return None
        names = parameters_of(value)
        is_anothers_wrapper = names == ["*", "**"] and not isinstance(value, type)  # such as a profiler's
        if is_anothers_wrapper or any(_is_of_form(names, form) for form in self.forms):
            return None
        return f"takes ({', '.join(names)})"


Expectation = Has | Takes


def parameters_of(function: Any) -> list[str]:
    parameters = inspect.signature(getattr(function, "forward", function) if isinstance(function, type) else function)
    return [_STARS.get(each.kind, name) for name, each in parameters.parameters.items()]  # type: ignore[call-overload]


def _is_of_form(names: list[str], form: list[str]) -> bool:
    if form[-1] == "...":
        return names[: len(form) - 1] == form[:-1]
    return names == form
