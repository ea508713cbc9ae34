"""The strategy of Lightning's ``Trainer``, which the packages lightning and pytorch_lightning each have."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.randomness import take_first_ranks_random_state
from autotp.runtime.context import find_context
from autotp.runtime.data_parallel import no_sync

from .evaluation import leave_out_repeated_rows
from .grouped import Grouped


@functools.cache
def trainer_strategy(package: str) -> type:
    library = importlib.import_module(package)
    return type("TrainerStrategy", (_ForTrainer, library.strategies.DDPStrategy), {"_library": library})


class _ForTrainer(Grouped):
    _library: Any
    optimizers: list[Optimizer]
    # Lightning has set these before it calls any method here.
    accelerator: Any
    model: Any
    lightning_module: Any

    def setup(self, trainer: Any) -> None:
        patches.check("lightning.pytorch.strategies.DDPStrategy._layer_sync", self)
        if vars(self)["_layer_sync"]:
            raise UsageError("sync_batchnorm is not supported. Leave it out, or use a norm that needs no batch")
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if self._sharing_random_state not in trainer.callbacks:
            trainer.callbacks.append(self._sharing_random_state)

    @functools.cached_property
    def _sharing_random_state(self) -> Any:
        """Before a loader shuffles, which comes after the main process may have drawn alone."""
        return self._library.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: self._share_random_state())

    def _share_random_state(self) -> None:
        take_first_ranks_random_state(self.mesh)

    def model_to_device(self) -> None:
        has_forward = type(self.model).forward is not self._library.LightningModule.forward
        self.compile_and_move(self.model, has_forward)

    def process_dataloader(self, dataloader: Any) -> Any:
        if self.lightning_module.trainer.evaluating or self.lightning_module.trainer.sanity_checking:
            leave_out_repeated_rows(dataloader)
        self._share_random_state()
        return dataloader

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._share_random_state()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for child in filter(find_context, self.model.children()):
                stack.enter_context(no_sync(child))
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if reduce_op in ("mean", "avg") and isinstance(tensor, Tensor) and not tensor.is_floating_point():
            tensor = tensor.float()  # such as the ranks' numbers of rows, by whose mean a logged value is divided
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
