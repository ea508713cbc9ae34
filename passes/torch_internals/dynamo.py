"""Capturing graphs with Dynamo."""

from __future__ import annotations

import contextlib
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch._C._dynamo.eval_frame import _set_lru_cache  # type: ignore[attr-defined]
from torch._dynamo import config, run, utils
from torch._dynamo.eval_frame import OptimizedModule, set_code_exec_strategy
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._ops import HigherOrderOperator

from .versions import require, temporarily

Function = TypeVar("Function", bound=Callable[..., Any])
CAPTURE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
_CAPTURE_SETTINGS: dict[str, Any] = {
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a weight that is unfrozen would get no gradient
    "use_recursive_dict_tags_for_guards": False,
    "skip_nnmodule_hook_guards": False,  # or a hook added after compilation would not run
}
require(config, " ".join(["recompile_limit", "ignore_logging_functions", *_CAPTURE_SETTINGS]))
require(InstructionTranslator, "current_tx")
# A checkpoint counts what is saved for backward, and its hooks would take a trace's tensors for real ones.
without_saving_hooks = utils._disable_saved_tensors_hooks_during_tracing
expect_any_size = torch._dynamo.maybe_mark_dynamic  # have even the first graph take any size of a dimension
assume = torch._check  # tell a trace something about its sizes that it cannot prove
_get_data_attr = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result
def tracing_one_graph() -> bool:
    """While Dynamo traces: whether the caller forbade graph breaks."""
    return bool(InstructionTranslator.current_tx().one_graph)


def _without_config_in_metrics() -> contextlib.AbstractContextManager[Any]:
    """Keep torch 2.11 from writing its settings as JSON after each capture, which fails loudly on functions."""
    if torch.__version__ >= "2.13" or not hasattr(utils, "_get_dynamo_config_for_logging"):
        return contextlib.nullcontext()
    return temporarily(utils, _get_dynamo_config_for_logging=lambda *_, **__: None)


def never_compiled(function: Function) -> Function:
    """Dynamo starts no graph in this function or below it. Unlike ``torch.compiler.disable``, it adds no frame."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, run by a graph that Dynamo already has if one's guards pass, and otherwise as Python code."""
    return run(function)


def try_oldest_graphs_first() -> None:
    """Dynamo would begin with the latest, so a checkpoint might run a call again in another graph than at first."""
    _set_lru_cache(False)


@contextlib.contextmanager
def capture_settings(recompile_limit: int) -> Iterator[None]:
    """Dynamo's settings for autotp's own calls. A call that only logs or warns does not end a graph."""
    methods = ("debug", "info", "warning", "warning_once", "info_once")  # transformers adds the last two
    log_methods = {getattr(logging.Logger, name) for name in methods if hasattr(logging.Logger, name)}
    ignored = config.ignore_logging_functions | log_methods | {warnings.warn}
    with (
        _without_config_in_metrics(),
        config.patch(recompile_limit=recompile_limit, ignore_logging_functions=ignored, **_CAPTURE_SETTINGS),
    ):
        yield


def reads_data_attribute(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for ``tensor.data``."""
    return node.target is _get_data_attr


def registers_hook(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for ``register_hook`` on a tensor that the graph has computed.

    torch 2.11 makes it an autograd function of its own, whose forward is a view at no line of the user's.
    """
    if applies_custom_function(node):
        forward = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target))
        views = forward.graph.find_nodes(op="call_method", target="view_as")
        return any("_functorch" in (view.stack_trace or "").rpartition("File ")[2] for view in views)
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "register_hook"


def applies_custom_function(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph stands for a call of an ``autograd.Function``."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name() == "autograd_function_apply"


def traced_stack(error: Exception) -> list[traceback.FrameSummary]:
    """The frames that Dynamo was tracing when a capture failed, the outermost first."""
    return list(getattr(error, "real_stack", None) or ())


def traced_frames(node: fx.Node) -> list[tuple[str, int]]:
    """The files and line numbers that made a captured node, the outermost first. Backward's are its forward's."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(number)) for file, number in frames]


def traced_module(node: fx.Node) -> tuple[str | None, str] | None:
    """The path and the class name of the innermost module whose call made a captured node.

    The path starts at the module that was captured, and is ``None`` for a module that was reached in another way.
    """
    calls = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not calls:
        return None
    source, cls = list(calls.values())[-1]  # the source is an expression such as L['self'].blocks[0].mlp
    class_name = getattr(cls, "__name__", str(cls))
    ways_there = ("getattr", "_modules", "forward", "__self__")
    words = [word for word in re.findall(r"\w+", source) if word not in ways_there]
    if words[:2] not in (["L", "self"], ["L", "module"], ["L", "fn"]):
        return None, class_name
    return ".".join(words[2:]), class_name


def module_under_compile(module: nn.Module) -> nn.Module:
    """The module that was given to ``torch.compile``, or any other module itself."""
    return module._orig_mod if isinstance(module, OptimizedModule) else module
