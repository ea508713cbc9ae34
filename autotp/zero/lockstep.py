"""Keep the ranks of a dp group on the same collectives, without asking them before each one.

At stage 3, ranks that call different blocks would start different collectives, and hang or mix up their weights.
So a rank announces each *action* before it takes it. The ranks *meet* in an exchange between their hosts when a
backward ends, and in some forwards. The actions from one meeting to the next are a *script*.

While no script is known, the ranks compare every action on the host. Once one is known, a rank only compares its
action with the script. If that differs, the others may have gone on, so the rank first takes part in all the script's
remaining collectives, and then arrives at the meeting. There the ranks learn whether all of them left the script
alike, in which case they go on and learn a new one. Otherwise all of them raise.
"""

from __future__ import annotations

import posixpath
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from autotp.core.agreement import difference
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh

from .transport import Gather, Reduce
from .weight import Weight

_HISTORY = 4  # scripts since the last backward that say which one comes next
_MOST_SCRIPTS = 64
_SETS = 2  # of weights, that a meeting can unite


class Action(NamedTuple):
    kind: Literal["use", "gather", "reduce", "end", "meet before forward", "meet after forward", "meet after backward"]
    weights: tuple[Weight, ...] = ()
    dtype: torch.dtype | None = None  # in which gradients travel

    def describe(self) -> dict[str, str]:
        names = [weight.layout.name for weight in self.weights]
        paths = [name.replace(".", "/").rpartition("/")[0] for name in names]
        module = (posixpath.commonpath(paths).replace("/", ".") or names[0]) if names else "none"
        return {"the next module": module, "the next action": " ".join([self.kind, *names])}


Script = tuple[Action, ...]


@dataclass
class _Guess:
    script: Script
    is_trusted: bool  # leaving a script costs its remaining traffic, so one that replaces another must come twice


class Lockstep:
    """Every choice here follows from actions that the ranks have compared, so all of them make the same."""

    def __init__(self, weights: Sequence[Weight], mesh: Mesh, checks: bool, abandon: Callable[[], None]) -> None:
        """Without ``checks`` there are only meetings. ``abandon`` is called before a disagreement is raised."""
        self.weights, self.mesh, self.checks, self._abandon = weights, mesh, checks, abandon
        self.done: list[Action] = []  # since the last meeting
        self._script: Script | None = None
        self._history: tuple[Script, ...] = ()
        self._guesses: dict[tuple[Script, ...], _Guess] = {}

    def announce(self, action: Action) -> None:
        if self.checks:
            if self._script is None or self._script[len(self.done)] != action:
                self._compare(action, ())
            self.done.append(action)

    def meet(self, action: Action, *sets: Collection[Weight]) -> list[list[Weight]]:
        """Returns, for each set, the weights that are in it on any rank."""
        united = self._compare(action, sets)
        if self.checks:
            self._learn((*self.done, action))
        return united

    def _compare(self, action: Action, sets: Sequence[Collection[Weight]]) -> list[list[Weight]]:
        """The one exchange. It has the same size whatever the action, as ranks may come with different ones."""
        script, self._script = self._script or (), None
        for skipped in script[len(self.done) :]:
            self._stand_in(skipped)
        count, position = len(self.weights), len(self.done)
        mark = zlib.crc32(f"{position} {action.describe()} {action.dtype}".encode()) >> 1
        flags = [weight in each for each in sets for weight in self.weights] + [False] * (count * (_SETS - len(sets)))
        message = torch.tensor([mark, -mark, -position, *flags], dtype=torch.int32)
        dist.all_reduce(message, dist.ReduceOp.MAX, self.mesh["dp"].host_group)
        highest, minus_lowest, minus_earliest, *found = message.tolist()
        if highest != -minus_lowest:
            self._disagree([*self.done, action][-minus_earliest])
        rows = [found[index * count : (index + 1) * count] for index in range(len(sets))]
        return [[weight for weight, flag in zip(self.weights, row, strict=True) if flag] for row in rows]

    def _stand_in(self, action: Action) -> None:
        """Take part in a collective of the script, and discard the result."""
        assert self.mesh["dp"].group is not None and self.mesh["dp"].second_group is not None
        with torch.no_grad():
            if action.kind == "gather":
                Gather(action.weights, self.mesh["dp"].group).wait()
            elif action.kind == "reduce":
                assert action.dtype is not None
                Reduce(dict.fromkeys(action.weights), action.dtype, 1.0, self.mesh["dp"].second_group).wait()

    def _disagree(self, action: Action) -> NoReturn:
        """``action`` is this rank's, at the first place where the ranks differ."""
        assert self.mesh["dp"].host_group is not None
        found = difference(action.describe(), self.mesh["dp"].host_group) or "their gradients have different types"
        self.done, self._history = [], ()
        self._guesses.clear()
        self._abandon()
        if not self.checks:
            raise UsageError(f"dp ranks must run forward and backward together, but {found}")
        raise UsageError(f"at ZeRO stage 3, dp ranks must call the same modules in the same order, but {found}")

    def _learn(self, script: Script) -> None:
        if len(self._guesses) >= _MOST_SCRIPTS:
            self._guesses.clear()
        before = self._guesses.get(self._history)
        self._guesses[self._history] = _Guess(script, before is None or before.script == script)
        ends_step = script[-1].kind == "meet after backward"
        self.done, self._history = [], () if ends_step else (*self._history, script)[-_HISTORY:]
        following = self._guesses.get(self._history)
        self._script = following.script if following and following.is_trusted else None
