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
from autotp.core.places import with_layer_renamed
from autotp.ops.liger import refuse_liger
from autotp.passes.placement import WHOLE, Placement, cut, deal, place
from autotp.passes.spans import Spans

from . import plan_format

STYLES = ("column", "row", "vocabulary", "expert", "replicated")
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a dotted name that is only digits


@dataclass(frozen=True)
class Entry:
    """How one parameter is split.

    ``dims`` says which dimension each style would cut. ``reason`` says why a replicated parameter stays whole.
    """

    shape: tuple[int, ...]
    style: str
    placement: Placement = WHOLE
    reason: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)

    @property
    def dim(self) -> int | None:
        """The dimension that is cut."""
        return self.placement.dim if self.placement.cut else None

    @property
    def pieces(self) -> list[list[tuple[int, int]]] | None:
        """For each rank, the spans of ``dim`` that it holds, as half-open ranges."""
        if not self.placement.cut:
            return None
        length = self.shape[self.placement.dim]
        return [list(piece) for piece in self.placement.cut.over(length)]

    def restyled(self, name: str, style: str, tp: int) -> Entry:
        """This entry in another style, cut evenly. ``name`` is for messages."""
        if style not in STYLES:
            raise UsageError(f"{name}: unknown style {style!r}; choose from {', '.join(STYLES)}")
        if style == "replicated" or tp == 1:
            return dataclasses.replace(self, style="replicated", placement=WHOLE, reason="set by the user")
        if style == self.style:
            return self
        dim = self._dim_for(name, style)
        placement = place(deal(self.shape[dim], tp), dim)
        return dataclasses.replace(self, style=style, placement=placement, reason="")

    def _dim_for(self, name: str, style: str) -> int:
        if style in self.dims:
            return self.dims[style]
        if style == "vocabulary" and "column" in self.dims:
            return self.dims["column"]
        if len(self.shape) == 1 or (style == "expert" and len(self.shape) == 2 and "row" not in self.dims):  # a bias
            return 0
        raise UsageError(f"{name} cannot be split by {style}: no product or lookup uses it that way")


class Plan(Mapping[str, Entry]):
    """How a model is split: an entry for each parameter, by name.

    Any plan gives the right numbers; a poor one communicates more.

    ``plan["*.mlp.*"] = "replicated"`` overrides every entry that a name or a shell pattern matches.

    ``plan.cuts`` may name the blocks with which the later stages of a pipeline begin. By default they go by cost.
    """

    def __init__(
        self,
        model: str,
        tp: int,
        entries: Mapping[str, Entry],
        counter: Callable[[Plan], Mapping[str, int] | None] | None = None,
    ) -> None:
        self.model = model
        self.tp = tp
        self._entries = dict(entries)
        self._counter = counter
        self.cuts: list[str] | None = None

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
        if total == 0:
            return 1.0
        return max(map(self._elements_held_by, range(self.tp))) / total

    def _elements_held_by(self, rank: int) -> int:
        return sum(math.prod(entry.placement.local_shape(entry.shape, rank)) for entry in self.values())

    def require_fit(self, model: nn.Module, tp: int) -> None:
        """Refuse a model that this plan cannot shard, now or after it is patched."""
        if tp != self.tp:
            raise UsageError(f"the plan was made for tp={self.tp}, not tp={tp}")
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        for name in [*shapes, *self]:
            planned = self[name].shape if name in self else "absent"
            actual = shapes.get(name, "absent")
            if planned != actual:
                raise UsageError(
                    f"the plan was made for another model ({self.model}): "
                    f"{name} is {planned} in the plan and {actual} in this {type(model).__name__}"
                )
        if tp > 1:
            refuse_liger(model)

    def __str__(self) -> str:
        title = f"{self.model} at tp={self.tp}: a rank holds at most {self.share:.1%} of the parameters"
        rows = [("parameter", "shape", "split", ""), *_rows(self)]
        return "\n".join([title, *table(rows), f"collectives a step: {_describe_counts(self.collectives)}"])

    __repr__ = __str__

    def to_json(self) -> str:
        stored = {name: _stored(entry) for name, entry in self.items()}
        return plan_format.dump(self.model, self.tp, self.collectives, stored, self.cuts)

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        file = plan_format.parse(text)
        entries = {name: _loaded(name, stored, file.tp) for name, stored in file.parameters.items()}

        def stored_counts(plan: Plan) -> Mapping[str, int] | None:
            """The file's counts hold until it is edited, or the plan that was read from it."""
            return file.collectives if file.is_unedited and dict(plan) == entries else None

        plan = Plan(file.model, file.tp, entries, stored_counts)
        plan.cuts = file.cuts
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a JSON file."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Read a plan that ``save`` wrote."""
        try:
            with open(path, "rb") as file:
                return Plan.from_json(file.read(plan_format.MAX_BYTES + 1))
        except (OSError, UsageError) as error:
            raise UsageError(f"cannot use the plan {path}: {getattr(error, 'strerror', error)}") from error


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns are aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _rows(plan: Plan) -> list[tuple[str, ...]]:
    """The rows of a printed plan. Those that differ only in the number of their block are shown as one."""
    alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for name, entry in plan.items():
        row = (name, _describe_shape(entry.shape), entry.style, _detail(entry, plan.tp))
        alike.setdefault(_for_any_block(*row), []).append(row)
    rows = []
    for (pattern, *columns), members in alike.items():
        rows.append(members[0] if len(members) == 1 else (f"{pattern} (x{len(members)})", *columns))
    return rows


