"""Rules written as text, such as ``"mk,kn->mn; sum k"``. docs/rules.md describes the notation."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import torch_internals as internals
from ..call import Call, Spec
from ..operations import Op
from .rule import Rule, Slot

ONE_WHOLE = "_"  # one dimension that is needed whole
MANY = "..."  # any number of dimensions, each a factor
MANY_WHOLE = "*"  # any number of dimensions that are needed whole
_SYMBOL = re.compile(r"\.\.\.|\S")

Term = tuple[str, ...]  # the symbols of one tensor
_Factors = list[str | None]  # the factor of each dimension of one tensor


class RuleError(ValueError):
    """The text of a rule is malformed, or does not fit the op."""


@dataclass(frozen=True)
class Notation:
    """A rule's text, taken apart."""

    operands: tuple[Term, ...]
    results: tuple[Term, ...]
    summed: Term

    def sums(self, factor: str) -> bool:
        """Whether the text declares a sum over this factor of a call."""
        return (MANY if factor.startswith(MANY) else factor) in self.summed


# Reading the text


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Notation:
    tensors, semicolon, clause = text.partition(";")
    sides = tensors.split("->")
    if len(sides) != 2:
        raise RuleError("it needs one '->', between the operands and the results")
    operands = tuple(_term(each) for each in sides[0].split(","))
    results = tuple(_term(each) for each in sides[1].split(","))
    notation = Notation(operands, results, _summed(clause) if semicolon else ())
    _check_factors(notation)
    return notation


def _is_factor(symbol: str) -> bool:
    return symbol == MANY or (symbol.isascii() and symbol.isalpha())


def _term(text: str) -> Term:
    symbols = tuple(_SYMBOL.findall(text))
    for symbol in symbols:
        if not _is_factor(symbol) and symbol not in (ONE_WHOLE, MANY_WHOLE):
            raise RuleError(f"{symbol!r} in {text.strip()!r} is not a letter, '_', '...' or '*'")
    if symbols.count(MANY) + symbols.count(MANY_WHOLE) > 1:
        raise RuleError(f"{text.strip()!r} has more than one '...' or '*'")
    for symbol in filter(_is_factor, symbols):
        if symbols.count(symbol) > 1:
            raise RuleError(f"{text.strip()!r} has the factor {symbol!r} twice. Write '_' for both")
    return symbols


def _summed(clause: str) -> Term:
    words = clause.split(maxsplit=1)
    if len(words) != 2 or words[0] != "sum":
        raise RuleError("';' must be followed by 'sum' and the summed factors, as in 'mk,kn->mn; sum k'")
    symbols = tuple(_SYMBOL.findall(words[1].replace(",", " ")))
    if not symbols or not all(map(_is_factor, symbols)):
        raise RuleError(f"'sum' takes letters and '...', not {words[1].strip()!r}")
    return symbols


def _factors_of(terms: Sequence[Term]) -> list[str]:
    symbols: set[str] = set().union(*terms)
    return sorted(filter(_is_factor, symbols))


def _check_factors(notation: Notation) -> None:
    """A missing factor is never taken for a sum, as einsum would take it: a maximum or a mean looks just the same."""
    known = _factors_of(notation.operands)
    for factor in [*_factors_of(notation.results), *notation.summed]:
        if factor not in known:
            raise RuleError(f"no operand has the factor {factor!r}")
    for factor in known:
        is_in_every_result = all(factor in result for result in notation.results)
        if not is_in_every_result and factor not in notation.summed:
            whole = MANY_WHOLE if factor == MANY else ONE_WHOLE
            raise RuleError(
                f"a result lacks the factor {factor!r}. If that result is a sum over it, add '; sum {factor}'. "
                f"Otherwise the op needs it whole, so write {whole!r} in its place"
            )


# Fitting it to an op


def holds_tensors(kind: Any) -> bool:
    """Whether a type of a schema is a tensor, an optional one or a list of them."""
    return isinstance(kind, torch.TensorType) or any(map(holds_tensors, kind.containedTypes()))


def terms_by_argument(notation: Notation, op: Op) -> dict[str, Term]:
    """The term of each tensor argument of the op. It checks all that the schema alone can show."""
    schema = internals.schema_of(op)
    names = [formal.name for formal in schema.arguments if holds_tensors(formal.type)]
    if len(names) != len(notation.operands):
        raise RuleError(
            f"it describes {len(notation.operands)} operand(s), and the op has {len(names)} tensor argument(s): "
            f"{', '.join(names)}"
        )
    if not _returns_a_list(op):
        _check_result_count(notation, len(schema.returns))
    return dict(zip(names, notation.operands, strict=True))


