"""The note on a tensor that says of which whole tensor it is this rank's part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autotp.core.layout import Layout

from ..context import Context

PART = "_autotp_part"


@dataclass(frozen=True, eq=False)
class Part:
    layout: Layout
    context: Context
    parameter: Any = None  # the one whose memory the tensor shares, if any
    is_labelled: bool = False  # it stands in a state_dict that names the rank, and so may be saved as it is

    def matches(self, other: Part) -> bool:
        """Whether each rank holds the same elements of both."""
        return self.layout.matches(other.layout)

    def of_copy(self) -> Part:
        """The note for a new tensor that was computed from this one, element by element."""
        return self if self.parameter is None else Part(self.layout, self.context)

    def note_write(self) -> None:
        """Have ZeRO renew the compute copy. A write through ``.data`` does not show in the version counter."""
        if self.parameter is not None and self.context.coordinator:
            self.context.coordinator.note_write(self.parameter)


def part_of(value: object) -> Part | None:
    return getattr(value, PART, None) if isinstance(value, Tensor) else None


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among a call's arguments, also those in a list or an index."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
