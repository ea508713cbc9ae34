"""Find a transformers model by name or folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from ..errors import UsageError, first_line


def quiet_transformers() -> None:
    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, JSON, safetensors and config validation each raise their own kinds
        raise UsageError(f"cannot load the {what} of {name!r}: {first_line(error)}") from error


def load_config(name: str) -> Any:
    with _loading("config", name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with _loading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("text", add_special_tokens=False):
        raise UsageError(f"{name!r} has no tokenizer files")
    return tokenizer


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the first head that its architecture has."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    heads = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ") if config.is_encoder_decoder else ()
    for head in (*heads, "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model with a head for {config.model_type!r}")


def causal_class(config: Any) -> Any:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if causal is None or masked or config.is_encoder_decoder:
        raise UsageError(f"autotp train needs a causal language model, and this is a {model_class(config).__name__}")
    return causal


def load_model(name: str, cls: Any) -> Any:
    with _loading("weights", name):
        return cls.from_pretrained(name, dtype=torch.float32).train()


def empty_model(config: Any) -> Any:
    with torch.device("meta"):
        return model_class(config)(config)
