"""Every import from a private part of torch, so that a new torch release touches one file."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
import torch.distributed as dist
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._prims.rng_prims import run_with_rng_state
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, return_and_correct_aliasing
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "BackendCompilerFailed",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "aot_autograd",
    "min_cut_rematerialization_partition",
    "pytree",
    "return_and_correct_aliasing",
    "run_with_rng_state",
]

Mode = TypeVar("Mode")
Class = TypeVar("Class", bound=type[torch.Tensor])
# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
named_range = torch._C._profiler._RecordFunctionFast  # unlike record_function, it is free until a profiler runs
flatten, unflatten = torch._utils._flatten_dense_tensors, torch._utils._unflatten_dense_tensors
CAPTURE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)


def retrace(
    function: Callable[..., Any], inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]] | None
) -> fx.GraphModule:
    """Trace ``function`` on the fake values of an existing graph, whose casts and gradients are already explicit."""
    fake_mode = detect_fake_mode(inputs) or contextlib.nullcontext()
    with fake_mode, torch.no_grad(), torch._C._DisableAutocast(), enable_python_dispatcher():
        return make_fx(lambda *args: function(*args), decompositions)(*inputs)


def add_traced(function: Callable[..., Any], inputs: Sequence[fx.Node], like: fx.Node) -> Any:
    """Add the ops of ``function`` at the graph's insertion point, with the tags of ``like``. Returns their results."""
    traced = retrace(function, [node.meta["val"] for node in inputs], None).graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.nodes:
        if node.op == "call_function":
            copies[node] = like.graph.node_copy(node, copies.__getitem__)
            copies[node].meta = like.meta | node.meta
    return fx.node.map_arg(traced.output_node().args[0], copies.__getitem__)


def user_inputs(module: fx.GraphModule) -> dict[int, fx.Node]:
    """The inputs of one of AOTAutograd's graphs that the captured code takes, by their position there."""
    described = ((node.meta.get("desc"), node) for node in module.graph.find_nodes(op="placeholder"))
    return {d.idx: node for d, node in described if isinstance(d, PlainAOTInput)}


def user_outputs(module: fx.GraphModule) -> dict[int, fx.Node]:
    """The outputs of one of AOTAutograd's graphs that the captured code returns, by their position there."""
    output = module.graph.output_node()
    described = zip(output.meta["desc"], pytree.tree_leaves(output.args), strict=True)
    return {d.idx: node for d, node in described if isinstance(d, PlainAOTOutput) and isinstance(node, fx.Node)}


