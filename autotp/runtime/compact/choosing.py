"""Decide for each forward which positions of its batch are computed."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from autotp.core.host_copies import following_on_host, upload
from autotp.passes import torch_internals as internals
from autotp.passes.compact import attention
from autotp.passes.compact.ops import Indices, Sequences
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Stripe, is_worth_striping
from autotp.runtime.context import Context
from autotp.runtime.module_state import state_of
from autotp.runtime.running import KnownLoss, running
from autotp.runtime.tensors.compaction import Compaction, Watch

from .batches import LABELS, MASK, POSITIONS, HostBatch, TokenBatch
from .made_up import Outline
from .positions import Positions, Savings, trailing_padding
from .trial import Trial

_WORTH_IT = 0.9  # the largest share of the positions that may be left
_REMEMBERED = 64  # forwards whose backward may yet run a block again
# Hooks from here collect outputs, or mark a tensor as needing a gradient. A trial cannot tell what others do.
_HARMLESS_HOOKS = ("autotp.", "transformers.utils.output_capturing", "transformers.modeling_utils", "peft.utils.other")


@contextlib.contextmanager
def knowing_the_loss(labels: Tensor | None = None, may_wait: bool = False) -> Iterator[None]:
    """For a front end whose loss reads only real positions. Inside this, ``compact_tokens`` is on by default.

    ``may_wait`` is for a loss that makes the host wait for the device in each forward anyway.
    """
    with internals.temporarily(running, known_loss=KnownLoss(labels, may_wait)), following_on_host():
        yield


@dataclass
class _Tried:
    trial: Trial
    allowed: dict[Savings, bool] = field(default_factory=dict)


class Compactor:
    """One for each model. The ranks of a tp x cp group have one batch, and come to one decision."""

    def __init__(self, context: Context, outline: Outline, regions: Sequence[nn.Module]) -> None:
        self._context, self._outline, self._regions = context, outline, set(regions)
        self._tried: dict[Hashable, _Tried] = {}
        self._watch = Watch(context)
        self._forwards: deque[tuple[range, Compaction]] = deque(maxlen=_REMEMBERED)

    def choose(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compaction | None:
        """For a call from outside the model. ``None`` if it runs on all positions."""
        is_asked, loss = self._context.options.compact_tokens, running.known_loss
        if internals.recomputing() and (earlier := self.of_running_backward()):
            return earlier
        if is_asked is False or not (is_asked or loss) or internals.under_dispatch_mode():
            return None
        batch = TokenBatch.of(module, args, kwargs)
        has_hooks = batch is not None and _has_unknown_hooks(state_of(module).modules[1:])
        if batch is None or (has_hooks and not is_asked):
            return None
        host = batch.read(bool(is_asked or (loss and loss.may_wait)), loss and loss.labels)
        if host is None:
            return None
        is_real = host.is_real(only_labels_count=loss is not None)
        for savings in host.savings(is_real, may_share=batch.is_all_told and not has_hooks):
            positions = Positions.of(is_real, host.given, savings)
            if positions.is_kept.mean() <= _WORTH_IT and (trial := self._allows(module, batch, host, is_real, savings)):
                return self._compaction(positions, trial, batch, host)
        return None

    def note_forward(self, first_node: int, compaction: Compaction) -> None:
        compaction.end_forward()
        self._forwards.append((range(first_node, internals.next_node_number()), compaction))

    def of_running_backward(self) -> Compaction | None:
        """A checkpoint must repeat a call as it was made. The node that asks for that tells from which forward."""
        number = internals.current_node_number()
        return next((compaction for nodes, compaction in reversed(self._forwards) if number in nodes), None)

    def _allows(
        self, module: nn.Module, batch: TokenBatch, host: HostBatch, is_real: numpy.ndarray, savings: Savings
    ) -> Trial | None:
        leads = bool((~is_real & ~trailing_padding(is_real)).any())
        modes = tuple(each.training for each in state_of(module).modules), torch.is_grad_enabled()
        key = module, batch.form, leads, modes  # without gradients, a trainer may also have turned its adapters off
        if key not in self._tried:
            inside = [each for region in self._regions for each in state_of(region).modules]
            own_forwards = {each: forward for each in inside if (forward := state_of(each).own_forward)}
            trial = Trial(module, self._outline, self._regions, own_forwards)
            trial.begin(batch, host, leads)
            for experts in trial.experts:
                state_of(experts).routes_rows = True
            self._tried[key] = _Tried(trial)
        tried = self._tried[key]
        if savings not in tried.allowed:
            tried.allowed[savings] = not self._context.mesh.cp_tp.any_rank(not tried.trial.allows(savings))
        return tried.trial if tried.allowed[savings] else None

    def _compaction(self, positions: Positions, trial: Trial, batch: TokenBatch, host: HostBatch) -> Compaction:
        context, (_, length) = self._context, batch.shape
        device = batch.tensors[batch.tokens].device
        to_device = functools.partial(_to_device, device=device)
        stripe = counts = sequences = None
        if is_worth_striping(length, context.mesh["cp"].size):
            stripe = Stripe.for_tokens(1, length, context.mesh["cp"].size)
            columns = Mover(context.cp_group).tokens(stripe, torch.device("cpu")).numpy()
            positions, counts = positions.at(columns), numpy.tile(columns < length, (batch.shape[0], 1))
        kept, stands_for = positions.indices()
        if stripe is None and attention.has_kernel(device) and _skips_what_a_plain_mask_hides(positions, batch, host):
            sequences = Sequences(*map(to_device, positions.sequences(kept, stands_for)))
        indices = Indices(to_device(kept), to_device(stands_for), None if counts is None else to_device(counts))
        is_skipped = to_device(positions.is_skipped if counts is None else positions.is_skipped & counts)
        longest = positions.longest_row
        return Compaction(
            context, indices, is_skipped, stripe, sequences, longest, trial.takers, trial.others, self._watch
        )


def _to_device(values: numpy.ndarray, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.from_numpy(numpy.ascontiguousarray(values)), device)


def _has_unknown_hooks(modules: Sequence[nn.Module]) -> bool:
    hooks = [hook for table in internals.forward_hook_tables(modules) for hook in table.values()]
    sources = (getattr(getattr(hook, "marks", hook), "__module__", None) or "" for hook in hooks)
    return not all(source.startswith(_HARMLESS_HOOKS) for source in sources)


def _skips_what_a_plain_mask_hides(positions: Positions, batch: TokenBatch, host: HostBatch) -> bool:
    """Whether nothing in the batch but its padding could shape attention's mask."""
    is_plain = all(name in (batch.tokens, MASK, POSITIONS, *LABELS) or not x.ndim for name, x in batch.tensors.items())
    return is_plain and MASK in host.values and numpy.array_equal(host.values[MASK], ~positions.is_skipped)
