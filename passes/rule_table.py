"""The builder of each op's rule, by the op's name. The files of rules fill it."""

from __future__ import annotations

from collections.abc import Callable

from .call import Call
from .rule import Rule

Builder = Callable[[Call], Rule | None]
RULES: dict[str, Builder] = {}


def rule_of(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        RULES.update(dict.fromkeys(names, builder))
        return builder

    return register
