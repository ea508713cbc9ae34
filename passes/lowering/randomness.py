"""Random ops on cut tensors.

The ranks share one generator state, so an op on whole tensors draws the same numbers everywhere. An op on pieces
must advance that state equally on every rank, however uneven the pieces are.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..call import Arguments, named, unnamed
from ..extents import extent
from ..operations import Adapter
from ..placement import WHOLE
from ..redistribute import redistribute
from ..rules.attention_rules import ATTENTION
from ..strategy import is_random
from .local_ops import run_local
from .site import Site

SEED = torch.ops.aten.randint.default
_MERSENNE_TWISTER_BYTES = 5056
_PHILOX_BYTES = 16
# In the text that describes a call, these stand for the arguments that are passed beside it.
_TENSOR = "<tensor>"
_SIZE = "<size>"


@torch.library.custom_op("autotp_graph::generator_state", mutates_args=())
def generator_state(seed: Tensor, rank: int, device: str) -> Tensor:
    """The state of a generator that is this rank's own, derived from a seed that all ranks share."""
    return torch.Generator(device).manual_seed(int(seed) + rank).get_state()


@generator_state.register_fake
def _(seed: Tensor, rank: int, device: str) -> Tensor:
    return seed.new_empty(_MERSENNE_TWISTER_BYTES if device == "cpu" else _PHILOX_BYTES, dtype=torch.uint8)


def run_op(site: Site, arguments: Arguments) -> Any:
    """This rank's share of any op."""
    along = site.strategy.cut
    if (along is None and site.stream is None) or not is_random(site.call) or site.call.is_backward:
        return run_local(site, arguments)
    has_copies = along is None or site.exact_rng or not along.disjoint  # ranks that hold copies must agree on them
    if site.stream is not None or not has_copies:
        number = (site.stream or 0) * site.group.size + (0 if has_copies else site.group.rank)
        adapter = _TracedAttention if site.call.name in ATTENTION and internals.is_tracing() else _OnOwnStream
        site = replace(site, call=replace(site.call, op=adapter(site, number)))
    return _slice_of_whole_draw(site, arguments) if along and has_copies else run_local(site, arguments)


def run_on_own_stream(op: Any, args: Sequence[Any], kwargs: Arguments, number: int) -> Any:
    """Run a random op on the stream with this number. The shared generator advances by one seed."""
    return internals.run_with_rng_state(_own_state(args[0], number), op, *args, **kwargs)


def _own_state(x: Tensor, number: int) -> Tensor:
    return generator_state(SEED(2**62, [], device=torch.device("cpu")), number, x.device.type)


class _OnOwnStream(Adapter):
    def __init__(self, site: Site, number: int) -> None:
        self.op = site.call.op
        self.site = site
        self.number = number
        self._schema = internals.schema_of(site.call.op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_on_own_stream(self.op, args, kwargs, self.number)


class _TracedAttention(_OnOwnStream):
    """Attention on this rank's own stream, for a graph.

    torch's wrapper would hide from Inductor which strides the kernel needs, and cannot be traced around another
    library's op. An op of ours is given exactly the strides that were traced.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = list(named(self.op, args, kwargs).values())
        tensors = [x for x in values if isinstance(x, Tensor)]
        sizes = [x for x in values if isinstance(x, torch.SymInt)]
        description = json.dumps([str(self.op), [_marked(value) for value in values]])
        results = with_state(tensors, sizes, description, _own_state(args[0], self.number))
        with internals.untraced():
            likes = self.op(*args, **kwargs)
        return tuple(self._restored(result, like) for result, like in zip(results, likes, strict=True))

    def _restored(self, result: Tensor, like: Any) -> Any:
        """``with_state`` returns only tensors, so any other result is taken from the op's untraced call."""
        if isinstance(like, Tensor):
            return result
        return self.site.evaluate(extent(like)) if isinstance(like, torch.SymInt) else like


def _marked(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _TENSOR
    return _SIZE if isinstance(value, torch.SymInt) else value


@torch.library.custom_op("autotp_graph::with_state", mutates_args=())
def with_state(tensors: list[Tensor], sizes: list[int], call: str, state: Tensor) -> list[Tensor]:
    """Run the op that ``call`` describes with the generator in this state. Results that are not tensors are empty."""
    op, args, kwargs = _unpacked(call, tensors, sizes)
    return _as_tensors(internals.run_with_rng_state(state, op, *args, **kwargs), state)


@with_state.register_fake
def _(tensors: list[Tensor], sizes: list[int], call: str, state: Tensor) -> list[Tensor]:
    op, args, kwargs = _unpacked(call, tensors, sizes)
    return _as_tensors(op(*args, **kwargs), state)


def _unpacked(call: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Any, list[Any], Arguments]:
    name, marked = json.loads(call)
    op = operator.attrgetter(name)(torch.ops)
    supplies: dict[str, Any] = {_TENSOR: iter(tensors), _SIZE: iter(sizes)}
    values = [next(supplies[value]) if value in (_TENSOR, _SIZE) else value for value in marked]
    return op, *unnamed(op, named(op, values, {}))


def _as_tensors(results: Any, state: Tensor) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else state.new_empty(0) for x in results]


def _slice_of_whole_draw(site: Site, arguments: Arguments) -> Any:
    """Draw what one device would draw for the whole tensor, and keep this rank's piece."""
    name, placement = next(iter(site.strategy.operands.items()))
    x = arguments[name]
    drawn = site.run(arguments, **{name: x.new_ones(placement.whole_shape(x.shape, site.group.rank))})
    if site.call.name != "native_dropout":
        return redistribute(drawn, WHOLE, placement, site.group, site.evaluate).contiguous()
    mask = redistribute(drawn[1], WHOLE, placement, site.group, site.evaluate).contiguous()
    kept = 1 if arguments["train"] is False else 1 - arguments["p"]
    scale = 1 / kept if kept else 0
    return x * mask * scale, mask
