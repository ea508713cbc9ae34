"""What autotp raises and warns."""

from typing import Any


class UsageError(ValueError, RuntimeError):
    """A mistake in the arguments, the files or the launch. The message says how to mend it."""


class SlowPathWarning(UserWarning):
    """Part of the model runs more slowly than it could. The numbers are still right."""


class ShardWarning(UserWarning):
    """A line had to gather a large parameter, gradient or optimizer state. Its result is right."""


class SkippedStepWarning(UserWarning):
    """An optimizer step was skipped on all ranks, because a gradient was not finite."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """Gradients have not been finite for so many steps that the run is stopped."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For a JSON parser, which would let the last of two equal keys win."""
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"{key!r} is given twice")
        data[key] = value
    return data