def _returns_a_list(op: Op) -> bool:
    return any(isinstance(returned.type, torch.ListType) for returned in internals.schema_of(op).returns)


def _check_result_count(notation: Notation, count: int) -> None:
    if len(notation.results) != count:
        raise RuleError(f"it describes {len(notation.results)} result(s), and the op returns {count}")


def _result_terms(notation: Notation, call: Call) -> Sequence[Term]:
    if _returns_a_list(call.op) and len(notation.results) == 1:
        return notation.results * len(call.results)
    _check_result_count(notation, len(call.results))
    return notation.results


def rule_from(text: str, call: Call, linear: Sequence[Sequence[str]] = ()) -> Rule:
    """The rule that ``text`` gives for this call. ``linear`` is as in :class:`Rule`.

    Without ``linear``, no operand can be partial, so a summed factor can only be cut into disjoint pieces.
    """
    notation = parse(text)
    terms = terms_by_argument(notation, call.op)
    operands = {}
    for name, spec in call.operands.items():
        argument = name.partition(".")[0]  # the members of a list share its term
        operands[name] = _dimensions(terms[argument], spec, name)
    sizes = _factor_sizes(operands, call)

    results = []
    for index, term in enumerate(_result_terms(notation, call)):
        result = call.results[index]
        factors = _dimensions(term, result, index)
        if result and not _is_placeholder(result):
            _check_result(factors, result, index, sizes, notation)
        # A factor that every operand broadcasts has its size from elsewhere, so pieces would not shrink it.
        results.append([factor if factor in sizes else None for factor in factors])

    summed = [factor for factor in sizes if notation.sums(factor)]
    if linear:
        return Rule(call, operands, results, linear, summed=summed)
    return Rule(call, operands, results, apart=summed)


def _is_placeholder(spec: Spec) -> bool:
    """A custom op cannot return ``None``, so ``torch.empty(0)`` commonly stands for it."""
    return spec.shape == (0,)


def _label(slot: Slot) -> str:
    return f"the operand {slot}" if isinstance(slot, str) else f"result {slot}"


def _dimensions(term: Term, spec: Spec | None, slot: Slot) -> _Factors:
    """The factor of each dimension. Those of ``...`` are counted from the right, as broadcasting counts them."""
    if spec is None or _is_placeholder(spec):
        return []
    single = [symbol for symbol in term if symbol not in (MANY, MANY_WHOLE)]
    spare = spec.ndim - len(single)
    takes_spare = len(single) < len(term)
    if spare < 0 or (spare > 0 and not takes_spare):
        raise RuleError(f"{_label(slot)} has the shape {list(spec.sizes)}, which {''.join(term)!r} cannot describe")
    factors: _Factors = []
    for symbol in term:
        if symbol == MANY:
            factors += [f"{MANY}[{position}]" for position in range(-spare, 0)]
        elif symbol == MANY_WHOLE:
            factors += [None] * spare
        elif symbol == ONE_WHOLE:
            factors.append(None)
        else:
            factors.append(symbol)
    return factors


def _factor_sizes(operands: dict[str, _Factors], call: Call) -> dict[str, int]:
    """The size of each factor that some operand has without broadcasting it."""
    sizes: dict[str, int] = {}
    for name, factors in operands.items():
        for factor, size in zip(factors, call.operands[name].sizes, strict=False):
            if factor is None or size == 1:
                continue
            if sizes.setdefault(factor, size) != size:
                raise RuleError(
                    f"the factor {factor!r} has the size {size} in {_label(name)}, and {sizes[factor]} in one before it"
                )
    return sizes


def _check_result(factors: _Factors, spec: Spec, index: int, sizes: dict[str, int], notation: Notation) -> None:
    """Results do not broadcast. One that lost a factor was reduced over it, which only a declared sum allows."""
    own_sizes = dict(zip(factors, spec.sizes, strict=True))
    for factor, expected in sizes.items():
        size = own_sizes.get(factor, 1)
        if size != expected and not (size == 1 and notation.sums(factor)):
            raise RuleError(
                f"the factor {factor!r} has the size {expected} in the operands, and {size} in {_label(index)}, "
                f"whose shape is {list(spec.sizes)}"
            )
