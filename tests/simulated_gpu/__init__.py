"""A CUDA device for torch's CPU build, on which tests run the code that GPUs run. See docs/simulated-gpu.md.

A process is on it if it starts with ``environment()``, and so are its children. Importing this does not import torch.
"""

import contextlib
import gc
import os
import sys
from pathlib import Path

from .building import obstacle

__all__ = ["environment", "failing_on_faults", "is_active", "obstacle", "take_faults"]

_SWITCH = "SIMULATED_GPU"
_has_failed = False


def is_active():
    return _SWITCH in os.environ


def environment():
    """The variables that put a new process on the simulated device."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        _SWITCH: "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TRITON_INTERPRET": "1",
        "TORCHAO_FORCE_SKIP_LOADING_SO_FILES": "1",  # they need CUDA's libraries
        "USE_HUB_KERNELS": "NO",  # transformers would fetch CUDA kernels
    }


def take_faults():
    """The faults that the device has seen since the last call, also those whose errors were caught."""
    native = sys.modules.get(f"{__name__}.native")
    return native.take_faults() if native else []


@contextlib.contextmanager
def failing_on_faults():
    """Fail if the block caused a fault. If it fails by itself, the faults become notes of its error."""
    global _has_failed
    if _has_failed:  # the last error may have left work under way, which is not this block's fault
        gc.collect()
        take_faults()
    _has_failed = False
    try:
        yield
    except BaseException as error:
        _has_failed = is_active()
        for fault in take_faults()[:3]:
            error.add_note(f"The simulated GPU saw: {fault}")
        raise
    faults = take_faults()
    assert not faults, f"The simulated GPU saw: {faults[0]}"
