"""Run transformers' own loader without reading the weights."""

from __future__ import annotations

import contextlib
import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autotp.checkpoint.model_state import named_tensors
from autotp.checkpoint.stored import Contents, Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from . import finding
from .lazy import Lazy, stored_of

_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def open_model(name: finding.Name, cls: Any, dtype: Any, **options: Any) -> tuple[Any, dict[str, Stored]]:
    """The model, with the parameters that the files hold on the meta device; and where to read those."""
    import transformers

    transformers_internals.require_supported_models()
    hub = {key: options.pop(key) for key in _HUB if key in options}
    config = options.pop("config", None)
    if config is None:
        config, options = finding.load_config(name, return_unused_kwargs=True, **hub, **options)
        options = {
            key: value
            for key, value in options.items()
            if key not in (*_HUB, "name_or_path", transformers_internals.AUTO_CLASS_MARK)
        }
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{os.fspath(name)!r} is quantized, and autotp trains only floating-point weights")
    cls = cls or finding.model_class(config)
    with finding.loading("weights", name):
        if transformers_internals.is_auto_class(cls):
            with torch.device("meta"):
                cls = type(cls.from_config(copy.deepcopy(config)))
        lazy = {key: Lazy.of(stored) for key, stored in finding.weights(name, **hub).items()}
        with _without_progress_bar():
            model = cls.from_pretrained(None, config=config, state_dict=lazy, dtype=dtype, **options)
    model.config.name_or_path = model.name_or_path = os.fspath(name)
    if model.can_generate():
        with contextlib.suppress(OSError):  # it need not have one
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    sources = {key: x.stored for key, x in model.named_parameters() if isinstance(x, Lazy)}
    replacements: dict[int, Any] = {}
    for module in model.modules():
        for table in (internals.parameter_table(module), internals.buffer_table(module)):
            for key, x in table.items():
                if isinstance(x, Lazy) and id(x) not in replacements:
                    empty = nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="meta"), x.requires_grad)
                    replacements[id(x)] = x, empty if table is internals.parameter_table(module) else x.stored.whole()
                table[key] = replacements[id(x)][1] if isinstance(x, Lazy) else x
    return model, sources


@contextlib.contextmanager
def _without_progress_bar() -> Any:
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()


def read_folder(path: Path, like: Any) -> Contents:
    """A transformers folder as a checkpoint for the model ``like``. What the folder lacks stays missing."""
    with torch.random.fork_rng([]):
        model, sources = open_model(path, type(like), torch.float32)
    loaded = {name: x for name, x in named_tensors(model).items() if not isinstance(x, nn.Parameter)}
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    tied = {name: sources[first[id(x)]] for name, x in named_tensors(model).items() if first.get(id(x)) in sources}
    return Contents("transformers folder", tied | {name: stored_of(x) for name, x in loaded.items()})
