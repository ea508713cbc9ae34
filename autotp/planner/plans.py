"""A plan: how each parameter is split. It can be printed, edited and saved."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from autotp.core.errors import UsageError
from autotp.passes.placement import WHOLE, Placement, cut, deal, place
from autotp.passes.spans import Spans

from . import plan_format
from .liger import refuse_liger

STYLES = ("column", "row", "vocabulary", "expert", "replicated")


@dataclass(frozen=True)
class Entry:
    """One parameter. ``dims`` says which dimension each style would cut; ``reason``, why it stays whole."""

    shape: tuple[int, ...]
    style: str
    placement: Placement = WHOLE
    reason: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)

    @property
    def dim(self) -> int | None:
        return self.placement.dim if self.placement.cut else None

    @property
    def pieces(self) -> list[list[tuple[int, int]]] | None:
        """For each rank, the half-open ranges of ``dim`` that it holds."""
        along = self.placement.cut
        return [list(piece) for piece in along.over(self.shape[self.placement.dim])] if along else None

    def restyled(self, name: str, style: str, tp: int) -> Entry:
        if style not in STYLES:
            raise UsageError(f"{name}: unknown style {style!r}; choose from {', '.join(STYLES)}")
        if style == "replicated" or tp == 1:
            return dataclasses.replace(self, style="replicated", placement=WHOLE, reason="set by the user")
        if style == self.style:
            return self
        dim = self.dims.get(style, self.dims.get("column") if style == "vocabulary" else None)
        if dim is None and len(self.shape) != 1:
            raise UsageError(f"{name} cannot be split by {style}: no product or lookup uses it that way")
        placement = place(deal(self.shape[dim or 0], tp), dim or 0)
        return dataclasses.replace(self, style=style, placement=placement, reason="")


class Plan(Mapping[str, Entry]):
    """Entries by parameter name. Any plan gives the right numbers; a poor one communicates more.

    ``plan["*.mlp.*"] = "replicated"`` overrides every entry that a name or a shell pattern matches.
    """

    def __init__(
        self,
        model: str,
        tp: int,
        entries: Mapping[str, Entry],
        counter: Callable[[Plan], Mapping[str, int] | None] | None = None,
    ) -> None:
        self.model, self.tp = model, tp
        self._entries, self._counter = dict(entries), counter

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, pattern: str, style: str) -> None:
        names = [name for name in self if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise UsageError(f"no parameter of {self.model} matches {pattern!r}")
        self._entries |= {name: self[name].restyled(name, style, self.tp) for name in names}

    @property
    def collectives(self) -> dict[str, int] | None:
        """How many collectives of each kind a forward and backward need; unknown once a loaded plan is edited."""
        counts = self._counter(self) if self._counter else None
        return None if counts is None else dict(sorted(counts.items()))

    @property
    def share(self) -> float:
        """The largest share of the parameters that a rank holds."""
        total = sum(math.prod(entry.shape) for entry in self.values())
        held = (sum(math.prod(e.placement.local_shape(e.shape, r)) for e in self.values()) for r in range(self.tp))
        return max(held) / total if total else 1.0

    def require_fit(self, model: nn.Module, tp: int) -> None:
        """Refuse a model that this plan cannot shard, now or after it is patched."""
        if tp != self.tp:
            raise UsageError(f"the plan was made for tp={self.tp}, not tp={tp}")
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        for name in [*shapes, *self]:
            ours, theirs = self[name].shape if name in self else "absent", shapes.get(name, "absent")
            if ours != theirs:
                raise UsageError(
                    f"the plan was made for another model ({self.model}): "
                    f"{name} is {ours} in the plan and {theirs} in this {type(model).__name__}"
                )
        if tp > 1:
            refuse_liger(model)

    def __str__(self) -> str:
        folded: dict[tuple[str, str, str, str], list[str]] = {}
        for name, entry in self.items():
            held = [entry.placement.local_shape(entry.shape, rank) for rank in range(self.tp)]
            sizes = dict.fromkeys("x".join(map(str, shape)) for shape in held)
            detail = " or ".join(sizes) + " a rank" if entry.placement.cut else entry.reason
            key = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1), "x".join(map(str, entry.shape)), entry.style)
            folded.setdefault((*key, detail), []).append(name)
        rows = [("parameter", "shape", "split", "")]
        rows += [(f"{k[0]} (x{len(names)})" if len(names) > 1 else names[0], *k[1:]) for k, names in folded.items()]
        counts = self.collectives
        listed = ", ".join(f"{count} {kind.replace('_', '-')}" for kind, count in (counts or {}).items()) or "none"
        return "\n".join([
            f"{self.model} at tp={self.tp}: a rank holds at most {self.share:.1%} of the parameters",
            *table(rows),
            f"collectives a step: {'not counted for this edited plan' if counts is None else listed}",
        ])  # fmt: skip

    __repr__ = __str__

    def to_json(self) -> str:
        stored = {
            name: plan_format.Parameter(
                shape=e.shape, style=e.style, dim=e.dim, pieces=e.pieces, reason=e.reason, dims=dict(e.dims)
            )
            for name, e in self.items()
        }
        return plan_format.dump(self.model, self.tp, self.collectives, stored)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        file = plan_format.parse(text)
        entries = {name: _entry(name, stored, file.tp) for name, stored in file.parameters.items()}
        counted = dict(entries) if file.is_unedited else None
        return Plan(file.model, file.tp, entries, lambda plan: file.collectives if dict(plan) == counted else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        try:
            with open(path, "rb") as file:
                return Plan.from_json(file.read(plan_format.MAX_BYTES + 1))
        except (OSError, UsageError) as error:
            raise UsageError(f"cannot use the plan {path}: {getattr(error, 'strerror', error)}") from error


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _entry(name: str, stored: plan_format.Parameter, tp: int) -> Entry:
    """A style that was edited by hand wins over the pieces that were saved with the old one."""
    whole = Entry(stored.shape, "replicated", WHOLE, stored.reason or "set by the user", stored.dims)
    if not all(0 <= dim < len(stored.shape) for dim in [*stored.dims.values(), *filter(None, [stored.dim])]):
        raise UsageError(f"{name}: a dim is outside its shape {stored.shape}")
    if stored.style == "replicated":
        return whole
    if stored.dim is None or stored.pieces is None or stored.dims.get(stored.style, stored.dim) != stored.dim:
        return whole.restyled(name, stored.style, tp)
    length, pieces = stored.shape[stored.dim], tuple(map(Spans.of, stored.pieces))
    if len(pieces) != tp or not all(pieces) or Spans.union(pieces) != Spans.span(0, length):
        raise UsageError(f"{name}: pieces must give each of the {tp} ranks a part of 0:{length}, and cover it")
    along = cut(length, pieces)
    return Entry(stored.shape, stored.style, place(along, stored.dim), "", stored.dims) if along else whole
