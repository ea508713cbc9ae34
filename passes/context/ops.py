"""The ops by which stripes enter and leave a graph, and by which they travel inside one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Call
from ..rules.rule import Rule
from ..rules.table import rule_of

_collectives = torch.ops._c10d_functional


@torch.library.custom_op("autotp_graph::unstripe", mutates_args=())
def unstripe(piece: Tensor, ruler: Tensor, dim: int, inner: int) -> Tensor:
    """All tokens. ``ruler`` has the shape ``(length, rows, 0)``, whose sizes may be symbolic. Backward: ``stripe``."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::stripe", mutates_args=())
def stripe(whole: Tensor, ruler: Tensor, dim: int, inner: int) -> Tensor:
    """This rank's stripe. Backward: ``unstripe``."""
    raise AssertionError("the pass removes this op")


def _resized(x: Tensor, dim: int, old: Any, new: Any) -> Tensor:
    shape = list(x.shape)
    shape[dim] = shape[dim] // old * new
    return x.new_empty(shape)


@unstripe.register_fake
def _(piece: Tensor, ruler: Tensor, dim: int, inner: int) -> Tensor:
    length, rows, _ = ruler.shape
    return _resized(piece, dim, rows, length)


@stripe.register_fake
def _(whole: Tensor, ruler: Tensor, dim: int, inner: int) -> Tensor:
    length, rows, _ = ruler.shape
    return _resized(whole, dim, length, rows)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, int, int], output: Tensor) -> None:
    _, ruler, ctx.dim, ctx.inner = inputs
    ctx.ruler_shape = ruler.shape


def _backward(op: Any) -> Any:
    def backward(ctx: Any, grad: Tensor) -> Any:
        return op(grad, torch.empty(ctx.ruler_shape, device=grad.device), ctx.dim, ctx.inner), None, None, None

    return backward


unstripe.register_autograd(_backward(stripe), setup_context=_remember)
stripe.register_autograd(_backward(unstripe), setup_context=_remember)
UNSTRIPE = torch.ops.autotp_graph.unstripe.default
STRIPE = torch.ops.autotp_graph.stripe.default


@torch.library.custom_op("autotp_graph::own_use", mutates_args=())
def own_use(whole: Tensor) -> Tensor:
    """A tensor that all ranks have, for ops that each runs on tokens of its own choice. Backward: ``own_term``."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::own_term", mutates_args=())
def own_term(term: Tensor) -> Tensor:
    """The sum of what each rank has computed."""
    raise AssertionError("the pass removes this op")


own_use.register_fake(lambda whole: torch.empty_like(whole))
own_term.register_fake(lambda term: torch.empty_like(term))
own_use.register_autograd(lambda ctx, grad: own_term(grad))
OWN_USE = torch.ops.autotp_graph.own_use.default
OWN_TERM = torch.ops.autotp_graph.own_term.default
BOUNDARIES = (STRIPE, UNSTRIPE, OWN_USE, OWN_TERM)


def as_collective(x: Tensor, kind: str, group: str, ranks: int) -> Tensor:
    """What ``over_cp`` does. A first dimension counts the ranks, in ``x`` for an all-to-all and in what is gathered."""
    x = x.contiguous()
    if x.dtype == torch.bool:
        return as_collective(x.view(torch.uint8), kind, group, ranks).view(torch.bool)
    if kind == "all_gather":
        started = _collectives.all_gather_into_tensor(x[None], ranks, group)
    elif kind == "all_to_all":
        started = _collectives.all_to_all_single(x, [1] * ranks, [1] * ranks, group)
    else:
        started = _collectives.all_reduce(x, "sum", group)
    return _collectives.wait_tensor(started)


@torch.library.custom_op("autotp_graph::over_cp", mutates_args=())
def over_cp(x: Tensor, kind: str, group: str, ranks: int) -> Tensor:
    """A collective over the cp group. It is an op of its own so that it has a rule, by which tp's pieces pass."""
    return as_collective(x, kind, group, ranks).clone()


@over_cp.register_fake
def _(x: Tensor, kind: str, group: str, ranks: int) -> Tensor:
    return x.new_empty((ranks, *x.shape) if kind == "all_gather" else x.shape)


OVER_CP = torch.ops.autotp_graph.over_cp.default


@rule_of("autotp_graph::over_cp")
def _over_cp(call: Call) -> Rule:
    dims: list[Any] = list(range(call.result.ndim))
    if call["kind"] != "all_reduce":
        dims[0] = None
    return Rule(call, {"x": dims}, [dims])
