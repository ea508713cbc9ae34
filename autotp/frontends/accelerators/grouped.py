"""An ``Accelerator`` to which a tp group is one process, and which leaves gradients to autotp."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor, nn

from autotp.core.mesh import Mesh
from autotp.runtime.clipping import clip_grad_norm_
from autotp.runtime.context import find_context
from autotp.runtime.data_parallel import no_sync


class GroupedAccelerator(accelerate.Accelerator):
    mesh: Mesh | None = None  # until it is known, each rank counts as a process

    def leave_precision_and_batches_to_autotp(self) -> None:
        self.scaler, self.native_amp = None, False
        self.dataloader_config.dispatch_batches = False  # it would deal rows to all ranks

    @property
    def num_processes(self) -> int:
        return self.mesh["dp"].size if self.mesh else self.state.num_processes

    @property
    def process_index(self) -> int:
        return self.mesh["dp"].rank if self.mesh else self.state.process_index

    def prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # a random collator must draw alike in a tp group
            loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=self.process_index)
        return super().prepare_data_loader(loader, *args, **kwargs)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return no_sync(model) if find_context(model) else contextlib.nullcontext()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        if self.mesh is None:
            return super().gather(tensor)
        axis = self.mesh["dp"]

        def over_dp(x: Tensor) -> Tensor:
            x = torch.atleast_1d(x).contiguous()
            parts = [torch.empty_like(x) for _ in range(axis.size)]
            dist.all_gather(parts, x, axis.group_for(x))
            return torch.cat(parts)

        return tensor if axis.size == 1 else recursively_apply(over_dp, tensor, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if self.mesh is None:
            return super().reduce(tensor, reduction, scale)
        axis = self.mesh["dp"]

        def over_dp(x: Tensor) -> Tensor:
            x = x.clone()
            if axis.size > 1 and reduction != "none":
                dist.all_reduce(x, dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM, axis.group_for(x))
            return x / axis.size if reduction == "mean" else x

        return recursively_apply(over_dp, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        return super().gather_for_metrics(
            self._once(input_data) if use_gather_object else input_data, use_gather_object
        )

    def gather_objects(self, objects: list[Any]) -> list[Any]:
        """As accelerate's ``gather_object``, with one list for each tp group."""
        return gather_object(self._once(objects))

    def _once(self, objects: Any) -> Any:
        """Objects are gathered from all ranks, so only the first of each tp group gives its own."""
        return [] if self.mesh and self.mesh.cp_tp.rank > 0 else objects

    def from_first_of_group(self, tensor: Tensor) -> Tensor:
        """The values that the first rank of this tp group has."""
        if self.mesh is None or self.mesh.cp_tp.size == 1:
            return tensor
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor, group=self.mesh.cp_tp.group_for(tensor), group_src=0)
        return tensor

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        state = accelerate.PartialState()
        place = state.num_processes, state.process_index
        with contextlib.ExitStack() as stack:
            state.num_processes, state.process_index = self.num_processes, self.process_index
            try:
                own = stack.enter_context(state.split_between_processes(inputs, apply_padding))
            finally:
                state.num_processes, state.process_index = place
            yield own
