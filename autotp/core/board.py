"""What ranks tell each other through the process group's store, which works while their collectives hang."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import Any

AT_MEETING = "is at "  # how a note begins whose rank will raise an error by itself
HAS_ENDED = "has ended"
TICK = 0.5  # seconds between two looks at a rank
_SHOWN_RANKS = 8
_VERDICT = "autotp/verdict"


def patience() -> float:
    return float(os.environ.get("AUTOTP_TIMEOUT", "40"))


class Board:
    """Each rank has a pulse, and a note for as long as it makes no progress by itself. A working rank has no note."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size

    def beat(self) -> None:
        self.store.add(f"autotp/pulse/{self.rank}", 1)

    def pulse(self, rank: int) -> int:
        """0 until that rank has begun to use autotp."""
        return self.store.add(f"autotp/pulse/{rank}", 0)

    def post(self, note: str | None) -> None:
        if note is None:
            self.store.delete_key(f"autotp/note/{self.rank}")
        else:
            self.store.set(f"autotp/note/{self.rank}", note)

    def note_of(self, rank: int) -> str | None:
        return self._read(f"autotp/note/{rank}")

    def settled_notes(self) -> list[str] | None:
        """As ``all_notes``, if they stay the same for longer than a note outlives its wait."""
        notes = self.all_notes()
        if notes is None:
            return None
        time.sleep(3 * TICK)
        return notes if self.all_notes() == notes else None

    def all_notes(self) -> list[str] | None:
        """By rank. ``None`` while some rank is still working."""
        if not self.store.check([f"autotp/note/{rank}" for rank in range(self.size)]):
            return None
        notes = [self.note_of(rank) for rank in range(self.size)]
        return None if None in notes else notes  # type: ignore[return-value]

    def give_verdict(self, text: str) -> None:
        self.store.set(_VERDICT, text)

    def verdict(self) -> str | None:
        return self._read(_VERDICT)

    def _read(self, key: str) -> str | None:
        """``get`` would wait for a key that is missing. This sets nothing, since no note is a lone line break."""
        value = self.store.compare_set(key, "\n", "\n").decode()
        return None if value == "\n" else value


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    more = f" and {len(numbers) - _SHOWN_RANKS} more" if len(numbers) > _SHOWN_RANKS else ""
    return f"rank {', '.join(numbers[:_SHOWN_RANKS])}{more}"


def summary(notes: Iterable[str | None]) -> str:
    """A line for each different note, with its ranks."""
    ranks: dict[str, list[int]] = {}
    for rank, note in enumerate(notes):
        if note:
            ranks.setdefault(note, []).append(rank)
    return "".join(f"\n  {name_ranks(each)} {note}" for note, each in ranks.items())
