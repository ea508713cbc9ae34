"""What the two strategies share. It stands before Lightning's ``DDPStrategy``, which starts and joins the ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from autotp import api
from autotp.core.counting import count_groups_as_processes
from autotp.core.mesh import Mesh, arrange, sizes_in
from autotp.core.options import Options
from autotp.runtime.context import context_of, find_context

_DDPStrategy: Any = object  # the class that comes next in the subclass's order


class Grouped(_DDPStrategy):
    def __init__(self, options: Options, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.options = options

    @property
    def mesh(self) -> Mesh:
        return arrange(self.root_device, **sizes_in(self.options))

    def setup_environment(self) -> None:
        super().setup_environment()
        count_groups_as_processes(self.mesh["tp"].size, self.mesh["cp"].size, self.mesh["pp"].size)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.mesh["dp"].size, "rank": self.mesh["dp"].rank}

    def compile_and_move(self, module: nn.Module, has_forward: bool = True) -> None:
        """Compile what has not been. Only shards go to the device."""
        for part in _parts_to_compile(module, has_forward):
            if find_context(part) is None:
                api.compile_for_trainer(part, self.options)
            else:
                api.require_same_groups(part, self.options, "autotp.strategy")
        if self.options.offload_settings is None:
            module.to(self.root_device)

    def over_dp(self, collective: Any, tensor: Any, group: Any, **keywords: Any) -> Any:
        """Unless the script names a group, each tp group counts once. Lightning passes the world for none."""
        axis = self.mesh["dp"]
        if group not in (None, dist.group.WORLD) or not isinstance(tensor, Tensor):
            return collective(tensor, group, **keywords)
        return tensor if axis.size == 1 else collective(tensor, axis.group_for(tensor), **keywords)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self.over_dp(super().all_gather, tensor, group, sync_grads=sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return not self.mesh.world.any_rank(not decision) if all else self.mesh.world.any_rank(decision)


def _parts_to_compile(module: nn.Module, has_forward: bool) -> list[nn.Module]:
    """A ``LightningModule`` often only holds the model, whose inputs are easier to derive than its own."""
    if context_of(module):
        return [module]
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    has_own_parameters = next(module.parameters(recurse=False), None) is not None
    is_holder = hasattr(module, "training_step") and not has_own_parameters and (len(children) == 1 or not has_forward)
    return children if is_holder else [module]
