"""The strategy of Lightning's ``Trainer``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.runtime.context import find_context
from autotp.runtime.data_parallel import no_sync

from .grouped import Grouped
from .lightning_internals import syncs_batchnorm


class TrainerStrategy(Grouped, DDPStrategy):
    optimizers: list[Optimizer]
    # Lightning has set these before it calls any method here.
    accelerator: Any
    model: Any
    lightning_module: Any

    def setup(self, trainer: Any) -> None:
        if syncs_batchnorm(self):
            raise UsageError("sync_batchnorm is not supported. Leave it out, or use a norm that needs no batch")
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        self.compile_and_move(self.model, has_forward=type(self.model).forward is not LightningModule.forward)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for child in filter(find_context, self.model.children()):
                stack.enter_context(no_sync(child))
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self.over_dp(super().reduce, tensor, group, reduce_op=reduce_op)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning would also move the state to the device, where offloaded state does not belong."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The optimizers' state stays where it is."""
        optimizers, self.optimizers = self.optimizers, []
        super().teardown()
        self.optimizers = optimizers
