"""An ``Accelerator`` that leaves gradients to autotp, and keeps the ranks of a tp group drawing the same numbers.

``core/counting`` makes a tp group one process to it.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
from torch import Tensor, nn

from autotp.core import patches
from autotp.core.counting import count_groups_as_processes
from autotp.core.host_copies import with_host_copies
from autotp.core.mesh import Mesh
from autotp.core.randomness import take_first_ranks_random_state
from autotp.runtime.context import find_context
from autotp.runtime.data_parallel import no_sync
from autotp.runtime.parameters.clipping import clip_grad_norm_


class GroupedAccelerator(accelerate.Accelerator):
    mesh: Mesh | None = None
    _last_data: int | None = None  # the id of the dataset that gave the latest batch
    _training_data: int | None = None
    _may_have_drawn_alone = False  # since the last backward, as the main process does when it builds a model to save

    def use_mesh(self, mesh: Mesh) -> None:
        self.mesh = mesh
        count_groups_as_processes(mesh["tp"].size, mesh["cp"].size, mesh["pp"].size)

    def leave_precision_and_batches_to_autotp(self) -> None:
        self.scaler, self.native_amp = None, False
        self.dataloader_config.dispatch_batches = False  # it would deal rows to all ranks

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync(model) if find_context(model) else contextlib.nullcontext()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_grad_norm_(parameters, max_norm, norm_type)

    # Random state

    def prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # a random collator must draw alike in a tp group
            loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=self.process_index)
        patches.wrap("accelerate.data_loader.DataLoaderShard.__iter__", _drawing_alike)
        _latest[:] = [weakref.ref(self)]
        return super().prepare_data_loader(loader, *args, **kwargs)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._training_data, self._may_have_drawn_alone = self._last_data, True
        super().backward(loss, **kwargs)

    def accumulate(self, *models: nn.Module) -> Any:
        if self._may_have_drawn_alone:
            self.share_random_state()
        return super().accumulate(*models)

    def wait_for_everyone(self) -> None:
        super().wait_for_everyone()
        self.share_random_state()

    def share_random_state(self) -> None:
        if self.mesh:
            take_first_ranks_random_state(self.mesh)
        self._may_have_drawn_alone = False

    def batches_of(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Only the training data's loader waits for the first rank, since one rank may go through others alone."""
        data = id(loader.dataset)
        if data == self._training_data:
            self.share_random_state()
        for batch in with_host_copies(batches):
            self._last_data = data
            yield batch
            if data == self._training_data and self._may_have_drawn_alone:
                self.share_random_state()


_latest: list[weakref.ref[GroupedAccelerator]] = []  # a loader does not know its accelerator, and may be a copy


def _drawing_alike(stock: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    @functools.wraps(stock)
    def iterate(loader: Any) -> Iterator[Any]:
        accelerator = _latest[0]()
        return accelerator.batches_of(loader, stock(loader)) if accelerator else stock(loader)

    return iterate
