"""A forward's arguments as a batch of tokens. They are known by the names that transformers gives them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy import ndarray
from torch import Tensor, nn

from autotp.core.host_copies import host_copy, remember

from .positions import Savings, trailing_padding

MASK, POSITIONS, LABELS = "attention_mask", "position_ids", ("labels", "shift_labels")
IGNORED = -100
_FLAGS = (type(None), bool, str)


@dataclass
class TokenBatch:
    arguments: dict[str, Any]
    tokens: str  # the name of the ids, or of their embeddings
    shape: torch.Size  # (batch, length)

    @staticmethod
    def of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TokenBatch | None:
        """``None`` for one row, and for a call with a cache or another object, which a trial could not make up."""
        names = _positional_names(type(module).forward)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or not all(isinstance(x, (Tensor, int, float, *_FLAGS)) for x in arguments.values()):
            return None
        candidates = ("input_ids", "inputs_embeds", *names[:1])
        tokens = next((name for name in candidates if isinstance(arguments.get(name), Tensor)), None)
        if tokens is None or arguments[tokens].ndim != 2 + arguments[tokens].is_floating_point():
            return None
        batch = TokenBatch(arguments, tokens, arguments[tokens].shape[:2])
        has_other_mask = arguments.get(MASK) is not None and arguments[MASK].shape != batch.shape
        return None if has_other_mask or min(batch.shape) < 2 else batch

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor)}

    @functools.cached_property
    def per_token(self) -> dict[str, Tensor]:
        """The arguments that have one whole number for each position."""
        is_plain = lambda name, x: name == MASK or not x.is_floating_point()  # noqa: E731
        return {name: x for name, x in self.tensors.items() if x.shape == self.shape and is_plain(name, x)}

    @property
    def is_all_told(self) -> bool:
        """Whether two positions are the same if ``per_token`` is, up to there. With an image they need not be."""
        return all(name in self.per_token or name in LABELS or not x.ndim for name, x in self.tensors.items())

    @property
    def form(self) -> Hashable:
        """What a trial depends on."""
        tensors = [(name, x.dtype, x.ndim, x.shape[:2] == self.shape) for name, x in self.tensors.items()]
        return *tensors, *((name, x) for name, x in self.arguments.items() if isinstance(x, _FLAGS))

    def read(self, may_wait: bool, labels: Tensor | None) -> HostBatch | None:
        """``labels`` are those of a loss that is taken outside forward, if they are known."""
        wanted = self.per_token
        if isinstance(labels, Tensor) and labels.shape == self.shape and not labels.is_floating_point():
            wanted = {LABELS[0]: labels} | wanted
        values = {}
        for name, tensor in wanted.items():
            copy = host_copy(tensor)
            if copy is None and may_wait:
                remember(tensor, copy := tensor.cpu())
            if copy is None:
                return None
            values[name] = (copy != 0 if copy.is_floating_point() else copy).numpy()
        return HostBatch(values, self.shape)


@functools.cache
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    formals = list(inspect.signature(forward).parameters.values())[1:]
    return [formal.name for formal in formals if formal.kind is formal.POSITIONAL_OR_KEYWORD]


@dataclass
class HostBatch:
    values: dict[str, ndarray]
    shape: torch.Size

    @property
    def given(self) -> list[ndarray]:
        return [values for name, values in self.values.items() if name not in LABELS]

    @functools.cached_property
    def is_needed(self) -> ndarray | None:
        """Where a label may be predicted: at its own position, or at the one before."""
        labels = [self.values[name] != IGNORED for name in LABELS if name in self.values]
        if not labels:
            return None
        is_needed = numpy.logical_or.reduce(labels)
        is_needed[:, :-1] |= is_needed[:, 1:].copy()
        return is_needed

    def is_real(self, only_labels_count: bool) -> ndarray:
        """Without a mask, what follows a row's last label is padding to a loss that reads nothing else."""
        if MASK in self.values:
            return self.values[MASK] != 0
        if only_labels_count and self.is_needed is not None:
            return ~trailing_padding(self.is_needed)
        return numpy.ones(self.shape, bool)

    def savings(self, is_real: ndarray, may_share: bool) -> list[Savings]:
        """Those to try, the best first. Padding that has a label is computed, and so is what it may attend to."""
        is_trailing = trailing_padding(is_real)
        is_leading = ~is_real & ~is_trailing
        is_needed = False if self.is_needed is None else self.is_needed
        trailing = not (is_trailing & is_needed).any()
        leading = trailing and is_leading.any() and not (is_leading & is_needed).any()
        sides = dict.fromkeys([(trailing, bool(leading)), (trailing, False), (False, False)])
        found = [Savings(*each, shares) for each in sides for shares in dict.fromkeys((may_share, False))]
        return [each for each in found if any(each)]
