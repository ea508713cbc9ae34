"""When a rank runs out of memory, say what it held and which options would free how much."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autotp.core import patches
from autotp.core.layout import layout_of, own_shard

from .context import Context

_contexts: weakref.WeakSet[Context] = weakref.WeakSet()
_HEAD = "autotp: rank"


def watch(context: Context) -> None:
    """Forward explains its own errors. Those of backward and of the update are seen when they end the script."""
    _contexts.add(context)
    _explain_at_exit()


@functools.cache
def _explain_at_exit() -> None:
    patches.wrap("sys.excepthook", _explaining)


def _explaining(stock: Any) -> Any:
    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        explain(error)
        stock(kind, error, traceback)

    return hook


def explain(error: BaseException) -> None:
    """Add a note to an error that is one of memory. Of several models, it is about the one that trains the most."""
    is_of_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
    if is_of_memory and _contexts and not any(note.startswith(_HEAD) for note in getattr(error, "__notes__", ())):
        error.add_note(_account(max(_contexts, key=lambda context: _bytes(_trained(context)))))


def _trained(context: Context) -> list[Tensor]:
    return [own_shard(each) for each in context.root.parameters() if each.requires_grad] if context.root else []


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def _account(context: Context) -> str:
    assert context.root is not None
    parameters = list(map(own_shard, context.root.parameters()))
    device = context.device or parameters[0].device
    here = [parameter for parameter in parameters if parameter.device == device]
    weights = filter(None, map(context.coordinator.weight_of, parameters)) if context.coordinator else ()
    tables = [getattr(optimizer.state, "shards", optimizer.state) for optimizer in context.optimizers]
    states = [
        value for table in tables for entry in table.values() if isinstance(entry, dict) for value in entry.values()
    ]
    held = {
        "weights": _bytes(here),
        "compute copies": _bytes(weight.copy for weight in weights if not weight.computes_with_parameter),
        "gradients": _bytes(parameter.grad for parameter in here),
        "optimizer state": _bytes(value for value in states if getattr(value, "device", None) == device),
    }
    rest = max(torch.cuda.max_memory_allocated(device) - sum(held.values()), 0) if device.type == "cuda" else None
    kinds = held if rest is None else held | {"activations and workspace, at the peak": rest}
    lines = [f"{_HEAD} {context.mesh.rank} held " + ", ".join(f"{_gb(size)} of {kind}" for kind, size in kinds.items())]
    lines += [f"  {remedy}" for remedy in _remedies(context, held, rest)]
    return "\n".join(
        [*lines, f"`autotp plan MODEL --devices {context.mesh.size}` finds the fastest setting that fits."]
    )


def _remedies(context: Context, held: dict[str, int], activations: int | None) -> list[str]:
    """The one that frees the most comes first. State counts as it will be once Adam has stepped."""
    options, ranks = context.options, context.mesh.dp_cp.size
    trained = _bytes(_trained(context)) if options.offload_settings is None else 0
    state = held["weights"] + 3 * trained
    freed: dict[str, float] = {}
    if options.zero_settings.stage < 3 and ranks > 1:
        is_sharded = any(layout.shards > 1 for layout in filter(None, map(layout_of, _trained(context))))
        freed["zero=3"] = held["compute copies"] + (0 if is_sharded else state * (1 - 1 / ranks))
    if trained:
        freed['offload="cpu"'] = 4 * trained if options.precision.is_mixed else 3 * trained
    for_activations = ['recompute="all"'] if options.kept_share > 0 else []
    for_activations.append(f"half the rows in a micro-batch, or cp={2 * options.cp}")
    if activations is not None:
        freed |= dict.fromkeys(for_activations, activations / 2)
    remedies = [
        f"{remedy} would free about {_gb(freed[remedy])}" for remedy in sorted(freed, key=lambda key: -freed[key])
    ]
    return remedies + [f"{remedy} would keep fewer activations" for remedy in for_activations if remedy not in freed]


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"
