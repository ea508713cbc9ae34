"""Time and profile a training step on this rank's device."""

from __future__ import annotations

import functools
import json
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from .timeline import Event

Step = Callable[[], object]

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that a GPU's contains counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "MI300X": 1307}
_LONG_ENOUGH = 0.01  # seconds


def clock(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds_a_step(step: Step, count: int, device: torch.device) -> float:
    """The steps follow each other with no wait between them, as in training."""
    start = clock(device)
    for _ in range(count):
        step()
    return (clock(device) - start) / count


def profile(step: Step, count: int, device: torch.device, path: Path | None = None) -> list[Event]:
    """The events of that many steps. With a ``path``, the trace is kept there."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile() as profiler:
            seconds_a_step(step, count, device)
        draft = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(draft))
        text = draft.read_bytes()
    if path:
        path.write_bytes(text)
    return json.loads(text, strict=False)["traceEvents"]


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """Operations a second, and where the figure is from."""
    listed = next((peak for name, peak in _PEAKS.items() if name in device_name(device)), None)
    if listed and dtype.itemsize == 2:
        return listed * 1e12, "by the data sheet"
    for size in (256, 512, 1024, 2048, 4096, 8192):  # until a product takes long enough to fill the device
        square = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
        best = min(seconds_a_step(functools.partial(torch.mm, square, square), 2, device) for _ in range(3))
        if best > _LONG_ENOUGH:
            break
    return 2 * size**3 / best, "measured on a large product"
