"""tp's policy for an uncompiled op: on pieces where its rule allows that, and otherwise on whole tensors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.places import users_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import as_list, replaced
from autotp.passes.kernel_operands import run_kernel
from autotp.passes.lowering.randomness import run_op
from autotp.passes.lowering.site import Site
from autotp.passes.placement import WHOLE, Placement, place
from autotp.passes.redistribute import redistribute, routes
from autotp.passes.strategy import Strategy
from autotp.runtime import slow_paths

from .decisions import Decision, decide
from .dispatch import Dispatch, shaped_as
from .distributions import UNSPLIT, Pieces
from .lent_memory import note_write


def run(dispatch: Dispatch) -> Any:
    for name in dispatch.written:
        if name in dispatch.split and (weight := dispatch.split[name].memory.weight) is not None:
            note_write(weight)
    placements = dict.fromkeys(dispatch.operands, WHOLE) | {name: x.placement for name, x in dispatch.split.items()}
    decision = _decide(dispatch, placements)
    return _run_on_whole_tensors(dispatch) if decision is None else _run_on_pieces(dispatch, decision, placements)


def _decide(dispatch: Dispatch, placements: dict[str, Placement]) -> Decision | None:
    """How to run on pieces, or ``None`` if that would not keep the meaning of views and writes."""
    op, context = dispatch.op, dispatch.context
    if all(placement == WHOLE for placement in placements.values()):
        return None
    if obstacle := dispatch.obstacle():
        context.slow_paths.warn_of_gather(op, obstacle)
        return None

    filled = tuple(dispatch.written) if dispatch.fills else ()
    decision = decide(op, dispatch.arguments, dispatch.operands, placements, filled, context.settings)
    if dispatch.aliased and not _keeps_aliases(dispatch, decision.strategy, placements):
        context.slow_paths.warn_of_gather(op, slow_paths.NEEDS_WHOLE)
        return None
    for name, wanted in decision.strategy.operands.items():
        if "all_gather" in routes(placements[name], wanted, context.mesh["tp"].size):
            context.slow_paths.warn_of_gather(op, slow_paths.NEEDS_WHOLE)
    return decision


def _keeps_aliases(dispatch: Dispatch, strategy: Strategy, placements: dict[str, Placement]) -> bool:
    """Whether a write would land in the operand's own piece, and a view would be of that piece."""
    if dispatch.moves_aliased(strategy, placements):
        return False
    if dispatch.written and not dispatch.fills and strategy.results[0] != placements["self"]:
        return False
    return not any(result.partial for result in strategy.results)


def _run_on_pieces(dispatch: Dispatch, decision: Decision, placements: dict[str, Placement]) -> Any:
    call, strategy, likes = decision
    context = dispatch.context
    pieces = {name: dispatch.local(name, Pieces(strategy.operands[name])) for name in dispatch.operands}
    site = Site(call, strategy, context.tp_group, context.options.exact_rng)
    result = run_op(site, replaced(dispatch.arguments, pieces))
    if not dispatch.written:
        return shaped_as(result, _outputs(dispatch, as_list(result), strategy.results, likes))
    if not dispatch.fills:
        return dispatch.finish_write(pieces["self"], result)

    # Bring what the kernel wrote to the tensors that it was meant for. They come after the op's own results.
    count = len(result) - len(dispatch.written)
    for name, placement in zip(dispatch.written, strategy.results[count:], strict=True):
        target = dispatch.split[name].piece if name in dispatch.split else dispatch.operands[name]
        if pieces[name] is not target or placement != placements[name]:
            target.copy_(redistribute(pieces[name], placement, placements[name], context.tp_group))
    outputs = _outputs(dispatch, result[:count], strategy.results[:count], likes[:count])
    return tuple(outputs) if count > 1 else outputs[0]


def _outputs(dispatch: Dispatch, pieces: Sequence[Any], placements: Sequence[Placement], likes: Any) -> list[Any]:
    """What the caller gets for each result. A partial sum is reduced at once."""
    outputs = []
    for piece, placement, like in zip(pieces, placements, likes, strict=True):
        if isinstance(piece, Tensor):
            reduced = place(placement.cut, placement.dim)
            piece = redistribute(piece, placement, reduced, dispatch.context.tp_group)
            if reduced.cut or dispatch.viewed:
                piece = dispatch.result(piece, Pieces(reduced), like)
        outputs.append(piece)
    return outputs


def _run_on_whole_tensors(dispatch: Dispatch) -> Any:
    for name in dispatch.written + dispatch.viewed:
        if name in dispatch.split:
            _require_writable(dispatch, name)
            dispatch.split[name].gather_memory()
    wholes = {name: dispatch.local(name, UNSPLIT) for name in dispatch.split}
    result = run_kernel(dispatch.op, replaced(dispatch.arguments, wholes))
    if dispatch.viewed:
        return internals.pytree.tree_map_only(Tensor, lambda view: dispatch.result(view, UNSPLIT, view), result)
    # An op that works in place returns the very tensor that it was given.
    originals = {id(whole): dispatch.split[name] for name, whole in wholes.items() if name in dispatch.written}
    return internals.pytree.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _require_writable(dispatch: Dispatch, name: str) -> None:
    op, memory = dispatch.op, dispatch.split[name].memory
    if torch.Tag.inplace_view in op.tags:
        # Autograd would replay the views on the new shape.
        if memory.has_views and internals.packet_name(op) != "detach_":
            raise UsageError(f"{op} reshapes a split tensor that has views. Use the op that is not in place")
    elif name in dispatch.written and memory.weight is not None:
        raise UsageError(
            f"forward writes to a split weight with {op}, which needs all of it. Make it replicated in the "
            f"plan, or move that write out of forward. Seen at {users_line(sys._getframe())}"
        )
