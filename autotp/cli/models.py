"""The models and tokenizers of the commands."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import transformers

from autotp.core.errors import UsageError
from autotp.huggingface.finding import loading, model_class


def quiet_transformers() -> None:
    transformers.logging.disable_progress_bar()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        transformers.logging.set_verbosity_error()


def load_tokenizer(name: str) -> Any:
    with loading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("text", add_special_tokens=False):
        raise UsageError(f"{name!r} has no tokenizer files")
    return tokenizer


def causal_class(config: Any) -> Any:
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if causal is None or masked or config.is_encoder_decoder:
        raise UsageError(f"autotp train needs a causal language model, and this is a {model_class(config).__name__}")
    return causal


def positions_of(config: Any) -> float:
    """The most tokens that a row may have."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf


def load_model(name: str, cls: Any) -> Any:
    with loading("weights", name):
        return cls.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()
