"""What a run of ``autotp train`` records of itself in its checkpoints, and what that means for a resumed one."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotp.checkpoint import folder
from autotp.checkpoint.loading import find, open_found
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.ranks.restarts import may_be_restarted
from autotp.huggingface import finding

from . import data

# A resumed run takes these flags from the run unless they are given. If they are, the first kind is followed.
_FOLLOWED = ("steps", "batch_size", "accumulate", "seq_len", "lr", "schedule", "warmup", "dtype", "float8")
_OF_THE_DATA = ("field", "loss_on", "held_out")
_OF_EVALUATION = ("eval_data", "eval_every")
_FIXED = ("lora", "four_bit", "seed")
_RECORDED = (*_FOLLOWED, *_OF_THE_DATA, *_OF_EVALUATION, *_FIXED, "data", "config")
_PATHS = ("data", "eval_data", "config")


def recorded_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] and os.path.abspath(flags[name]) if name in _PATHS else flags[name] for name in _RECORDED}


def checkpoint_to_resume(resume: Path | None, out: Path | None) -> Path | None:
    """The newest in a folder, whatever a file ``latest`` there says."""
    if out and may_be_restarted() and folder.checkpoints_in(out):
        resume = out
    if resume is None:
        return None
    inside = [] if folder.has_manifest(resume) else folder.checkpoints_in(resume)
    return inside[-1] if inside else find(resume)


@dataclass
class Past:
    """The checkpoint that a run goes on from. Those of scripts, DeepSpeed and earlier releases have no ``run``."""

    path: Path
    run: dict[str, Any]
    position: dict[str, Any] | None  # in the data
    origin: str | None
    rate: float | None  # before any schedule
    has_schedule: bool
    lacks_weights: bool

    @staticmethod
    def of(path: Path) -> Past:
        contents = open_found(path, checks_all=False)
        extra = contents.of_rank(Mesh.seen_by(0).topology).get("extra")
        extra = extra if isinstance(extra, dict) else {}
        run, position = (extra[key] if isinstance(extra.get(key), dict) else None for key in ("autotp train", "data"))
        values = contents.values
        has_schedule, lacks_weights = values.get("scheduler") is not None, bool(values.get("left_out"))
        rate = next((group.get("initial_lr", group.get("lr")) for group in contents.groups), None)
        return Past(path, run or {}, position, values.get("origin"), rate, has_schedule, lacks_weights)

    def completed(self, flags: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
        """The flags, with the run's own for those that were not given."""
        own = self.run.get("flags") or ({} if "config" in given else {"lr": self.rate})
        own = {name: Path(value) if name in _PATHS and value else value for name, value in own.items()}
        if own.get("config") and "config" not in given:
            raise UsageError(f"{self.path} was trained with a config. Pass --config {own['config']}")
        if own.get("data") and "data" not in given and flags["keep"]:
            raise UsageError(f"--keep removes checkpoints, so confirm the run's data: pass --data {own['data']}")
        takes_other_data = self._takes_other_data(flags, given)
        for name in (*_FIXED, *(() if takes_other_data else _OF_THE_DATA)):
            if name in given and flags[name] != own.get(name, flags[name]):
                flag = "--4bit" if name == "four_bit" else f"--{name.replace('_', '-')}"
                before = f"with {flag} {own[name]}" if own[name] not in (None, False) else f"without {flag}"
                raise UsageError(f"{self.path} was trained {before}, and a resumed run cannot change that")
        not_taken = {*given, *((*_OF_THE_DATA, "seq_len") if takes_other_data else ())}
        if takes_other_data and own.get("held_out"):
            not_taken.add("eval_every")
        return flags | {name: value for name, value in own.items() if name not in not_taken}

    def _takes_other_data(self, flags: dict[str, Any], given: Collection[str]) -> bool:
        """That makes another run, so it must not save among this one's checkpoints."""
        is_named = "data" in given and os.path.abspath(flags["data"]) != self.run.get("flags", {}).get("data")
        return is_named and not (flags["out"] and flags["out"].resolve() == self.path.resolve().parent)

    def require_same_model(self, model: str) -> None:
        """Under LoRA the checkpoint lacks the base's weights. Otherwise the same name is enough."""
        if not self.lacks_weights and (not self.run or finding.lasting_name(model) == self.run["model"]):
            return
        expected = self.run.get("weights")
        if expected is None and self.origin and self.origin != model:
            with contextlib.suppress(UsageError):  # it has moved
                expected = finding.fingerprint(self.origin)
        if expected not in (None, finding.fingerprint(model)):
            own = self.run.get("model", self.origin)
            raise UsageError(f"{self.path} was trained from {own}, and {model} now has other weights than that had")

    def place_in(self, survey: data.Survey, flags: dict[str, Any]) -> dict[str, int] | None:
        """Where to go on in the data, or ``None`` for its top."""
        if self.position is None or "sha256" not in self.position:
            return None
        position = self.position if self.run else _in_entries(self.position, survey)
        if position["sha256"] == survey.digest:
            return position
        if flags["data"] and (not self.run or self._takes_other_data(flags, ["data"])):
            return None
        if not self.run:
            raise UsageError(f"{self.path} was not trained on the sample text. Pass its --data")
        raise UsageError(
            f"{self.path} was trained on {self.run['flags']['data'] or 'the sample text'} as it was then, and "
            f"{survey.source.path} has other records. To train on those, give them a new name and choose another --out"
        )


def _in_entries(position: dict[str, Any], survey: data.Survey) -> dict[str, Any]:
    """Checkpoints without a ``run`` have a digest of the rendered text, and count only the entries that have some."""
    digest, passages, wanted = hashlib.sha256(), 0, 0
    for number, entry in enumerate(survey.source.entries()):
        if (text := survey.source.passage(entry).text).strip():
            digest.update(text.encode())
            wanted, passages = number if passages == position["passage"] else wanted, passages + 1
    is_same = digest.hexdigest() == position["sha256"]
    return {"sha256": survey.digest if is_same else "", "entry": wanted, "token": position["token"]}
