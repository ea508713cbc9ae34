"""Turn ``compact_tokens`` on in the steps of a trainer whose loss is known to read only real positions."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from autotp.runtime.compact.choosing import knowing_the_loss

from . import trl_support

_KNOWN = ("autotp.", "transformers.", "trl.trainer.")
_OF_THE_LOSS = ("loss", "logps", "training_step")  # a method with one of these in its name may change it
_Trainer: Any = object  # the class that comes next in the subclass's order


def _has_known_loss(trainer: type) -> bool:
    others = [base for base in trainer.__mro__ if not base.__module__.startswith(_KNOWN)]
    return not any(word in name for base in others for name in vars(base) for word in _OF_THE_LOSS)


class WithKnownLoss(_Trainer):
    def _knowing_the_loss(self, inputs: Any = None) -> contextlib.AbstractContextManager[None]:
        """A label smoother takes the labels away from the model. TRL's heads make the host wait in each forward."""
        function = self.compute_loss_func
        is_own = callable(function) and not getattr(function, "__module__", "").startswith(_KNOWN)
        if is_own or "compute_loss" in vars(self) or not _has_known_loss(type(self)):
            return contextlib.nullcontext()
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        return knowing_the_loss(labels, may_wait=trl_support.is_trl_trainer(type(self)))

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """GRPO takes its old and its reference log-probabilities in here too."""
        with self._knowing_the_loss(inputs):
            return super().training_step(model, inputs, *args, **kwargs)
