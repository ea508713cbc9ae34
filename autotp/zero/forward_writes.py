"""Refuse a write to a weight inside forward, unless it does what it would on one device.

A write to a compute copy would be lost with the copy. One to the parameter's own memory stands, if all dp ranks write
the same values.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from torch import Tensor

from autotp.core.batch_check import checksum
from autotp.core.errors import UsageError
from autotp.core.layout import ExpertLayout, layout_of
from autotp.core.mesh import Mesh
from autotp.core.places import users_line
from autotp.core.ranks.agreement import difference
from autotp.passes import torch_internals as internals

from .weight import Weight

_REMEDY = "Move that write out of forward"


class ForwardWrites:
    def __init__(self, mesh: Mesh) -> None:
        self._dp = mesh.dp_cp
        self.uncompared: set[Weight] = set()  # written since the dp ranks last met after a backward
        self._witnesses: list[tuple[Weight, Tensor, int]] = []  # in the latest forward, each with its version then

    def note(self, weight: Weight) -> None:
        """Forward writes to this weight."""
        if isinstance(layout_of(weight.parameter), ExpertLayout):
            raise _refused(weight, "of which under ep a rank holds only some experts")
        if not weight.computes_with_parameter:
            raise _refused(weight, "which under zero=, dtype= or offload= is a copy")
        if self._dp.size > 1:
            self.uncompared.add(weight)

    def watch(self, weight: Weight, alias: Tensor) -> None:
        """Until the end of forward, look for a write through a tensor that shares a compute copy's memory."""
        if not alias.is_inference():
            witness = alias.detach()
            internals.set_data(witness, alias.new_empty(0))  # it keeps the version counter, and lets go of the memory
            self._witnesses.append((weight, witness, internals.version_of(witness)))

    def begin_forward(self) -> None:
        self._witnesses = []

    def end_forward(self) -> None:
        for weight, witness, version in self._witnesses:
            if internals.version_of(witness) != version:
                self.note(weight)

    def require_same(self, written: Sequence[Weight]) -> None:
        """Compare the weights that any dp rank has written. Only a model that writes pays for this read."""
        self.uncompared.clear()
        if not written:
            return
        assert self._dp.host_group is not None
        sums = {weight.layout.name: str(int(checksum(weight.parameter.detach()))) for weight in written}
        if found := difference(sums, self._dp.host_group):
            raise UsageError(
                f"forward writes to a weight, and the dp ranks' replicas now differ: the checksum of {found}. That "
                f"happens if the write depends on a rank's batch, as an embedding's max_norm does. {_REMEDY}"
            )


def _refused(weight: Weight, why: str) -> UsageError:
    return UsageError(
        f"forward writes to {weight.layout.name}, {why}. {_REMEDY}. Seen at {users_line(sys._getframe())}"
    )
