"""Say why a region could not be captured as one graph, at which line, and what would help."""

from __future__ import annotations

import re

from autotp.core.errors import first_line
from autotp.core.places import Line, is_model_code
from autotp.passes import torch_internals as internals


class NotCapturable(Exception):
    """The graph would not mean what the code means."""

    def __init__(self, problem: str, remedy: str, line: Line | None = None) -> None:
        super().__init__(problem)
        self.remedy = remedy
        self.line = line


class MeantToBreak(Exception):
    """The region's own code must run, and its parts become regions. There is nothing for the user to mend."""


def describe(error: Exception) -> str:
    """The cause of a failed capture, in words.

    It names no layer. A break is met again in each smaller region around it, and must count as one cause.
    """
    inner = error.inner_exception if isinstance(error, internals.BackendCompilerFailed) else error
    if isinstance(inner, MeantToBreak):
        return ""
    text = first_line(inner)
    explanation = re.search(r"Explanation: (.*)", str(inner))
    if explanation:
        text += f": {explanation[1].rstrip('.')}"
    line = inner.line if isinstance(inner, NotCapturable) else _line_of(error)
    if line:
        text += f" at {line}"
    return f"{text.rstrip('.')}. {_remedy(error, inner, line)}"


def _line_of(error: Exception) -> Line | None:
    """The innermost line of model code that Dynamo was tracing, or else the innermost of any code."""
    lines = [Line(frame.filename, frame.lineno or 0) for frame in internals.traced_stack(error)]
    candidates = [line for line in lines if is_model_code(line.file)] or lines
    return candidates[-1] if candidates else None


def _remedy(error: Exception, inner: Exception, line: Line | None) -> str:
    if isinstance(inner, NotCapturable):
        return inner.remedy
    if isinstance(error, internals.FailOnRecompileLimitHit):
        return "Pass the values that change between calls as tensors. TORCH_LOGS=recompiles shows which they are"
    if line is None or isinstance(error, internals.BackendCompilerFailed):
        return "The logger `autotp` has the traceback at level DEBUG, which shows the op to replace"
    return "Rewrite that line so that torch.compile can capture it, or move it out of the layer"