def boxed(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function that empties the list of its inputs, so each is freed after its last use."""
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()

    def run(inputs: list[Any]) -> Any:
        return module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


@contextlib.contextmanager
def new_nodes() -> Iterator[list[fx.Node]]:
    """While tracing. Afterwards, the list holds the nodes that were added."""
    mode, made = get_proxy_mode(), list[fx.Node]()
    assert mode is not None
    nodes = mode.tracer.graph.nodes
    before = len(nodes)
    yield made
    made += itertools.islice(reversed(nodes), len(nodes) - before)


def evaluate_expression(expression: Any, symbols: dict[Any, Any]) -> Any:
    return symbols[expression] if expression in symbols else sympy_interp(PythonReferenceAnalysis, symbols, expression)


def recomputing() -> bool:
    """Whether backward is running forward code again. Hooks also run during backward, but with gradients off."""
    return torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled()


def current_backward() -> int:
    """A number for the backward pass that is running."""
    return torch._C._current_graph_task_id()


def in_module_hook() -> bool:
    """Whether the innermost module call on the stack is running one of its hooks, and not its forward."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_filename == torch.nn.modules.module.__file__:
            return "hook(" in linecache.getline(frame.f_code.co_filename, line)
    return False


def leave_function_mode(cls: type[Mode]) -> Mode | None:
    """Leave the innermost function mode, if it is of this class. The caller enters it again."""
    mode = torch.overrides._get_current_function_mode()
    return torch.overrides._pop_mode() if isinstance(mode, cls) else None


def under_dispatch_mode() -> bool:
    """Dynamo does not compile while a mode such as ``FlopCounterMode`` is watching ops."""
    return _get_current_dispatch_mode() is not None


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The sequence number of the next autograd node that this thread makes."""
    return torch.autograd._get_sequence_nr()


def current_node_number() -> int:
    """Under a dispatch mode: that of the autograd node for the op being run, in forward and in backward alike."""
    node = torch._C._current_autograd_node()
    return next_node_number() - 1 if node is None else node._sequence_nr()


def saved_tensor_hooks() -> tuple[Any, Any]:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)


def allow_foreach(cls: Class) -> Class:
    """Let optimizers choose their many-tensor kernels for parameters of this class."""
    _foreach_supported_types.append(cls)
    return cls


def wrapper_tensor(cls: type, shape: Sequence[int], strides: Sequence[int], offset: int, like: torch.Tensor) -> Any:
    """A tensor of class ``cls`` that has a shape and no elements."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=like.dtype, device=like.device)


@torch.compiler.assume_constant_result
def tracing_one_graph() -> bool:
    """While Dynamo traces: whether the caller forbade graph breaks."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


def _without_config_in_metrics() -> contextlib.AbstractContextManager[Any]:
    """torch 2.11 writes its settings as JSON after each capture, and logs a traceback if one holds functions."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    return mock.patch.object(torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None)


@contextlib.contextmanager
def capture_settings(recompile_limit: int) -> Iterator[None]:
    """Dynamo's settings for autotp's own calls."""
    config = torch._dynamo.config
    logs = {getattr(logging.Logger, name, None) for name in ("debug", "info", "warning", "warning_once", "info_once")}
    with (
        _without_config_in_metrics(),
        config.patch(
            recompile_limit=recompile_limit,
            ignore_logging_functions=config.ignore_logging_functions | (logs - {None}) | {warnings.warn},
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
            skip_tensor_guards_with_matching_dict_tags=False,  # or a weight that is unfrozen would get no gradient
            use_recursive_dict_tags_for_guards=False,
            skip_nnmodule_hook_guards=False,  # or a hook added after compilation would not run
        ),
    ):
        yield


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that Dynamo already has for ``function``, if one's guards pass, and otherwise its Python code."""
    return torch._dynamo.run(function)


def autograd_settings() -> Any:
    """Backward as in plain PyTorch: outside autocast, and able to run twice."""
    return torch._functorch.config.patch(backward_pass_autocast="off", donated_buffer=False)


def inductor_can_run(device: torch.device) -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch.utils._triton import has_triton

    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return device.type == "cpu" or has_triton()


class Inductor:
    """Inductor's stages, which ``compile_fx`` would run in one go, so that the passes can come first."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        from torch._inductor import compile_fx

        self._stages, self._options = compile_fx, dict(options)

    @contextlib.contextmanager
    def _settings(self, inputs: Any = None) -> Iterator[None]:
        from torch._inductor import config
        from torch._inductor.virtualized import V

        with config.patch(self._options), V.set_fake_mode(detect_fake_mode(inputs)):
            yield

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        with self._settings():
            return self._stages.select_decomp_table()

    def partition(self, joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        with self._settings(inputs):
            return self._stages.partition_fn(joint, inputs, **kwargs)

    def compile(self, module: fx.GraphModule, inputs: Sequence[Any], stage: str) -> Any:
        with self._settings(inputs):
            if stage == "inference":
                module = self._stages._recursive_joint_graph_passes(module)
            output = module.graph.output_node()
            values: Any = output.args[0]
            # Outputs keep their traced strides, which the next graph was traced with.
            output.meta["user_visible_output_idxs"] = [k for k, x in enumerate(values) if isinstance(x, fx.Node)]
            return self._stages.compile_fx_inner(
                module, inputs, is_backward=stage == "backward", is_inference=stage == "inference"
            )


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def join_fake_group(size: int) -> None:
    """As rank 0. A gather repeats this rank's part, and an all-reduce changes nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
