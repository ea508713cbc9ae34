"""Open a DeepSpeed checkpoint, raw or universal, as the same ``Contents`` as one of autotp's."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch

from autotp.checkpoint.stored import Contents, Stored

from . import raw, universal
from .joining import Joiner
from .saved import MASTER, Saved, SavedOptimizer, wrapped_optimizer

# What DeepSpeed's engine keeps in a model's file for itself. All else there is the client state.
_ENGINE_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
lr_scheduler data_sampler random_ltd sparse_tensor_module_names dp_world_size mp_world_size ds_config ds_version
checkpoint_parallel_dimensions universal_checkpoint_info"""


def is_checkpoint(path: Path) -> bool:
    return raw.has_rank_files(path) or universal.is_universal(path)


def read(path: Path) -> Contents:
    models = raw.read_model_files(path)
    first = models[0][0] if models else {}
    config = first.get("ds_config") or {}
    joiner = Joiner(first.get("universal_checkpoint_info") or {}, len(models))
    weights = joiner.join_weights([raw.pieces_in_model_files(dp_group) for dp_group in models])

    form = "universal" if universal.is_universal(path) else "raw"
    if form == "universal":
        optimizer = universal.read_optimizer(path, first, weights)
    elif _used_zenflow(config):
        message = "autotp: DeepSpeed's ZenFlow saves incomplete masters, so only its weights are read"
        warnings.warn(message, stacklevel=2)
        optimizer = SavedOptimizer()
    else:
        optimizer = raw.read_optimizer(path, models, joiner)
    for name, state in optimizer.state.items():
        weights[name] = state.pop(MASTER)
    _add_aliases(first.get("shared_params") or {}, weights, optimizer)

    groups = _groups(optimizer)
    scaler = {"skipped_steps": first.get("skipped_steps", 0), "scale": _dynamic_loss_scale(optimizer.zero)}
    client_state = {key: value for key, value in first.items() if key not in _ENGINE_KEYS.split()}
    mesh = f"tp={max(len(models), 1)} and dp={first.get('dp_world_size', '?')}"
    return Contents(
        kind=f"DeepSpeed checkpoint, {form}, saved at {mesh}",
        weights=weights,
        optimizer=_optimizer_class_name(config, optimizer) if groups else None,
        groups=groups,
        state={name: state for name, state in optimizer.state.items() if state},
        values={"scheduler": first.get("lr_scheduler"), "scaler": scaler},
        of_rank=lambda _: {"extra": client_state},
    )


def _used_zenflow(config: Saved) -> bool:
    zero = config.get("zero_optimization")
    return isinstance(zero, dict) and zero.get("zenflow") is not None


def _add_aliases(aliases: dict[str, str], weights: dict[str, Stored], optimizer: SavedOptimizer) -> None:
    """DeepSpeed saves a tied parameter under one name, which need not be the first in our model."""
    for alias, name in aliases.items():
        if name not in weights:
            continue
        weights[alias] = weights[name]
        optimizer.state.setdefault(alias, optimizer.state.get(name, {}))
        for names in optimizer.group_names:
            if name in names:
                names.append(alias)


def _groups(optimizer: SavedOptimizer) -> list[dict[str, Any]]:
    saved_groups = wrapped_optimizer(optimizer.zero).get("param_groups", ())
    groups = []
    for saved, names in zip(saved_groups, optimizer.group_names, strict=False):
        settings = {key: value for key, value in saved.items() if key != "step"}
        groups.append(settings | {"params": names})
    return groups


def _dynamic_loss_scale(zero: Saved) -> float | None:
    return getattr(zero.get("loss_scaler"), "cur_scale", None) if zero.get("dynamic_loss_scale") else None


def _optimizer_class_name(config: Saved, optimizer: SavedOptimizer) -> str:
    """The class that the config names. If the script made the optimizer itself, its state tells."""
    named = str((config.get("optimizer") or {}).get("type", ""))
    if named.lower() in ("adam", "adamw"):
        return "AdamW"
    if named:
        spellings = {name.lower(): name for name in [*vars(torch.optim), "Lion"]}
        return spellings.get(named.lower(), named)
    if any("exp_avg_sq" in state for state in optimizer.state.values()):
        return "AdamW"
    if any("exp_avg" in state for state in optimizer.state.values()):
        return "Lion"
    return "SGD"
