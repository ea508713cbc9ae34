"""transformers collects attentions and router logits with hooks that read a context variable, which Dynamo cannot."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def traceable_recording() -> Iterator[None]:
    """Use the global that it keeps for compiled code. Each call gets empty lists, or each layer would recompile."""
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    if collector is None or collector.compiling:
        yield
        return
    real = collector.get()
    fresh = {key: [] for key, value in (real or {}).items() if isinstance(value, list) and key != "hidden_states"}  # type: ignore[var-annotated]
    collector.global_var, collector.compiling = real and real | fresh, True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = None, False
    for key, values in fresh.items():
        real[key] += values
