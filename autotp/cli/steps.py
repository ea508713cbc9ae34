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
from autotp.runtime.pipeline.micro_batches import GIVEN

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
    """One for each of this rank's micro-batches, or under pp one for all. Tokens are counted on the host."""
    context = require_context(engine)
    dp = context.mesh["dp"]
    own = batch.dealt(dp.size * engine.gradient_accumulation_steps())[dp.rank :: dp.size]
    is_joined = context.pipeline is not None and len(own) > 1
    if is_joined:
        engine.set_gradient_accumulation_boundary(True)
    for parts in [own] if is_joined else [[rows] for rows in own]:
        counted = sum(rows.counted for rows in parts)
        with knowing_the_loss():
            inputs = [_inputs_of(engine, rows, counted > 0) for rows in parts]
            output = engine(**{GIVEN: inputs} if is_joined else inputs[0], use_cache=False)
        yield output.loss * counted


def _inputs_of(engine: Engine, rows: Rows, has_labels: bool) -> dict[str, Tensor]:
    model: Any = engine.module
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    inputs = {"input_ids": rows.ids, "labels": rows.labels if has_labels else rows.ids}  # or its mean is NaN
    if "position_ids" in inspect.signature(base.forward).parameters and (rows.positions[:, 1:] == 0).any():
        inputs["position_ids"] = rows.positions  # transformers then keeps the documents apart
    return {name: tensor.to(engine.device) for name, tensor in inputs.items()}


def _over_dp(engine: Engine, total: Tensor) -> Tensor:
    dp = require_context(engine).mesh["dp"]
    if dp.size > 1:
        dist.all_reduce(total, group=dp.group)
    return total
