"""How many threads a rank may use for an update on the CPU."""

from __future__ import annotations

import hashlib
import os
import socket

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh


def share_of_cores(mesh: Mesh) -> int:
    """The cores that this process may run on, divided among the ranks that have the same. Every rank must call this.

    torch's own thread count does not tell, because torchrun sets it to 1.
    """
    cores = _allowed_cores()
    place = hashlib.sha256(f"{socket.gethostname()} {cores}".encode()).hexdigest()
    sharers = mesh.exchange(place).count(place)
    chosen = os.environ.get("AUTOTP_CPU_THREADS")
    if chosen is None:
        return max(len(cores) // sharers, 1)
    if not chosen.isdecimal() or int(chosen) < 1:
        raise UsageError(f"AUTOTP_CPU_THREADS must be a whole number of at least 1, not {chosen!r}")
    return int(chosen)


def _allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
