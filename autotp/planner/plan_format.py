"""The JSON form of a plan. docs/plans.md describes it."""

from __future__ import annotations

import hashlib
import json
from typing import Literal

import pydantic

from autotp.core.errors import UsageError, without_repeats

VERSION = 1
MAX_BYTES = 64 * 2**20


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Parameter(_Strict):
    """One entry of a plan, as it is stored."""

    shape: tuple[pydantic.NonNegativeInt, ...] = pydantic.Field(max_length=16)
    style: str = pydantic.Field(pattern="^(column|row|vocabulary|expert|replicated)$")
    dim: int | None = None
    pieces: list[list[tuple[int, int]]] | None = None
    reason: str = ""
    dims: dict[str, int] = {}


class StoredPlan(_Strict):
    """A whole plan, as it is stored."""

    format: Literal["autotp-plan"]
    version: Literal[1]
    model: str
    tp: int = pydantic.Field(ge=1, le=4096)
    collectives: dict[str, int] | None = None
    counted_for: str = ""  # a digest of the entries, which tells whether the count still holds
    cuts: list[str] | None = None
    parameters: dict[str, Parameter]

    @property
    def is_unedited(self) -> bool:
        return self.counted_for == _digest(self.parameters)


def _digest(parameters: dict[str, Parameter]) -> str:
    splits = [(name, entry.style, entry.dim, entry.pieces) for name, entry in sorted(parameters.items())]
    return hashlib.sha256(json.dumps(splits).encode()).hexdigest()[:16]


def dump(
    model: str, tp: int, collectives: dict[str, int] | None, parameters: dict[str, Parameter], cuts: list[str] | None
) -> str:
    """The text of a plan's file. It has one line for each parameter, for editing by hand."""
    header = {
        "format": "autotp-plan",
        "version": VERSION,
        "model": model,
        "tp": tp,
        "collectives": collectives,
        "counted_for": _digest(parameters),
    } | ({} if cuts is None else {"cuts": cuts})
    fields = [f"  {_field(key, value)}" for key, value in header.items()]
    rows = [f"    {_field(name, entry.model_dump(exclude_defaults=True))}" for name, entry in parameters.items()]
    fields.append('  "parameters": {\n' + ",\n".join(rows) + "\n  }")
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _field(key: str, value: object) -> str:
    return f"{json.dumps(key)}: {json.dumps(value)}"


def parse(text: str | bytes) -> StoredPlan:
    """Read and check the text of a plan's file."""
    if len(text) > MAX_BYTES:
        raise UsageError(f"a plan may have at most {MAX_BYTES // 2**20} MiB")
    try:
        data = json.loads(text.encode() if isinstance(text, str) else text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not valid JSON: {error}") from error
    if not isinstance(data, dict) or data.get("format") != "autotp-plan":
        raise UsageError('not an autotp plan: "format": "autotp-plan" is missing')
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise UsageError(f"the plan has format version {data['version']}; this autotp reads {VERSION}. Upgrade autotp")
    try:
        return StoredPlan.model_validate(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        keys = " > ".join(map(str, first["loc"]))
        raise UsageError(f"{keys}: {first['msg']}") from error
