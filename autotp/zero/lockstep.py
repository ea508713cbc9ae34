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

import itertools
import posixpath
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.ranks.agreement import difference

from .label_counts import gather_counts
from .transport import Gather, Reduce
from .weight import Weight

_HISTORY = 4  # scripts since the last backward that say which one comes next
_MOST_SCRIPTS = 64
_MOST_SETS = 3  # of weights, that a meeting can unite
_MOST_UNMET_FORWARDS = 8  # that wait for a backward to meet in

Kind = Literal[
    "use",
    "gather",
    "gather exactly",
    "share peaks",
    "reduce",
    "count labels",
    "end",
    "meet before forward",
    "meet after forward",
    "meet after backward",
    "meet to keep",
]


class Action(NamedTuple):
    """Something that every rank of a dp group must do at the same point."""

    kind: Kind
    weights: tuple[Weight, ...] = ()
    dtype: torch.dtype | None = None  # in which gradients travel, or weights that are rounded

    def describe(self) -> dict[str, str]:
        names = [weight.layout.name for weight in self.weights]
        return {"the next module": _common_module(names), "the next action": " ".join([self.kind, *names])}


def _common_module(names: Sequence[str]) -> str:
    """The name of the smallest module that holds all these parameters, or the first's if that is the whole model."""
    if not names:
        return "none"
    folders = [posixpath.dirname(name.replace(".", "/")) for name in names]
    return posixpath.commonpath(folders).replace("/", ".") or names[0]


Script = tuple[Action, ...]


@dataclass
class _Guess:
    script: Script
    is_trusted: bool  # leaving a script costs its remaining traffic, so one that replaces another must come twice


