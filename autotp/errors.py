"""What autotp raises and warns."""


class UsageError(ValueError, RuntimeError):
    """A mistake in the arguments, the files or the launch. The message says how to mend it."""


class SlowPathWarning(UserWarning):
    """Part of the model runs more slowly than it could. The numbers are still right."""


class SkippedStepWarning(UserWarning):
    """An optimizer step was skipped on all ranks, because a gradient was not finite."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """Gradients have not been finite for so many steps that the run is stopped."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
