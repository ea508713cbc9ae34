"""What ranks tell each other through the process group's store, which works while their collectives hang."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

AT_MEETING = "is at "  # how a note begins whose rank will raise an error by itself
HAS_ENDED = "has ended"
HAS_FAILED = "has ended with "  # and then the error
TICK = 0.5  # seconds between two looks at a rank
_SHOWN_RANKS = 8
_VERDICT = "autotp/verdict"
_HURRY = "autotp/hurry"
_LEAST_SILENCE = 10.0


def patience() -> float:
    return float(os.environ.get("AUTOTP_TIMEOUT", "40"))


def short_patience() -> float:
    """Once a rank has ended, or waits for an answer that does not come."""
    return min(patience(), 4.0)


def silence() -> float:
    """The seconds without a pulse, after which a rank counts as lost."""
    return max(patience(), _LEAST_SILENCE)


class Note(NamedTuple):
    """What a rank does in place of working."""

    text: str
    collectives: dict[str, int]  # that it is in: their identities, and how many ranks each needs


def _is_under_way(notes: list[Note]) -> bool:
    """Whether some collective has all its ranks. It then waits only for a long transfer, or for a slow GPU."""
    present = Counter(each for note in notes for each in note.collectives.items())
    return any(count >= needed > 0 for (_, needed), count in present.items())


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

    def post(self, note: Note | None) -> None:
        if note is None:
            self.store.delete_key(f"autotp/note/{self.rank}")
        else:
            self.store.set(f"autotp/note/{self.rank}", json.dumps(note))

    def text_of(self, rank: int) -> str | None:
        note = self._note_of(rank)
        return note.text if note else None

    def standstill(self) -> list[str] | None:
        """What each rank does, if none of them can go on. Notes must stay the same for longer than they may lag."""
        notes = self._all_notes()
        if notes is None or _is_under_way(notes):
            return None
        time.sleep(4 * TICK)
        return [note.text for note in notes] if self._all_notes() == notes else None

    def hurry(self, change: int = 1) -> None:
        """Have ranks that wait say so sooner, or with -1 take that back. Some rank suspects that they wait for it."""
        self.store.add(_HURRY, change)

    def is_hurried(self) -> bool:
        return self.store.add(_HURRY, 0) > 0

    def waits_for_the_ended(self) -> bool:
        """Whether all ranks that have not ended wait in collectives that lack a rank."""
        notes = self._all_notes() or []
        waiting = [note.text for note in notes if not note.text.startswith(HAS_ENDED)]
        return bool(waiting) and not _is_under_way(notes) and not any(text.startswith(AT_MEETING) for text in waiting)

    def _all_notes(self) -> list[Note] | None:
        """By rank. ``None`` while some rank is still working."""
        if not self.store.check([f"autotp/note/{rank}" for rank in range(self.size)]):
            return None
        notes = [note for note in map(self._note_of, range(self.size)) if note]
        return notes if len(notes) == self.size else None

    def _note_of(self, rank: int) -> Note | None:
        text = self._read(f"autotp/note/{rank}")
        return None if text is None else Note(*json.loads(text))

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
