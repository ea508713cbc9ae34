"""Run one op that has a split operand: on pieces where its rule allows that, and otherwise on whole tensors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.places import users_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import Arguments, as_list, members, replaced
from autotp.passes.kernel_operands import run_kernel
from autotp.passes.lowering.randomness import run_op
from autotp.passes.lowering.site import Site
from autotp.passes.placement import WHOLE, Placement, place
from autotp.passes.redistribute import redistribute, routes
from autotp.passes.rules.finding import has_rule
from autotp.passes.strategy import Strategy
from autotp.runtime import slow_paths

from .lent_memory import note_write
from .piece_holder import PieceHolder, dim_order, piece_of
from .decisions import Decision, decide

# These update their running statistics in training, though their schemas do not say so.
_UNDECLARED_WRITES = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


class Dispatch:
    """One call of an op. Its split results are made as ``result_class``."""

    def __init__(self, op: internals.OpOverload, arguments: Arguments, result_class: type[PieceHolder]) -> None:
        self.op = op
        self.arguments = arguments
        self.result_class = result_class
        self.operands: dict[str, Tensor] = dict(members(arguments, lambda value: isinstance(value, Tensor)))
        self.split = {name: tensor for name, tensor in self.operands.items() if isinstance(tensor, PieceHolder)}
        self.context = next(iter(self.split.values())).context

        formals = internals.schema_of(op).arguments
        is_written = {formal.name: formal.alias_info.is_write for formal in formals if formal.alias_info}
        self.viewed = [name for name in self.split if is_written.get(name) is False]
        # The members of a list are named as in "tensors.0".
        self.written = [name for name in self.operands if is_written.get(name.split(".")[0])]
        if internals.packet_name(op) in _UNDECLARED_WRITES and arguments["training"]:
            self.written = [name for name in ("running_mean", "running_var") if name in self.operands]
        self.writes_others = self.written not in ([], ["self"])
        # A kernel that fills other arguments than its first is treated as returning them.
        self.fills = self.writes_others and has_rule(op) and not internals.is_out_variant(op)

    def run(self) -> Any:
        for name in self.written:
            if name in self.split and (weight := self.split[name]._memory.weight) is not None:
                note_write(weight)
        decision = self._decide()
        return self._run_on_whole_tensors() if decision is None else self._run_on_pieces(decision)

    def _decide(self) -> Decision | None:
        """How to run on pieces, or ``None`` if that would not keep the meaning of views and writes."""
        placements = {name: self._placement_of(name) for name in self.operands}
        if all(placement == WHOLE for placement in placements.values()):
            return None
        obstacle = self._obstacle()
        if obstacle:
            self.context.slow_paths.warn_of_gather(self.op, obstacle)
            return None

        filled = tuple(self.written) if self.fills else ()
        decision = decide(self.op, self.arguments, self.operands, placements, filled, self.context.settings)
        if not self._keeps_aliases(decision.strategy, placements):
            self.context.slow_paths.warn_of_gather(self.op, slow_paths.NEEDS_WHOLE)
            return None
        ranks = self.context.mesh["tp"].size
        for name, wanted in decision.strategy.operands.items():
            if "all_gather" in routes(placements[name], wanted, ranks):
                self.context.slow_paths.warn_of_gather(self.op, slow_paths.NEEDS_WHOLE)
        return decision

    def _placement_of(self, operand: str) -> Placement:
        return self.split[operand].placement if operand in self.split else WHOLE

    def _obstacle(self) -> slow_paths.Gather | None:
        """What keeps this op from running on pieces, whatever its rule would say."""
        if torch.Tag.inplace_view in self.op.tags or (self.writes_others and internals.is_out_variant(self.op)):
            return slow_paths.WRITES_IN_PLACE
        if torch.Tag.data_dependent_output in self.op.tags:
            return slow_paths.READS_VALUES
        if not has_rule(self.op):
            return slow_paths.NO_RULE
        is_indexing = internals.packet_name(self.op).startswith(("index", "_index"))
        if is_indexing and any(tensor.dtype == torch.bool for tensor in self.operands.values()):
            return slow_paths.SHAPE_FROM_DATA
        return None

    def _keeps_aliases(self, strategy: Strategy, placements: dict[str, Placement]) -> bool:
        """Whether a write would land in the operand's own piece, and a view would be of that piece."""
        written = [] if self.fills else self.written
        aliased = written + self.viewed
        if not aliased:
            return True
        if any(strategy.operands[name] != placements[name] for name in aliased):
            return False
        if written and strategy.results[0] != placements["self"]:
            return False
        return not any(result.partial for result in strategy.results)

    def _run_on_pieces(self, decision: Decision) -> Any:
        call, strategy, likes = decision
        context = self.context
        pieces = {name: piece_of(tensor, strategy.operands[name], context) for name, tensor in self.operands.items()}
        site = Site(call, strategy, context.tp_group, context.options.exact_rng)
        result = run_op(site, replaced(self.arguments, pieces))
        if self.fills:
            return self._finish_filling(result, pieces, decision)
        if self.written:
            if result is not pieces["self"]:
                pieces["self"].copy_(result)
            torch.autograd.graph.increment_version(pieces["self"])  # a compiled region may have saved this piece
            return self.operands["self"]
        outputs = self._outputs(as_list(result), strategy.results, likes)
        return type(result)(outputs) if isinstance(result, (list, tuple)) else outputs[0]

    def _finish_filling(self, results: Any, pieces: dict[str, Tensor], decision: Decision) -> Any:
        """Bring what the kernel wrote to the tensors that it was meant for, and return the op's own results."""
        placements = decision.strategy.results
        own_count = len(results) - len(self.written)  # the filled arguments come after these
        for name, placement in zip(self.written, placements[own_count:], strict=True):
            target = self.split[name].piece if name in self.split else self.operands[name]
            wanted = self._placement_of(name)
            if pieces[name] is not target or placement != wanted:
                target.copy_(redistribute(pieces[name], placement, wanted, self.context.tp_group))
        outputs = self._outputs(results[:own_count], placements[:own_count], decision.likes[:own_count])
        return tuple(outputs) if own_count > 1 else outputs[0]

    def _outputs(self, pieces: Sequence[Any], placements: Sequence[Placement], likes: Sequence[Any]) -> list[Any]:
        return [self._output(*result) for result in zip(pieces, placements, likes, strict=True)]

    def _output(self, piece: Any, placement: Placement, like: Any) -> Any:
        """What the caller gets for one result. A partial sum is reduced at once."""
        if not isinstance(piece, Tensor):
            return piece
        if self.viewed:
            return self._view(piece, placement, like)
        reduced = place(placement.cut, placement.dim)
        piece = redistribute(piece, placement, reduced, self.context.tp_group)
        if not reduced.cut:
            return piece
        return self.result_class.of(_with_strides_like(piece, like), reduced, self.context, like)

    def _view(self, piece: Tensor, placement: Placement, like: Tensor) -> PieceHolder:
        """A result that shares its memory with the operand that it is a view of."""
        view = self.result_class.of(piece, placement, self.context, like)
        view._memory = self.split[self.viewed[0]]._memory
        view._memory.has_views = True
        return view

    def _run_on_whole_tensors(self) -> Any:
        for name in self.written + self.viewed:
            if name in self.split:
                self._require_writable(name)
                self.split[name].gather_memory()
        wholes = {name: tensor.placed(WHOLE) for name, tensor in self.split.items()}
        result = run_kernel(self.op, replaced(self.arguments, wholes))
        if self.viewed:
            return internals.pytree.tree_map_only(Tensor, lambda view: self._view(view, WHOLE, view), result)
        # An op that works in place returns the very tensor that it was given.
        originals = {id(whole): self.split[name] for name, whole in wholes.items() if name in self.written}
        return internals.pytree.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _require_writable(self, name: str) -> None:
        memory = self.split[name]._memory
        if torch.Tag.inplace_view in self.op.tags:
            # Autograd would replay the views on the new shape.
            if memory.has_views and internals.packet_name(self.op) != "detach_":
                raise UsageError(f"{self.op} reshapes a split tensor that has views. Use the op that is not in place")
        elif name in self.written and memory.weight is not None:
            raise UsageError(
                f"forward writes to a split weight with {self.op}, which needs all of it. Make it replicated in the "
                f"plan, or move that write out of forward. Seen at {users_line(sys._getframe())}"
            )


def _with_strides_like(piece: Tensor, like: Tensor) -> Tensor:
    """The piece, laid out as the whole is, so that a view that is valid for the whole is valid for the piece."""
    order = dim_order(like)
    if piece.permute(order).is_contiguous():
        return piece
    return torch.empty_permuted(piece.shape, order, dtype=piece.dtype, device=piece.device).copy_(piece)
