"""The tables in which the builder of an op's rule is found."""

from __future__ import annotations

from collections.abc import Callable

from ..call import Call
from ..operations import Op
from .rule import Rule

Builder = Callable[[Call], Rule | None]
RULES: dict[str, Builder] = {}  # the built-in ones, by the op's name. The files named ``*_rules.py`` fill it
USER_RULES: dict[Op, Builder] = {}  # ``autotp.register_rule`` fills it. No entry is replaced, so no cache goes stale


def rule_of(*names: str) -> Callable[[Builder], Builder]:
    """Make the decorated function the builder of these ops' rules."""

    def register(builder: Builder) -> Builder:
        RULES.update(dict.fromkeys(names, builder))
        return builder

    return register
