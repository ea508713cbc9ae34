"""Read DeepSpeed's checkpoints, raw and universal, without DeepSpeed and without running code from them."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autotp.checkpoint.files import blaming
from autotp.checkpoint.stored import Contents, Stored
from autotp.core.errors import UsageError

from .joining import Joiner, Piece

_ENGINE_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
lr_scheduler data_sampler random_ltd sparse_tensor_module_names dp_world_size mp_world_size ds_config ds_version
checkpoint_parallel_dimensions universal_checkpoint_info"""


class _Inert:
    """Stands for any class or function that a file names. It keeps attributes, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __new__(cls, *args: Any, **kwargs: Any) -> _Inert:
        return super().__new__(cls)


def unpickle(path: Path) -> Any:
    """With torch's restricted loader. Tensors are mapped, so only what is used is read."""
    with blaming("read", path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type(name, (_Inert,), {}), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def is_checkpoint(path: Path) -> bool:
    return any(path.glob("*mp_rank_*_states.pt")) or (path / "zero").is_dir()


def read(path: Path) -> Contents:
    models = _model_files(path)
    first = models[0][0] if models else {}
    config = first.get("ds_config") or {}
    joiner = Joiner(first.get("universal_checkpoint_info") or {}, len(models))
    weights = joiner.join_all([dict(_plain_weights(group)) for group in models])
    zero = config.get("zero_optimization")
    if (path / "zero").is_dir():
        kind, (optimizer, outer, members, state) = "universal", _read_universal(path / "zero", first, weights)
    elif isinstance(zero, dict) and zero.get("zenflow") is not None:
        warnings.warn(
            "autotp: DeepSpeed's ZenFlow saves incomplete masters, so only its weights are read", stacklevel=2
        )
        kind, optimizer, outer, members, state = "raw", {}, {}, [], {}
    else:
        kind, (optimizer, outer, members, state) = "raw", _read_raw(path, models, joiner)
    weights |= {name: own.pop("fp32") for name, own in state.items()}
    for alias, name in (first.get("shared_params") or {}).items():
        if name in weights:
            weights[alias] = weights[name]
            state.setdefault(alias, state.get(name, {}))
            members = [[*names, alias] if name in names else names for names in members]
    groups = [
        {key: value for key, value in group.items() if key != "step"} | {"params": names}
        for group, names in zip(optimizer.get("param_groups", ()), members, strict=False)
    ]
    scale = getattr(outer.get("loss_scaler"), "cur_scale", None) if outer.get("dynamic_loss_scale") else None
    values = {
        "scheduler": first.get("lr_scheduler"),
        "scaler": {"skipped_steps": first.get("skipped_steps", 0), "scale": scale},
    }
    extra = {key: value for key, value in first.items() if key not in _ENGINE_KEYS.split()}
    return Contents(
        f"DeepSpeed checkpoint, {kind}, saved at tp={max(len(models), 1)} and dp={first.get('dp_world_size', '?')}",
        weights,
        _optimizer_name(config, state) if groups else None,
        groups,
        {name: own for name, own in state.items() if own},
        values,
        lambda _: {"extra": extra},
    )


def _optimizer_name(config: dict[str, Any], state: dict[str, dict[str, Any]]) -> str:
    keys = {key for own in state.values() for key in own}
    named = str((config.get("optimizer") or {}).get("type", ""))
    if named.lower() not in ("", "adam", "adamw"):
        return {name.lower(): name for name in [*vars(torch.optim), "Lion"]}.get(named.lower(), named)
    return "AdamW" if named or "exp_avg_sq" in keys else "Lion" if "exp_avg" in keys else "SGD"


def _model_files(path: Path) -> list[list[dict[str, Any]]]:
    """By tp rank, then by dp rank. Below stage 3 there is one for all of dp."""
    if not any(path.glob("*mp_rank_*_states.pt")):
        return []
    stage_3 = any(path.glob("zero_pp_rank_*_model_states.pt"))

    def name(dp: int, tp: int) -> Path:
        return path / f"{f'zero_pp_rank_{dp}_' * stage_3}mp_rank_{tp:02d}_model_states.pt"

    first = unpickle(name(0, 0))
    if (first.get("checkpoint_parallel_dimensions") or {}).get("pp_degree", 1) > 1 or first["module"] is None:
        raise UsageError(f"{path} was saved with pipeline parallelism, which autotp cannot read")
    dp = first["dp_world_size"] if stage_3 and first.get("frozen_param_shapes") else 1
    return [
        [unpickle(name(d, t)) if d or t else first for d in range(dp)] for t in range(first.get("mp_world_size", 1))
    ]


def _joined(fragments: list[Tensor], shape: Any) -> Piece:
    def read() -> Tensor:
        flat = fragments[0] if len(fragments) == 1 else torch.cat([x.reshape(-1) for x in fragments])
        return flat.reshape(-1)[: math.prod(shape)].view(tuple(shape))

    if sum(x.numel() for x in fragments) < math.prod(shape):
        raise ValueError(f"the files hold too few elements for a tensor of shape {tuple(shape)}")
    return tuple(shape), fragments[0].dtype, read


def _plain_weights(group: list[dict[str, Any]]) -> Iterator[tuple[str, Piece]]:
    """Buffers, frozen weights, and below stage 3 every weight in the training type."""
    trained = {name for shapes in group[0].get("param_shapes") or () for name in shapes}
    frozen = group[0].get("frozen_param_shapes") or {}
    empty = trained | frozen.keys() | (group[0].get("shared_params") or {}).keys()
    for name, tensor in group[0]["module"].items():
        if isinstance(tensor, Tensor) and (tensor.numel() or name not in empty):
            yield name, _joined([tensor], tensor.shape)
    for name, shape in frozen.items():
        if not group[0]["module"].get(name, torch.empty(0)).numel():
            yield name, _joined([each["frozen_param_fragments"][name] for each in group], shape)


Read = tuple[dict[str, Any], dict[str, Any], list[list[str]], dict[str, dict[str, Any]]]


def _read_raw(path: Path, models: list[list[dict[str, Any]]], joiner: Joiner) -> Read:
    """The inner optimizer's state dict, ZeRO's own, each group's names, and each parameter's master and state."""
    prefix = "bf16_" * any(path.glob("bf16_zero_pp_rank_*"))
    first, pieces = models[0][0], []
    if not first.get("param_shapes"):
        return {}, {}, [], {}
    for tp, (model, *_) in enumerate(models):
        names = (f"{prefix}zero_pp_rank_{dp}_mp_rank_{tp:02d}_optim_states.pt" for dp in range(first["dp_world_size"]))
        ranks = [unpickle(path / name)["optimizer_state_dict"] for name in names]
        pieces.append(dict(_cut_groups(ranks, model["param_shapes"])))
    outer = ranks[0]
    inner = _inner(outer)
    state: dict[str, dict[str, Any]] = {}
    for name, key in pieces[0]:
        state.setdefault(name, {})[key] = joiner.join(name, [each[name, key] for each in pieces], key)
    for index, shapes in enumerate(first["param_shapes"]):
        counters = {key: x for key, x in inner["state"].get(index, {}).items() if not _is_vector(x)}
        step = {"step": outer["base_optimizer_state_step"]} if "base_optimizer_state_step" in outer else {}
        for name in shapes:
            state[name] |= step | counters
    return inner, outer, _members(inner, first["param_shapes"]), state


def _inner(outer: dict[str, Any]) -> dict[str, Any]:
    inner = outer.get("optimizer_state_dict", outer.get("base_optimizer_state", outer))
    if isinstance(inner, list):  # elastic_checkpoint
        return {"state": dict(enumerate(inner)), "param_groups": outer.get("param_groups", [])}
    return {"state": {}} | inner


def _members(inner: dict[str, Any], shapes: list[dict[str, Any]]) -> list[list[str]]:
    """A group's ``params`` are its flat vectors: one below stage 3, and there its sub-groups."""
    groups = inner.get("param_groups", [])
    if len(groups) == len(shapes):
        return [list(each) for each in shapes]
    return [[name for index in group["params"] for name in shapes[index]] for group in groups]


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _cut_groups(ranks: list[dict[str, Any]], groups: list[dict[str, Any]]) -> Iterator[tuple[tuple[str, str], Piece]]:
    """By ``param_shapes``, whose order is right even with ``round_robin_gradients``."""
    stage_3 = "fp32_flat_groups" in ranks[0]
    for index, shapes in enumerate(groups):
        vectors = {
            "fp32": [r["fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"][index] for r in ranks]
        }
        for key, value in _inner(ranks[0])["state"].get(index, {}).items():
            if _is_vector(value):
                vectors[key] = [_inner(rank)["state"][index][key] for rank in ranks]
        gaps, start = (ranks[0].get("param_alignment_paddings") or [[]] * len(groups))[index], 0
        for position, (name, shape) in enumerate(shapes.items()):
            size = -(-math.prod(shape) // len(ranks)) if stage_3 else math.prod(shape)
            for key, parts in vectors.items():
                fragments, offset = [], start
                for part in parts:
                    fragments.append(part[max(offset, 0) : max(offset + size, 0)])
                    offset -= 0 if stage_3 else len(part)
                yield (name, key), _joined(fragments, shape)
            start += size + (gaps[position] if gaps else 0)


def _read_universal(zero: Path, model: dict[str, Any], plain: dict[str, Stored]) -> Read:
    outer = unpickle(zero / "optimizer_state.pt") if (zero / "optimizer_state.pt").exists() else {}
    inner, groups = _inner(outer), model.get("param_shapes") or []
    shapes, aliases = (
        {name: shape for group in groups for name, shape in group.items()},
        model.get("shared_params") or {},
    )
    steps = {name: inner["state"].get(index, {}).get("step") for index, group in enumerate(groups) for name in group}
    rows = (model.get("universal_checkpoint_info") or {}).get("original_vocab_size")
    state: dict[str, dict[str, Any]] = {}
    for name in sorted({folder.name for folder in zero.iterdir() if folder.is_dir()} | shapes.keys()):
        if name in aliases and name not in shapes:
            continue
        own = state[name] = {}
        trained = name in shapes or (zero / name / "exp_avg.pt").exists()
        for key in ("fp32", "exp_avg", "exp_avg_sq")[: 3 if trained else 1]:
            own[key] = _universal_tensor(zero / name / f"{key}.pt", shapes.get(name), rows)
        if trained:
            step = steps.get(name) or inner["state"].get(0, {}).get("step")
            own["step"] = step if step and not (zero / name / "step.pt").exists() else unpickle(zero / name / "step.pt")
        if name in plain and plain[name].shape == own["fp32"].shape:
            checked = functools.partial(_unscrambled, name, own["fp32"], plain[name])
            own["fp32"] = Stored(
                plain[name].shape, own["fp32"].dtype, [(own["fp32"].parts[0][0], checked)], own["fp32"].is_vocabulary
            )
    members = _members(inner, groups) if groups else [list(state)] * (len(inner.get("param_groups", ())) == 1)
    return inner, outer, members, state


def _universal_tensor(path: Path, shape: Any, rows: int | None) -> Stored:
    """It is whole, with its parts one after another. ``cat_dim`` and the sub-parameter keys only say how to shard."""

    def tensor() -> Tensor:
        saved = unpickle(path)
        whole = saved["param"] if isinstance(saved, dict) else saved
        whole = whole[:rows] if isinstance(saved, dict) and saved.get("vocab_tensor") else whole
        return (
            whole.view(shape) if whole is saved and shape is not None and whole.numel() == math.prod(shape) else whole
        )

    saved, like = unpickle(path), tensor()
    stored = Stored.computed(like.shape, like.dtype, tensor)
    stored.is_flat, stored.is_vocabulary = like.ndim == 1, isinstance(saved, dict) and bool(saved.get("vocab_tensor"))
    return stored


def _unscrambled(name: str, master: Stored, weight: Stored) -> Tensor:
    whole = master.whole()
    if not whole.to(weight.dtype).nan_to_num().equal(weight.whole().nan_to_num()):
        raise UsageError(
            f"{name} in the universal checkpoint differs from the model's own copy beside it. DeepSpeed's converter "
            "scrambles runs with round_robin_gradients; load the raw checkpoint instead"
        )
    return whole
