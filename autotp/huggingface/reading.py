"""Build a model with transformers' own loader, and leave its weights in the files until a rank asks for its shards."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotp.checkpoint.model_state import named_tensors
from autotp.checkpoint.stored import Contents, Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from . import finding
from .arguments import without_refused
from .lazy import Lazy, stored_of
from .quantizing import quantize_while_reading

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_FOR_THE_MODEL = (*HUB_OPTIONS, "name_or_path", transformers_internals.AUTO_CLASS_MARK)


def open_model(name: finding.Name, cls: Any, dtype: Any, **options: Any) -> tuple[Any, dict[str, Stored]]:
    """Return the model, and where to read the parameters that the files hold. Those are on the meta device."""
    import transformers

    transformers_internals.require_supported_models()
    options = without_refused(options)
    file_options = {key: options.pop(key, None) for key in ("variant", "use_safetensors")}
    generation_config = options.pop("generation_config", None)
    trusts_code = options.pop("trust_remote_code", None)
    hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    quantization = options.pop("quantization_config", None)
    config = options.pop("config", None)
    if config is None or isinstance(config, (str, os.PathLike)):
        config, unused = finding.load_config(config or name, return_unused_kwargs=True, **hub_options, **options)
        options = {key: value for key, value in unused.items() if key not in _NOT_FOR_THE_MODEL}
    if trusts_code and getattr(config, "auto_map", None):
        raise UsageError(f"autotp never runs the code in {os.fspath(name)!r}. Leave out trust_remote_code=")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{os.fspath(name)!r} was saved quantized. Load the original, with quantization_config=")
    cls = cls or finding.model_class(config)
    with finding.loading("weights", name):
        if transformers_internals.is_auto_class(cls):
            with torch.device("meta"):
                cls = type(cls.from_config(copy.deepcopy(config)))
        weights = finding.weights(name, **file_options, **hub_options)
        lazy_weights = {key: Lazy.of(stored) for key, stored in weights.items()}
        options["use_kernels"] = False  # by default, a model on a GPU would fetch code from the hub
        with _without_progress_bar():
            model = cls.from_pretrained(None, config=config, state_dict=lazy_weights, dtype=dtype, **options)
    model.name_or_path = os.fspath(name)
    model.config.name_or_path = os.fspath(name)
    if generation_config is not None:
        model.generation_config = copy.deepcopy(generation_config)
    elif model.can_generate():
        with contextlib.suppress(OSError):  # it need not have one
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub_options)
    sources = {key: parameter.stored for key, parameter in model.named_parameters() if isinstance(parameter, Lazy)}
    _replace_lazy_tensors(model)
    if quantization is not None:
        quantize_while_reading(model, sources, quantization)
    return model, sources


def _replace_lazy_tensors(model: nn.Module) -> None:
    """Put lazy parameters on the meta device, and read lazy buffers. Tied tensors stay tied."""
    replacements: dict[Tensor, Tensor] = {}  # a tensor is hashed by its identity

    def replace_in(table: dict[str, Any], holds_parameters: bool) -> None:
        for key, tensor in table.items():
            if not isinstance(tensor, Lazy):
                continue
            if tensor not in replacements:
                replacements[tensor] = _on_meta(tensor) if holds_parameters else tensor.stored.whole()
            table[key] = replacements[tensor]

    for module in model.modules():
        replace_in(internals.parameter_table(module), holds_parameters=True)
        replace_in(internals.buffer_table(module), holds_parameters=False)


def _on_meta(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)


@contextlib.contextmanager
def _without_progress_bar() -> Iterator[None]:
    """Each rank would draw one, for a loop that reads nothing."""
    from transformers.utils import logging

    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            logging.enable_progress_bar()


def read_folder(path: Path, like: nn.Module) -> Contents:
    """Open a transformers folder as a checkpoint for the model ``like``. What the folder lacks stays missing."""
    with torch.random.fork_rng([]):  # the loader draws values for what is missing
        model, sources = open_model(path, type(like), torch.float32)
    source_by_id = {id(parameter): sources[name] for name, parameter in model.named_parameters() if name in sources}
    weights = {}
    for name, tensor in named_tensors(model).items():
        if not isinstance(tensor, nn.Parameter):
            weights[name] = stored_of(tensor)
        elif id(tensor) in source_by_id:
            weights[name] = source_by_id[id(tensor)]
    return Contents("transformers folder", weights, is_verified=True)
