"""Every use of a private part of transformers.

A plain torch model needs none of it, and transformers reads its environment variables when it is imported. So it is
imported only once a script has a use for it, and the private parts are checked then.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from autotp.passes.torch_internals.versions import private_parts_of, require, unsupported

from . import patches

AUTO_CLASS_MARK = "_from_auto"  # a keyword that Auto classes leave among a config's unused ones
_CAPTURING = "transformers.utils.output_capturing"


@functools.cache
def require_supported_models() -> None:
    """Raise, with the supported versions, unless transformers has what loading, saving and tracing models use."""
    with private_parts_of("transformers"):
        import transformers
        from transformers import core_model_loading
        from transformers.utils import hub

        require(transformers.PreTrainedModel, "_init_weights _keys_to_ignore_on_save")
        require(transformers.AutoModel, "_model_mapping")
        require(core_model_loading, "revert_weight_conversion")
        keywords = types.SimpleNamespace(**inspect.signature(hub.cached_files).parameters)
        require(keywords, "_raise_exceptions_for_missing_entries")


def file_if_present(name_or_path: Any, file_name: str, **hub_options: Any) -> str | None:
    """The path of one of a model's files, which is downloaded if need be. ``None`` if the model has no such file."""
    from transformers.utils import cached_file

    return cached_file(name_or_path, file_name, _raise_exceptions_for_missing_entries=False, **hub_options)


def is_model_class(cls: object) -> bool:
    """Whether a class is a ``PreTrainedModel``, found out without importing transformers."""
    return hasattr(cls, "_init_weights")


def is_auto_class(cls: type) -> bool:
    return hasattr(cls, "_model_mapping")


def initialise_part(model: Any, part: nn.Module) -> None:
    """Give one of a model's modules its initial values, as the model's constructor does."""
    model._init_weights(part)


def prepare_for_cpu(copied: nn.Module) -> None:
    """For a module of ``copy_structure``'s copy, which has a config of its own and no hooks."""
    vars(copied).pop("_output_capturing_hooks_installed", None)
    settings = getattr(vars(copied).get("config"), "__dict__", {})
    if settings.get("_attn_implementation_internal") not in (None, "eager"):
        settings["_attn_implementation_internal"] = "sdpa"
    if settings.get("_experts_implementation_internal") not in (None, "eager"):
        settings["_experts_implementation_internal"] = "grouped_mm"


def keys_left_unsaved(model: Any) -> Collection[str]:
    return model._keys_to_ignore_on_save or ()


def layers_to_quantize(model: Any, skipped: list[str] | None) -> list[tuple[str, nn.Linear]]:
    """The linear layers that transformers would quantize, with their paths. By default the head is left out."""
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    left_out = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    layers = [(path, layer) for path, layer in model.named_modules() if type(layer) is nn.Linear]
    return [(path, layer) for path, layer in layers if should_convert_module(path, left_out)]


def has_loaded_adapter(model: nn.Module) -> bool:
    """Whether ``load_adapter`` or ``add_adapter`` has put PEFT's layers into it."""
    return getattr(model, "_hf_peft_config_loaded", False)


def in_saved_form(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo the renaming and fusing that loading did."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def set_up_devices_again(arguments: Any) -> None:
    """Have ``TrainingArguments`` work out its device and its distributed state anew."""
    del arguments._setup_devices  # a cached property
    arguments._setup_devices  # noqa: B018


def keep_to_one_gpu(arguments: Any) -> None:
    """Stop ``Trainer`` from spreading the model over all GPUs with ``DataParallel``."""
    arguments._n_gpu = 1


def forget_deepspeed_config(arguments: Any) -> None:
    """Stop ``Trainer`` and later model loads from starting DeepSpeed."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    arguments.deepspeed = None
    arguments.deepspeed_plugin = None
    arguments.hf_deepspeed_config = None


def collected_lists() -> list[list[Any]]:
    """Those to which the running forward's hooks add hidden states, attentions and router logits."""
    module = sys.modules.get(_CAPTURING)
    if module is None:
        return []
    if not patches.check(f"{_CAPTURING}._active_collector"):
        raise unsupported("transformers", "pp cannot find the outputs that it collects")
    return [value for value in (module._active_collector.get() or {}).values() if isinstance(value, list)]


@contextlib.contextmanager
def traceable_recording() -> Iterator[None]:
    """Let Dynamo trace the hooks that collect attentions and router logits.

    They read a context variable, which Dynamo cannot, unless they are told to use a global instead. Each call gets
    empty lists there, or each layer would be compiled again.
    """
    module = sys.modules.get(_CAPTURING)  # a plain torch model never imports it
    if module is None or not patches.check(f"{_CAPTURING}._active_collector") or module._active_collector.compiling:
        yield
        return
    collector = module._active_collector
    collected = collector.get()
    fresh: dict[str, list[Any]] = {}
    for key, value in (collected or {}).items():
        if isinstance(value, list) and key != "hidden_states":
            fresh[key] = []
    collector.global_var = collected | fresh if collected else collected
    collector.compiling = True
    try:
        yield
    finally:
        collector.global_var = None
        collector.compiling = False
    for key, values in fresh.items():
        collected[key] += values
