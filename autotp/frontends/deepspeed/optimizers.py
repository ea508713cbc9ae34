"""Make the optimizer that a DeepSpeed config's ``optimizer`` and ``zenflow`` blocks describe."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.optim.optimizers import Adam, AdamW, Lion
from autotp.optim.zenflow import ZenFlow

from . import keys
from .reading import Values, block_of

ZENFLOW = "zero_optimization.zenflow"
_DEEPSPEEDS_OWN = ("lamb", "onebitlamb", "muon")  # torch's Muon takes other options, and only matrices
_TORCH_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
_LION_KEYS = ("lr", "betas", "weight_decay", "fp32_optimizer_states")
_READER_BY_TYPE = {bool: keys.flag, float: keys.number, int: keys.number}
_CLASSES: dict[str, Any] = {
    name.lower(): cls for name, cls in vars(torch.optim).items() if inspect.isclass(cls) and cls is not Optimizer
} | {"lion": Lion}


def _class_named(name: str) -> type[Optimizer]:
    if name.lower() in _DEEPSPEEDS_OWN:
        raise UsageError(
            f"optimizer.type {name} is not supported: it names a class of DeepSpeed's own. Leave the block out, and "
            "pass an optimizer, such as torch.optim.Muon, as optimizer="
        )
    if name.lower() not in _CLASSES:
        closest = difflib.get_close_matches(name.lower(), _CLASSES, 1)
        suggestion = f". Did you mean {_CLASSES[closest[0]].__name__}?" if closest else ""
        raise UsageError(f"optimizer.type {name} is not supported{suggestion}")
    return _CLASSES[name.lower()]


def keys_for(name: str) -> Mapping[str, Any]:
    """The table for ``optimizer.params``. For torch's other classes, the type of each default says how to read it."""
    cls = _class_named(name)
    if cls in _TORCH_ADAMS:
        return keys.ADAM_KEYS
    if cls is Lion:
        return {key: keys.ADAM_KEYS[key] for key in _LION_KEYS}
    _, *arguments = inspect.signature(cls).parameters.values()  # the first is the parameters
    return {argument.name: _READER_BY_TYPE.get(type(argument.default), keys.anything) for argument in arguments}


def make(values: Values, parameters: Any, steps_per_epoch: int | None) -> Optimizer:
    cls = _class_named(values["optimizer.type"])
    options = block_of(values, "optimizer.params")
    if "lr" not in options:
        warnings.warn("autotp: optimizer.params.lr is not given, so the optimizer's default is used", stacklevel=3)
    if not options.pop("fp32_optimizer_states", True):
        options["moment_dtype"] = torch.bfloat16
    if cls in _TORCH_ADAMS:
        decouples_decay = options.pop("adam_w_mode", True) or cls is torch.optim.AdamW
        if options.pop("torch_adam", False):
            cls = torch.optim.AdamW if decouples_decay else torch.optim.Adam
        else:
            cls = AdamW if decouples_decay else Adam
            options.setdefault("weight_decay", 0.0)
    if ZENFLOW in values:
        if cls is not AdamW:
            raise UsageError(f"{ZENFLOW} needs optimizer.type AdamW, without torch_adam")
        cls = ZenFlow
        options |= _zenflow_options(block_of(values, ZENFLOW), steps_per_epoch)
    try:
        return cls(parameters, **options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make the optimizer: {error}") from error


def _zenflow_options(block: Values, steps_per_epoch: int | None) -> Values:
    """``ZenFlow`` counts ``select_interval`` in steps, and a config by default in epochs."""
    options: Values = {"update_interval": "auto"} | block
    steps_per_epoch = options.pop("steps_per_epoch", steps_per_epoch)
    interval = options.pop("select_interval", None)
    if options.pop("select_strategy", "epoch") == "epoch":
        epochs = interval or 1
        interval = epochs * steps_per_epoch if steps_per_epoch else None
    if interval:
        options["select_interval"] = interval
    return options
