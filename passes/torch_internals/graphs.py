"""Tracing: fake tensors, FX graphs, and the graphs of AOTAutograd."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._C import DisableTorchFunctionSubclass, _DisableAutocast
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.descriptors import (
    GradAOTOutput,
    InputMutationAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
)
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims.rng_prims import run_with_rng_state
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as with_real_tensors
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, make_fx
from torch.fx.graph import _BoxedCodeGen
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .versions import require

require(functorch_config, "backward_pass_autocast donated_buffer fake_tensor_allow_unsafe_data_ptr_access")
require(OpOverload, "has_kernel_for_dispatch_key")
require(OpOverloadPacket, "overloads")
rename_node = fx.Node._rename


def retrace(
    function: Callable[..., Any], inputs: Sequence[Any], decompositions: Mapping[Any, Callable[..., Any]] | None
) -> fx.GraphModule:
    """Trace ``function`` on the fake values of an existing graph, whose casts and gradients are already explicit."""
    fake_mode = detect_fake_mode(inputs) or contextlib.nullcontext()
    with fake_mode, torch.no_grad(), _DisableAutocast(), enable_python_dispatcher():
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


def take_sizes_from_forward(graph: fx.Graph) -> None:
    """A trace reads a size that it knows off any tensor that has it, even a gradient that forward does not have."""
    inputs = graph.find_nodes(op="placeholder")
    sizes = [node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt)]
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {node.meta["val"].node.expr: fx.Proxy(node, tracer) for node in sizes}
    for query in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        source, size = query.all_input_nodes[0], query.meta["val"]
        is_of_gradient = source.op == "placeholder" and "tangents" in source.name
        if not is_of_gradient or query.meta.get("partitioner_tag") == "is_backward":
            continue
        before = query.prev
        with graph.inserting_before(query):
            query.replace_all_uses_with(evaluate_expression(size.node.expr, symbols).node)
        while (before := before.next) is not query:
            args = fx.node.map_arg(before.args, lambda node: node.meta["val"])
            before.meta.update(query.meta, val=before.target(*args))


def user_inputs(module: fx.GraphModule) -> dict[int, fx.Node]:
    """The inputs of one of AOTAutograd's graphs that the captured code takes, by their position there."""
    described = ((node.meta.get("desc"), node) for node in module.graph.find_nodes(op="placeholder"))
    return {role.idx: node for role, node in described if isinstance(role, PlainAOTInput)}


def user_outputs(module: fx.GraphModule) -> dict[int, fx.Node]:
    """The outputs of one of AOTAutograd's graphs that the captured code returns, by their position there."""
    output = module.graph.output_node()
    described = zip(output.meta["desc"], pytree.tree_leaves(output.args), strict=True)
    return {
        role.idx: node for role, node in described if isinstance(role, PlainAOTOutput) and isinstance(node, fx.Node)
    }


def input_gradients(module: fx.GraphModule) -> dict[int, fx.Node]:
    """The outputs of a joint graph that are gradients of the captured code's inputs, by the input's position."""
    output = module.graph.output_node()
    gradients = {}
    for role, node in zip(output.meta["desc"], pytree.tree_leaves(output.args), strict=True):
        if isinstance(role, GradAOTOutput) and isinstance(role.grad_of, PlainAOTInput) and isinstance(node, fx.Node):
            gradients[role.grad_of.idx] = node
    return gradients


def writes_to_inputs(module: fx.GraphModule) -> bool:
    """Whether the code behind one of AOTAutograd's graphs changes an input, such as a buffer."""
    return any(isinstance(role, InputMutationAOTOutput) for role in module.graph.output_node().meta["desc"])


def memory_budget(share: float) -> Any:
    """Have the partitioner keep at most this share of what it would keep by itself."""
    return functorch_config.patch(activation_memory_budget=share)


def boxed(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function that empties the list of its inputs, so each is freed after its last use."""
    module.graph.set_codegen(_BoxedCodeGen())
    module.recompile()

    def run(inputs: list[Any]) -> Any:
        return module.forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def on_plain_tensors(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A boxed function whose ops no subclass sees. Autograd gives a backward the parameters themselves."""

    def run(inputs: list[Any]) -> Any:
        with DisableTorchFunctionSubclass():
            return compiled(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


@contextlib.contextmanager
def new_nodes() -> Iterator[list[fx.Node]]:
    """While tracing. Afterwards, the list holds the nodes that were added."""
    mode = get_proxy_mode()
    made: list[fx.Node] = []
    assert mode is not None
    nodes = mode.tracer.graph.nodes
    before = len(nodes)
    yield made
    made += itertools.islice(reversed(nodes), len(nodes) - before)


def evaluate_expression(expression: Any, symbols: dict[Any, Any]) -> Any:
    return symbols[expression] if expression in symbols else sympy_interp(PythonReferenceAnalysis, symbols, expression)


def is_tracing() -> bool:
    return get_proxy_mode() is not None


def untraced() -> Any:
    """While tracing: ops inside this give their results' shapes, and do not enter the graph."""
    return disable_proxy_modes_tracing()


def refusing_pointers() -> Any:
    """Fake modes made inside refuse ``data_ptr``. A kernel that was launched on null pointers would end the process."""
    return functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)


def autograd_settings() -> Any:
    """Backward as in plain PyTorch: outside autocast, and able to run twice."""
    return functorch_config.patch(backward_pass_autocast="off", donated_buffer=False)


def donate_no_buffers() -> None:
    """While forward is compiled. Left unsaid, AOTAutograd assumes that some are, and refuses ``retain_graph``."""
    metadata: Any = TracingContext.get().fw_metadata
    metadata.bw_donated_idxs = []


def overloads_of(op: Any) -> list[OpOverload]:
    """What a graph may hold for an overload, a packet of them or a ``custom_op``. Empty for anything else."""
    if isinstance(op, CustomOpDef):
        return [op._opoverload]
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def is_composite(op: OpOverload) -> bool:
    """Whether torch replaces the op by the ops that it calls, so that no graph holds it."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def tensors_in(value: Any) -> list[Tensor]:
    """Those in nested tuples, lists, dicts and model outputs."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
