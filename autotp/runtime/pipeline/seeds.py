"""The random numbers of a pipeline's call. Each run of a stage draws the same ones whenever it is repeated."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from autotp.runtime.context import generators_of, set_states, states_of

from .stage import StageRun


class Seeds:
    def __init__(self, device: torch.device) -> None:
        self._generators = generators_of(device)
        with torch.random.fork_rng([]):
            self._seed = _draw()
        self.has_drawn = False

    @contextlib.contextmanager
    def for_run(self, stage: StageRun, batch: int) -> Iterator[None]:
        """Python's and NumPy's numbers are not in the journal, so all stages get the same ones."""
        before = states_of(self._generators), random.getstate(), numpy.random.get_state()
        for generator in self._generators:
            generator.manual_seed(self._seed + batch * stage.stages.count + stage.index)
        random.seed(self._seed + batch)
        numpy.random.seed((self._seed + batch) % 2**32)
        seeded, seeded_on_host = states_of(self._generators), _places_on_host()
        try:
            yield
            drew_on_host = _places_on_host() != seeded_on_host
            stage.has_branched |= drew_on_host
            self.has_drawn |= drew_on_host or not all(map(torch.equal, states_of(self._generators), seeded))
        finally:
            set_states(self._generators, before[0])
            random.setstate(before[1])
            numpy.random.set_state(before[2])

    def advance(self) -> None:
        """On every stage, if any has drawn. Otherwise the script's own numbers stay those of one device."""
        _draw()


def _draw() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _places_on_host() -> Any:
    _, words, position, *_ = numpy.random.get_state()
    return random.getstate(), position, int(words[0])
