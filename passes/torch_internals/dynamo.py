"""Capturing graphs with Dynamo."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._dynamo import config, run, utils
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator

from .versions import require

__all__ = [
    "CAPTURE_ERRORS",
    "BackendCompilerFailed",
    "assume",
    "capture_settings",
    "module_under_compile",
    "reads_data_attribute",
    "tracing_one_graph",
    "without_compiling",
]

CAPTURE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
_CAPTURE_SETTINGS: dict[str, Any] = {
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a weight that is unfrozen would get no gradient
    "use_recursive_dict_tags_for_guards": False,
    "skip_nnmodule_hook_guards": False,  # or a hook added after compilation would not run
}
require(config, " ".join(["recompile_limit", "ignore_logging_functions", *_CAPTURE_SETTINGS]))
require(InstructionTranslator, "current_tx")
require(utils, "_get_dynamo_config_for_logging")
assume = torch._check  # tell a trace something about its sizes that it cannot prove
_get_data_attr = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result
def tracing_one_graph() -> bool:
    """While Dynamo traces: whether the caller forbade graph breaks."""
    return bool(InstructionTranslator.current_tx().one_graph)


def _without_config_in_metrics() -> contextlib.AbstractContextManager[Any]:
    """torch 2.11 writes its settings as JSON after each capture, and logs a traceback if one holds functions."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return mock.patch.object(utils, "_get_dynamo_config_for_logging", lambda: None)


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo already has for ``function``, if one's guards pass, and otherwise its Python code."""
    return run(function)


@contextlib.contextmanager
def capture_settings(recompile_limit: int) -> Iterator[None]:
    """Dynamo's settings for autotp's own calls. A call that only logs or warns does not end a graph."""
    methods = ("debug", "info", "warning", "warning_once", "info_once")  # transformers adds the last two
    logs = {getattr(logging.Logger, name) for name in methods if hasattr(logging.Logger, name)}
    ignored = config.ignore_logging_functions | logs | {warnings.warn}
    with (
        _without_config_in_metrics(),
        config.patch(recompile_limit=recompile_limit, ignore_logging_functions=ignored, **_CAPTURE_SETTINGS),
    ):
        yield


def reads_data_attribute(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for ``tensor.data``."""
    return node.target is _get_data_attr


def module_under_compile(module: nn.Module) -> nn.Module:
    """The module that was given to ``torch.compile``, or any other module itself."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module
