"""A training step and an evaluation of ``autotp train``. Both give the mean loss over all tokens that count."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.frontends.deepspeed.engine import Engine
from autotp.runtime.compact.choosing import knowing_the_loss
from autotp.runtime.context import require_context

from .data import Rows


def train_step(engine: Engine, batch: Rows) -> Tensor:
    """The loss stays on the device."""
    micro_batches = engine.train_batch_size() // engine.train_micro_batch_size_per_gpu()  # over all ranks
    total = torch.zeros((), device=engine.device)
    for summed in _summed_losses(engine, batch):
        share = summed / max(batch.counted, 1)
        engine.backward(share * micro_batches)  # the engine and ZeRO take means over them
        engine.step()
        total += share.detach()
    return _over_dp(engine, total)


@torch.no_grad()
def evaluate(engine: Engine, batches: Iterable[Rows]) -> float:
    engine.eval()
    total, counted = torch.zeros((), device=engine.device), 0
    for batch in batches:
        total += sum(_summed_losses(engine, batch))
        counted += batch.counted
    engine.train()
    return _over_dp(engine, total).item() / max(counted, 1)


def _summed_losses(engine: Engine, batch: Rows) -> Iterator[Tensor]:
    """One for each of this rank's micro-batches. Tokens are counted on the host."""
    dp = require_context(engine).mesh["dp"]
    model: Any = engine.module
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    takes_positions = "position_ids" in inspect.signature(base.forward).parameters
    for rows in batch.dealt(dp.size * engine.gradient_accumulation_steps())[dp.rank :: dp.size]:
        inputs = {"input_ids": rows.ids, "labels": rows.labels if rows.counted else rows.ids}  # or its mean is NaN
        if takes_positions and (rows.positions[:, 1:] == 0).any():  # transformers then keeps the documents apart
            inputs["position_ids"] = rows.positions
        with knowing_the_loss():
            output = engine(**{name: tensor.to(engine.device) for name, tensor in inputs.items()}, use_cache=False)
        yield output.loss * rows.counted


def _over_dp(engine: Engine, total: Tensor) -> Tensor:
    dp = require_context(engine).mesh["dp"]
    if dp.size > 1:
        dist.all_reduce(total, group=dp.group)
    return total
