"""Say where a step's time goes, from the events of a profile in Chrome's trace format."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Event = Mapping[str, Any]
Span = tuple[float, float]

PRODUCTS, ATTENTION, OTHER, COMMUNICATION = "products", "attention", "other kernels", "exposed communication"
KINDS = (PRODUCTS, ATTENTION, OTHER, COMMUNICATION)

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_PRODUCT_OP = re.compile(r"aten::.*(mm|mm_v2|convolution|convolution_backward)$")
_ATTENTION_OP = re.compile(r"(?!triton_|autograd::).*::.*(attention|attn|scaled_dot_product)")
_COLLECTIVE_OP = re.compile(r"c10d::|_c10d_functional::wait_tensor")
_COMPUTE_OP = re.compile(r"aten::|Optimizer\.step|.*CompiledFxGraph")


def milliseconds_by_kind(events: Sequence[Event]) -> dict[str, float]:
    """Each moment counts once. A collective that runs behind a kernel is hidden, and does not count."""
    spans: dict[str, list[Span]] = defaultdict(list)
    if kernels := device_work(events):
        launchers = _Launchers(events)
        for kernel in kernels:
            spans[_kind_of_kernel(kernel["name"], launchers.op_of(kernel))].append(_span(kernel))
        precedence = (PRODUCTS, ATTENTION, OTHER, COMMUNICATION)
    else:  # ops nest on a CPU: attention calls products, and a compiled graph calls all the rest
        for event in events:
            if event.get("cat") in ("cpu_op", "user_annotation") and (kind := _kind_of_op(event["name"])):
                spans[kind].append(_span(event))
        precedence = (ATTENTION, PRODUCTS, COMMUNICATION, OTHER)
    times = {}
    so_far: list[Span] = []
    for kind in precedence:
        covered = _length(so_far)
        so_far += spans[kind]
        times[kind] = _length(so_far) - covered
    return {kind: times[kind] / 1000 for kind in KINDS}


def device_work(events: Iterable[Event]) -> list[Event]:
    return [event for event in events if event.get("cat") in _DEVICE_WORK]


def _kind_of_op(name: str) -> str | None:
    patterns = {COMMUNICATION: _COLLECTIVE_OP, ATTENTION: _ATTENTION_OP, PRODUCTS: _PRODUCT_OP, OTHER: _COMPUTE_OP}
    return next((kind for kind, pattern in patterns.items() if pattern.match(name)), None)


def _kind_of_kernel(name: str, op: str) -> str:
    if name.lower().startswith(("nccl", "rccl")):
        return COMMUNICATION
    if name.startswith("triton_"):  # Inductor names a kernel after any op near it. Only its templates multiply
        if not name.startswith("triton_tem"):
            return OTHER
        return ATTENTION if "attention" in name else PRODUCTS
    return _kind_of_op(op) or OTHER


class _Launchers:
    """Which op on the host launched a kernel."""

    def __init__(self, events: Iterable[Event]) -> None:
        ops = [event for event in events if event.get("cat") == "cpu_op"]
        self._by_id = {op["args"].get("External id"): op for op in ops}
        self._collectives: dict[Any, list[Span]] = defaultdict(list)
        for op in sorted(ops, key=_span):
            if op["name"].startswith("c10d::"):
                self._collectives[op["tid"]].append(_span(op))

    def op_of(self, kernel: Event) -> str:
        """The innermost op, or the collective around it, which may move its data with copies."""
        op = self._by_id.get(kernel["args"].get("External id"))
        if op is None:
            return ""
        collectives = self._collectives[op["tid"]]
        index = bisect.bisect(collectives, op["ts"], key=lambda span: span[0]) - 1
        return "c10d::" if index >= 0 and op["ts"] < collectives[index][1] else op["name"]


def _span(event: Event) -> Span:
    return event["ts"], event["ts"] + event["dur"]


def _length(spans: Iterable[Span]) -> float:
    """Of the union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