def _for_any_block(name: str, shape: str, style: str, detail: str) -> tuple[str, ...]:
    """A row with a star for the number of its block."""
    number = _BLOCK_NUMBER.search(name)
    if number is None:
        return name, shape, style, detail
    block = name[: number.end()]
    any_block = name[: number.start()] + "*"
    return any_block + name[number.end() :], shape, style, with_layer_renamed(detail, block, any_block)


def _detail(entry: Entry, tp: int) -> str:
    """The shapes of a split parameter's pieces, or why a whole one is whole."""
    if not entry.placement.cut:
        return entry.reason
    shapes = [_describe_shape(entry.placement.local_shape(entry.shape, rank)) for rank in range(tp)]
    return " or ".join(dict.fromkeys(shapes)) + " a rank"


def _describe_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _describe_counts(counts: Mapping[str, int] | None) -> str:
    if counts is None:
        return "not counted for this edited plan"
    if not counts:
        return "none"
    return ", ".join(f"{count} {kind.replace('_', '-')}" for kind, count in counts.items())


def _stored(entry: Entry) -> plan_format.Parameter:
    return plan_format.Parameter(
        shape=entry.shape,
        style=entry.style,
        dim=entry.dim,
        pieces=entry.pieces,
        reason=entry.reason,
        dims=dict(entry.dims),
    )


def _loaded(name: str, stored: plan_format.Parameter, tp: int) -> Entry:
    """The entry that a file means. A style that was edited by hand wins over the pieces saved with the old one."""
    dims = list(stored.dims.values())
    if stored.dim:
        dims.append(stored.dim)
    if not all(0 <= dim < len(stored.shape) for dim in dims):
        raise UsageError(f"{name}: a dim is outside its shape {stored.shape}")

    whole = Entry(stored.shape, "replicated", WHOLE, stored.reason or "set by the user", stored.dims)
    if stored.style == "replicated":
        return whole
    style_was_edited = stored.dims.get(stored.style, stored.dim) != stored.dim
    if stored.dim is None or stored.pieces is None or style_was_edited:
        return whole.restyled(name, stored.style, tp)

    length = stored.shape[stored.dim]
    pieces = tuple(map(Spans.of, stored.pieces))
    if len(pieces) != tp or not all(pieces) or Spans.union(pieces) != Spans.span(0, length):
        raise UsageError(f"{name}: pieces must give each of the {tp} ranks a part of 0:{length}, and cover it")
    stored_cut = cut(length, pieces)
    if not stored_cut:  # every rank holds everything
        return whole
    return Entry(stored.shape, stored.style, place(stored_cut, stored.dim), "", stored.dims)
