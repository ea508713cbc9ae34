"""Random ops on cut tensors.

The ranks share one generator state, so an op on whole tensors draws the same numbers everywhere. An op on pieces
must advance that state equally on every rank, however uneven the pieces are.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .call import Arguments, unnamed
from .local_ops import run_local
from .placement import WHOLE
from .redistribute import Group, redistribute
from .site import Site
from .strategy import is_random
from .torch_internals import run_with_rng_state

SEED = torch.ops.aten.randint.default


@torch.library.custom_op("autotp_graph::generator_state", mutates_args=())
def generator_state(seed: Tensor, rank: int, device: str) -> Tensor:
    """The state of a generator that is this rank's own, derived from a seed that all ranks share."""
    return torch.Generator(device).manual_seed(int(seed) + rank).get_state()


@generator_state.register_fake
def _(seed: Tensor, rank: int, device: str) -> Tensor:
    return seed.new_empty(5056 if device == "cpu" else 16, dtype=torch.uint8)  # Mersenne Twister, or Philox


def run_op(site: Site, arguments: Arguments) -> Any:
    """This rank's share of any op."""
    along = site.strategy.cut
    if along is None or not is_random(site.call) or site.call.name.endswith("backward"):
        return run_local(site, arguments)
    if site.exact_rng or not along.disjoint:  # ranks that hold copies must agree on them
        return _slice_of_whole_draw(site, arguments)
    return run_on_own_stream(site.call.op, *unnamed(site.call.op, arguments), site.group)


def run_on_own_stream(op: Any, args: list[Any], kwargs: Arguments, group: Group) -> Any:
    state = generator_state(SEED(2**62, [], device=torch.device("cpu")), group.rank, args[0].device.type)
    return run_with_rng_state(state, op, *args, **kwargs)


def _slice_of_whole_draw(site: Site, arguments: Arguments) -> Any:
    name, placement = next(iter(site.strategy.operands.items()))
    x = arguments[name]
    drawn = site.run(arguments, **{name: x.new_ones(placement.whole_shape(x.shape, site.group.rank))})
    if site.call.name != "native_dropout":
        return redistribute(drawn, WHOLE, placement, site.group, site.evaluate).contiguous()
    mask = redistribute(drawn[1], WHOLE, placement, site.group, site.evaluate).contiguous()
    kept = 1 if arguments["train"] is False else 1 - arguments["p"]
    return x * mask * (1 / kept if kept else 0), mask
