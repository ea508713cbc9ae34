"""One call of a head: its operands, kept until the logits are made or found not to be needed."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.spans import Spans

from .chunks import Vocabulary
from .kernels import Transform
from .ledger import Habits, Ledger
from .tokens import Tokens

_unmade: weakref.WeakSet[Product] = weakref.WeakSet()  # those that still read the model's own weights


class Product:
    """The product ``x @ weight.T + bias``, which is made or measured only when the script asks.

    ``x`` has the rows that ``tokens`` says. The weight and the bias are this rank's pieces, which ``as_whole`` wraps.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        vocabulary: Vocabulary,
        tokens: Tokens,
        habits: Habits,
        as_whole: Callable[[Tensor], Tensor],
    ) -> None:
        self.x = x
        self.weight = weight
        self.bias = bias
        self.vocabulary = vocabulary
        self.tokens = tokens
        self.habits = habits
        self.as_whole = as_whole
        self.is_made = False
        self.has_fused_gradient = False  # some gradient will reach the operands past the logits
        self.writes = 0  # to the logits or to anything derived from them
        self.saving_hook, _ = internals.saved_tensor_hooks()
        self._is_frozen = torch.is_grad_enabled() and x.requires_grad and not weight.requires_grad
        self._aliases: list[tuple[Tensor, int]] = []  # ``.data`` of the weights, each with its version at first
        self._versions = self._current_versions()
        self._ledgers: dict[tuple[Transform, bool], Ledger] = {}
        _watch_optimizers()
        _unmade.add(self)

    def make(self, shape: torch.Size) -> Tensor:
        """Compute the logits. They are split as the weight is."""
        self._require_unchanged()
        self.is_made = True
        self._ledgers.clear()
        _unmade.discard(self)
        device = self.x.device
        with torch.autocast(device.type, enabled=False) if autocasts(device) else contextlib.nullcontext():
            bias = None if self.bias is None else self.as_whole(self.bias)
            return F.linear(self.tokens.as_whole(self.x).view(*shape[:-1], -1), self.as_whole(self.weight), bias)

    def ledger(self, transform: Transform, targeted: Spans) -> Ledger:
        """A ledger for this transform of the logits, which has room for the targets of these rows."""
        self._require_unchanged()
        self.has_fused_gradient |= torch.is_grad_enabled()
        key = transform, torch.is_grad_enabled()
        if key not in self._ledgers or not self._ledgers[key].has_room(targeted):
            operands = self.x, self.weight, self.bias
            on_backward = functools.partial(_keep_weights_after_backward, weakref.ref(self))
            self._ledgers[key] = Ledger(operands, self.vocabulary, self.tokens, transform, self.habits, on_backward)
        return self._ledgers[key]

    def keep_weights(self) -> None:
        """Go on with copies of the weights, which are about to change while the logits may still be read."""
        if self not in _unmade or self._has_changed():
            return
        _unmade.discard(self)
        self._ledgers.clear()
        with torch.inference_mode(False), torch.enable_grad():
            if not self._is_frozen:
                self.weight = self.weight.clone()
            if self.bias is not None:
                self.bias = self.bias.clone()
        self._aliases = []
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        operands = (self.x, self.weight, self.bias)
        return [internals.version_of(operand) for operand in operands if operand is not None]

    def reads(self, tensor: Tensor) -> bool:
        """Whether an ordinary tensor shares its memory with the weight or the bias."""
        with internals.without_subclass_functions():
            memory = tensor.untyped_storage()
            return any(each is not None and each.untyped_storage() is memory for each in (self.weight, self.bias))

    def watch(self, alias: Tensor) -> None:
        self._aliases.append((alias, internals.version_of(alias)))

    def _has_changed(self) -> bool:
        is_written = any(internals.version_of(alias) != version for alias, version in self._aliases)
        return is_written or self._versions != self._current_versions()

    def _require_unchanged(self) -> None:
        if self._has_changed():
            raise UsageError(
                "these logits were not computed before the head's weight or input changed. "
                "Read them earlier, for example with logits.clone()"
            )


def products_that_read(tensor: Tensor) -> list[Product]:
    """Those that are not made yet, and would be changed by a write to a tensor's ``.data``."""
    if not _unmade or not internals.has_plain_storage(tensor):
        return []
    return [product for product in list(_unmade) if product.reads(tensor)]


def autocasts(device: torch.device) -> bool:
    """Whether autocast is on for this device."""
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _keep_weights_after_backward(reference: weakref.ref[Product]) -> None:
    """Copy the weights when backward ends, for scripts that then update them by hand.

    By then the activations have made room for the copy.
    """
    if product := reference():
        internals.after_backward(product.keep_weights)


@functools.cache
def _watch_optimizers() -> None:
    """From now on, have all unmade logits copy their weights before any optimizer steps."""

    def keep_all_weights(*_: Any) -> None:
        for product in list(_unmade):
            product.keep_weights()

    register_optimizer_step_pre_hook(torch.compiler.disable(keep_all_weights))
