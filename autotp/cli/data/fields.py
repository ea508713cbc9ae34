"""What the names of a record's fields mean, and which of them to train on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]
CHATS = ("messages", "conversations", "conversation")
JOINED = ("prompt", "completion")
_PAIRS = (JOINED, ("instruction", "output"))
# Fields that go with a chat or a question.
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
REASONING = ("reasoning_content", "reasoning", "thinking")
CONTEXT = ("input", "context")
_BESIDE_A_CHAT = {*SYSTEM, *TOOLS, *REASONING, "history", "chat_template_kwargs"}
# Fields without which a record would teach something else.
_PREFERENCES = ("chosen", "rejected")  # also as parts of names
LABELS = {"label", "labels", "kto_tag"}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
_ANSWERS = {"answer", "completion", "output", "response", "solution", "target"}
KNOWN_NAMES = {"text", "id", "prompt", "instruction", "question", *CHATS, *CONTEXT, *SYSTEM, *_ANSWERS}


def with_plain_names(members: dict[str, Any]) -> Record:
    plain = {name.strip().lower(): value for name, value in members.items()}
    if len(plain) < len(members):
        raise ValueError(f"two of the fields {listed(members)} differ only in their letter case or spaces")
    return plain


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names) or "none"


@dataclass
class Fields:
    """The fields of a whole file."""

    names: list[str]
    filled: set[str]  # in any record
    with_text: set[str]
    with_lists: set[str]

    @staticmethod
    def of(records: Iterable[Record]) -> Fields:
        names: dict[str, None] = {}
        filled, with_text, with_lists = set(), set(), set()
        for record in records:
            for name, value in record.items():
                names[name] = None
                if not is_filled(value):
                    continue
                filled.add(name)
                if isinstance(value, list):
                    with_lists.add(name)
                if isinstance(value, list) or (isinstance(value, str) and not value.isdigit()):
                    with_text.add(name)
        return Fields(list(names), filled, with_text, with_lists)

    def choose(self) -> tuple[str, ...]:
        """The field to train on, or those of a question and its answer."""
        self._refuse_preferences()
        known = [name for name in ("text", *CHATS) if name in self.names]
        pairs = [pair for pair in _PAIRS if set(self.names) >= set(pair)]
        if not known and len(pairs) == 1:
            chosen: tuple[str, ...] = pairs[0]
        elif len(known or self.with_text) == 1:
            chosen = tuple(known or self.with_text)
        else:
            raise ValueError(
                f"cannot tell which of the fields {listed(self.names)} to train on. "
                "Pass --field NAME, or --field QUESTION,ANSWER"
            )
        may_be_rendered = chosen == ("text",) and pairs  # as Alpaca's is, from its other fields
        needed = LABELS | _MEDIA | (set() if may_be_rendered or len(chosen) > 1 else _ANSWERS | _BESIDE_A_CHAT)
        if lost := [name for name in self.unused_beside(chosen) if name in needed]:
            raise ValueError(
                f"training on {listed(chosen)} would leave out {listed(lost)}, which may change what a record means. "
                f"Pass --field QUESTION,ANSWER, or --field {','.join(chosen)} if that is what you want"
            )
        return chosen

    def _refuse_preferences(self) -> None:
        found = [name for name in self.names if name in self.filled and any(word in name for word in _PREFERENCES)]
        if found:
            question = [name for name in (*CHATS, "prompt", "instruction", "question", "input") if name in self.names]
            answer = [name for name in found if "chosen" in name] or ["ANSWER"]
            raise ValueError(
                f"it holds preferences, in {listed(found)}. To train on the chosen answers, pass "
                f"--field {','.join([*question[:1], answer[0]])}. To learn from both, use TRL's DPOTrainer"
            )

    def unused_beside(self, chosen: tuple[str, ...]) -> list[str]:
        """The fields that hold something, and do not reach the model."""
        used = set(chosen)
        if len(chosen) > 1 or chosen[0] in {*CHATS, *self.with_lists}:
            used |= _BESIDE_A_CHAT
        if chosen[0] == "instruction" and len(chosen) > 1:
            used |= set(CONTEXT)
        return [name for name in self.names if name in self.filled and name not in used]
