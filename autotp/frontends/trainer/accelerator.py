"""An ``Accelerator`` to which a tp group is one process, and which leaves the model and the optimizer to autotp."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotp.core.mesh import Mesh
from autotp.runtime.clipping import clip_grad_norm_
from autotp.runtime.context import require_context
from autotp.runtime.data_parallel import no_sync, step_status


class Accelerator(accelerate.Accelerator):
    model: nn.Module  # once it is compiled

    @classmethod
    def adopt(cls, stock: Any) -> None:
        stock.__class__, stock.scaler, stock.native_amp = cls, None, False
        stock.dataloader_config.dispatch_batches = False  # it would deal rows to all ranks

    @property
    def _mesh(self) -> Mesh:
        return require_context(self.model).mesh

    @property
    def num_processes(self) -> int:
        return self._mesh["dp"].size if "model" in vars(self) else self.state.num_processes

    @property
    def process_index(self) -> int:
        return self._mesh["dp"].rank if "model" in vars(self) else self.state.process_index

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return model

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer

    def prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # a random collator must draw alike in a tp group
            loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=self.process_index)
        return super().prepare_data_loader(loader, *args, **kwargs)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.model)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_grad_norm_(parameters, max_norm, norm_type)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return step_status(self.model).last_step_skipped

    def gather(self, tensor: Any) -> Any:
        def over_dp(x: Tensor) -> Tensor:
            x = torch.atleast_1d(x).contiguous()
            parts = [torch.empty_like(x) for _ in range(self.num_processes)]
            dist.all_gather(parts, x, self._mesh["dp"].group_for(x))
            return torch.cat(parts)

        if self.num_processes == 1:
            return tensor
        return accelerate.utils.recursively_apply(over_dp, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        repeats = use_gather_object and self._mesh["tp"].rank > 0  # objects are gathered from all ranks
        return super().gather_for_metrics([] if repeats else input_data, use_gather_object)
