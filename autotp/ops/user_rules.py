"""``register_rule`` and ``check_rule``, with which users say how their own ops can be split."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.call import Call, unnamed
from autotp.passes.extents import estimate
from autotp.passes.lowering.rule_check import check_factors
from autotp.passes.rules.finding import has_built_in_rule
from autotp.passes.rules.notation import RuleError, holds_tensors, parse, rule_from, terms_by_argument
from autotp.passes.rules.rule import Rule
from autotp.passes.rules.table import USER_RULES

RuleText = str | Callable[..., str | None]


def register_rule(op: Any, rule: RuleText) -> None:
    """Say along which dimensions ``op`` can run on pieces, as in ``"...n,...n->...n"``.

    ``op`` is what ``torch.library.custom_op`` returns, or an op under ``torch.ops``. ``rule`` is a string, or a
    function that is called as the op is, with meta tensors, and returns a string or ``None`` for "run it whole".

    Call it on every rank before the model is planned. An op keeps its first rule for the life of the process.
    A wrong rule gives wrong numbers, so test it with :func:`check_rule`. docs/rules.md describes the notation.
    """
    builder = _builder_for(_splittable_op(op), rule)
    registered = USER_RULES.setdefault(builder.op, builder)
    if registered != builder:
        raise UsageError(
            f"{builder.op} already has a different rule, on which plans and compiled graphs may rest. Register one "
            "rule for each op. To try another, pass it to autotp.check_rule as rule="
        )


def check_rule(
    op: Any,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    rule: RuleText | None = None,
    tolerance: float | None = None,
) -> list[str]:
    """Test the rule of ``op`` on uneven pieces of these arguments, in this process. Returns the factors it tested.

    It raises a ``UsageError`` that names the first factor whose pieces do not give the whole op's results.
    ``kwargs`` are the op's keyword arguments. ``rule`` is tested in place of the registered one, and is not kept.
    ``tolerance`` is the error allowed, as a share of a result's largest element. By default it follows the type.
    """
    op = _splittable_op(op)
    builder = USER_RULES.get(op) if rule is None else _builder_for(op, rule)
    if builder is None:
        raise UsageError(f"{op} has no rule. Call autotp.register_rule first, or pass rule=")
    kwargs = kwargs or {}
    with torch.no_grad():
        whole_result = op(*args, **kwargs)
        built = builder(Call.of(op, args, kwargs, whole_result))
        if built is None:
            raise UsageError(f"the rule of {op} returned None for these arguments, so there is nothing to test")
        with _as_usage_error(f"the rule of {op} failed its check"):
            return [str(factor) for factor in check_factors(built, whole_result, tolerance)]


@contextlib.contextmanager
def _as_usage_error(subject: str) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise UsageError(f"{subject}: {error}") from error.__cause__


@dataclass(frozen=True)
class _Builder:
    """Makes the passes' rule for one call from what the user registered."""

    op: internals.OpOverload
    rule: RuleText

    def __call__(self, call: Call) -> Rule | None:
        text = self.rule if isinstance(self.rule, str) else self._ask(self.rule, call)
        if text is None:
            return None
        with _as_usage_error(f"the rule {text!r} does not fit {self.op}"):
            return rule_from(text, call)

    def _ask(self, function: Callable[..., str | None], call: Call) -> str | None:
        with internals.outside_dispatch_modes():  # a graph may be being traced, and must not record this
            examples = {name: _example(value) for name, value in call.given.items()}
            args, _ = unnamed(self.op, examples)
            kwargs = {name: examples[name] for name in list(examples)[len(args) :]}
            try:
                text = function(*args, **kwargs)
            except Exception as error:  # whatever the user's function raises
                raise UsageError(f"the rule of {self.op} raised {type(error).__name__}: {error}") from error
        if text is not None and not isinstance(text, str):
            raise UsageError(f"the rule of {self.op} returned {text!r}. It must return a string or None")
        return text


def _example(value: Any) -> Any:
    """An argument as a rule's function gets it, with no values and no symbolic sizes."""
    if isinstance(value, (list, tuple)):
        return [_example(item) for item in value]
    if isinstance(value, Tensor):
        return torch.empty([estimate(size) for size in value.shape], dtype=value.dtype, device="meta")
    return estimate(value) if isinstance(value, torch.SymInt) else value


def _builder_for(op: internals.OpOverload, rule: RuleText) -> _Builder:
    if isinstance(rule, str):
        with _as_usage_error(f"the rule {rule!r} for {op} is malformed"):
            notation = parse(rule)
        with _as_usage_error(f"the rule {rule!r} does not fit {op}"):
            terms_by_argument(notation, op)
    elif not callable(rule):
        raise UsageError(f"a rule is a string such as '...n,...n->...n' or a function that returns one, not {rule!r}")
    return _Builder(op, rule)


def _splittable_op(given: Any) -> internals.OpOverload:
    overloads = internals.overloads_of(given)
    if not overloads:
        raise UsageError(f"{given!r} is not an op. Make it one with torch.library.custom_op, and pass that")
    if len(overloads) > 1:
        raise UsageError(f"{given} has several overloads. Pass one of: {', '.join(map(str, overloads))}")
    (op,) = overloads
    if objection := _objection_to(op):
        raise UsageError(f"{op} cannot be given a rule: {objection}")
    return op


def _objection_to(op: internals.OpOverload) -> str | None:
    schema = internals.schema_of(op)
    if has_built_in_rule(op):
        return "autotp already has one for it"
    if internals.is_composite(op):
        return "torch replaces it by the ops that it calls, and autotp splits those"
    if any(formal.alias_info for formal in schema.arguments):
        return "it writes to an argument or returns a view of one. Wrap it in an op that returns new tensors"
    if not schema.returns or not all(holds_tensors(returned.type) for returned in schema.returns):
        return "it must return tensors and nothing else"
    if torch.Tag.nondeterministic_seeded in op.tags:
        return "it draws random numbers. Draw them outside the op, and pass them in as a tensor"
    return None