class Lockstep:
    """Learns the scripts of a dp group, and holds this rank to them.

    Every choice here follows from actions that the ranks have compared, so all of them make the same.
    """

    def __init__(self, weights: Sequence[Weight], mesh: Mesh, checks: bool, abandon: Callable[[], None]) -> None:
        """Without ``checks`` there are only meetings. ``abandon`` is called before a disagreement is raised."""
        self.checks = checks
        self._weights = weights
        self._mesh = mesh
        self._dp = mesh.dp_cp
        self.has_news = False  # a rank sets it, and after the next exchange it is set on all
        self._abandon = abandon
        self._done: list[Action] = []  # since the last meeting
        self._script: Script | None = None  # that this rank is following; without one, every action is compared
        self._history: tuple[Script, ...] = ()
        self._guesses: dict[tuple[Script, ...], _Guess] = {}  # the script that last came after each history

    @property
    def has_acted_since_meeting(self) -> bool:
        return bool(self._done)

    def announce(self, action: Action) -> None:
        if not self.checks:
            return
        if self._script is None or self._script[len(self._done)] != action:
            self._compare(action, ())
        self._done.append(action)

    def meet(self, action: Action, *sets: Collection[Weight]) -> list[list[Weight]]:
        """End a script. Returns, for each set, the weights that are in it on any rank."""
        united = self._compare(action, sets)
        if self.checks:
            self._learn((*self._done, action))
        return united

    def end_forward(self, may_put_off_meeting: bool) -> None:
        """Meet now, or leave that to backward if it is allowed and not too many forwards are waiting for one."""
        if not self.checks:
            return
        end = Action("end")
        if may_put_off_meeting and self._done.count(end) < _MOST_UNMET_FORWARDS:
            self.announce(end)
        else:
            self.meet(Action("meet after forward"))

    def forget_scripts(self) -> None:
        """Right after a meeting, on all ranks: the actions will change, and leaving a script would cost its traffic."""
        self._script = None
        self._guesses.clear()

    def poll(self, *flags: bool) -> Callable[[], list[bool]]:
        """Ask, in no script, whether any rank has each of three flags at most. Only the function returned waits."""
        padding = [False] * (len(self._weights) * _MOST_SETS - len(flags))
        wait = self._start_exchange(Action("count labels"), [*flags, *padding])
        return lambda: [bool(flag) for flag in wait()[: len(flags)]]

    def _compare(self, action: Action, sets: Sequence[Collection[Weight]]) -> list[list[Weight]]:
        flags = self._start_exchange(action, self._flags_of(sets))()
        return [self._flagged_weights(flags, index) for index in range(len(sets))]

    def _start_exchange(self, action: Action, flags: Sequence[bool]) -> Callable[[], list[int]]:
        """Start the one exchange. It has the same size whatever the action, as ranks may come with different ones."""
        self._leave_script()
        position = len(self._done)
        digest = zlib.crc32(f"{position} {action.describe()} {action.dtype}".encode()) >> 1
        # The exchange takes the maximum, which for a negated number gives the minimum.
        message = torch.tensor([digest, -digest, -position, self.has_news, *flags], dtype=torch.int32)
        work = dist.all_reduce(message, dist.ReduceOp.MAX, self._dp.host_group, async_op=True)

        def wait() -> list[int]:
            if work is not None:
                work.wait()
            highest, minus_lowest, minus_earliest, has_news, *united = message.tolist()
            if highest != -minus_lowest:
                earliest = -minus_earliest
                self._disagree([*self._done, action][earliest])
            self.has_news |= bool(has_news)
            return united

        return wait

    def _flags_of(self, sets: Sequence[Collection[Weight]]) -> list[bool]:
        """For each set, whether it holds each weight. Empty sets fill the message up."""
        flags: list[bool] = []
        for members in sets:
            flags += [weight in members for weight in self._weights]
        return flags + [False] * (len(self._weights) * (_MOST_SETS - len(sets)))

    def _flagged_weights(self, flags: Sequence[int], set_index: int) -> list[Weight]:
        start = set_index * len(self._weights)
        return list(itertools.compress(self._weights, flags[start:]))

    def _leave_script(self) -> None:
        """Take part in the script's remaining collectives, which the other ranks may be waiting in."""
        script = self._script or ()
        self._script = None
        for skipped in script[len(self._done) :]:
            self._stand_in(skipped)

    def _stand_in(self, action: Action) -> None:
        """Take part in a collective of the script, and discard the result."""
        with torch.no_grad():
            if action.kind in ("gather", "gather exactly"):
                Gather(action.weights, rounds=action.dtype is not None).wait()
            elif action.kind == "share peaks":
                zeros = torch.zeros(len(action.weights), 1, dtype=torch.float32, device=action.weights[0].device)
                self._mesh.world.max_over_ranks(zeros)
            elif action.kind == "reduce":
                assert action.dtype is not None
                Reduce(dict.fromkeys(action.weights, None), action.dtype, 1.0).wait()
            elif action.kind == "count labels":
                gather_counts(None, self._weights[0].device, self._mesh["dp"])

    def _disagree(self, action: Action) -> NoReturn:
        """Raise on every rank. ``action`` is this rank's, at the first place where the ranks differ."""
        assert self._dp.host_group is not None
        found = difference(action.describe(), self._dp.host_group) or "their gradients have different types"
        self._done = []
        self._history = ()
        self._guesses.clear()
        self._abandon()
        if not self.checks:
            raise UsageError(f"dp ranks must run forward and backward together, but {found}")
        raise UsageError(f"at ZeRO stage 3, dp ranks must call the same modules in the same order, but {found}")

    def _learn(self, script: Script) -> None:
        """Remember the script that has just ended, and choose the one to follow next."""
        if len(self._guesses) >= _MOST_SCRIPTS:
            self._guesses.clear()
        earlier = self._guesses.get(self._history)
        self._guesses[self._history] = _Guess(script, is_trusted=earlier is None or earlier.script == script)
        self._done = []
        if script[-1].kind == "meet after backward":
            self._history = ()
        else:
            self._history = (*self._history, script)[-_HISTORY:]
        following = self._guesses.get(self._history)
        self._script = following.script if following and following.is_trusted else None
