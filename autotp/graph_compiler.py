"""From a graph that Dynamo captured to the function that one rank runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from . import cpu_attention
from .context import Context
from .passes import collectives
from .passes import torch_internals as internals
from .passes.boundary import SHARD, UNSHARD, encode
from .passes.overlap import overlap
from .passes.placement import Placement, place
from .passes.propagate import Propagation, value_of
from .passes.tensor_parallel import lower
from .passes.zero import save_only_weights
from .split_tensor import SplitTensor, wrap

Compiled = Callable[..., Any]


class NotCapturable(Exception):
    """The graph would not mean what the code means."""


@dataclass
class _Found(Exception):
    """Stops AOTAutograd once its graph has shown what the caller wanted to know."""

    value: Any = field(repr=False)


def inspect_aten_graph(module: fx.GraphModule, inputs: Sequence[Any], look: Callable[[fx.GraphModule], Any]) -> Any:
    """What ``look`` makes of the forward graph in ATen ops."""

    def stop(graph: fx.GraphModule, *_: Any, **__: Any) -> Any:
        raise _Found(look(graph))

    try:
        with torch.no_grad():
            internals.aot_autograd(fw_compiler=stop, partition_fn=stop)(module, inputs)
    except _Found as found:
        return found.value
    raise AssertionError("AOTAutograd compiles every graph")


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], context: Context, *, inductor: bool, split_outputs: bool = True
) -> Compiled:
    """With ``split_outputs``, an output that is computed in pieces is returned as a ``SplitTensor``."""
    _require_pure_pieces(module, inputs)
    compiler = _Compiler(context, inductor)
    try:
        return compiler.run(module, inputs, split_outputs)
    except _Found as found:
        placements: Mapping[int, Placement] = found.value
    # AOTAutograd fixes output shapes before the pass runs, so the pieces must be asked for in its input.
    output = module.graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(output):
        for index, placement in placements.items():
            values[index] = module.graph.call_function(SHARD, (values[index], encode(placement, context.ranks.tp)))
    output.args = (tuple(values),)
    module.recompile()
    compiled = compiler.run(module, inputs, False)

    def run(*args: Any) -> list[Any]:
        results = compiled(*args)
        return [wrap(x, placements[k], context) if k in placements else x for k, x in enumerate(results)]

    return run


def _require_pure_pieces(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    if any(isinstance(value, SplitTensor) for value in inputs):
        raise NotCapturable("a split tensor reaches it inside another object")
    for graph in (child.graph for child in module.modules() if isinstance(child, fx.GraphModule)):
        for node in graph.find_nodes(op="call_function", target=UNSHARD):
            written = node.meta["example_value"]._version or any(_takes_data(user) for user in node.users)
            if written:  # the write would land in a temporary, not in the piece
                raise NotCapturable("it writes to a split weight or input")


def _takes_data(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "_get_data_attr"  # ``.data`` hides writes from the version


class _Compiler:
    def __init__(self, context: Context, inductor: bool) -> None:
        self.context = context
        options = {"fallback_random": context.exact_rng, "reorder_for_peak_memory": False}  # it would undo the overlap
        self.inductor = internals.Inductor(options) if inductor else None

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], watch: bool) -> Compiled:
        """With ``watch``, raises ``_Found`` if an output would have to be gathered."""

        def partition(joint: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
            split = self.inductor.partition if self.inductor else internals.min_cut_rematerialization_partition
            joint = self._lower(joint, watch)
            released = [k for k, value in enumerate(inputs) if getattr(value, "_autotp_released", False)]
            save_only_weights(joint.graph, [node for k, node in internals.user_inputs(joint).items() if k in released])
            return split(joint, joint_inputs, **kwargs)

        def inference(graph: fx.GraphModule, example: Sequence[Any]) -> Compiled:
            return self._generate(self._lower(graph, watch), example, "inference")

        with internals.autograd_settings():
            return internals.aot_autograd(
                partition_fn=partition,
                fw_compiler=functools.partial(self._generate, stage="forward"),
                bw_compiler=functools.partial(self._generate, stage="backward"),
                inference_compiler=inference,
            )(module, inputs)

    def _lower(self, module: fx.GraphModule, watch: bool) -> fx.GraphModule:
        module.graph.eliminate_dead_code()
        propagation = Propagation(module.graph, self.context.settings)
        outputs = internals.user_outputs(module) if watch else {}
        placements = {k: propagation.placement(value_of(x)) for k, x in outputs.items()}
        split = {k: place(p.cut, p.dim) for k, p in placements.items() if p.cut and isinstance(p.cut.inner, int)}
        if split:
            raise _Found(split)
        self.context.warn_of_gathers(propagation.gathering_ops())
        decompositions = {**(self.inductor.decompositions() if self.inductor else {}), **cpu_attention.replacements()}
        return lower(module, propagation, self.context.ranks.tp, decompositions)

    def _generate(self, module: fx.GraphModule, inputs: Sequence[Any], stage: str) -> Compiled:
        if stage == "backward":
            collectives.merge_small(module)
            overlap(module)
        else:
            collectives.pipeline(module)
        if self.inductor:
            return self.inductor.compile(module, inputs, stage)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default  # a kernel's strides can differ from the traced ones
        return internals.boxed(module)


def wants_inductor(context: Context, inputs: Sequence[Any]) -> bool:
    if context.inductor is not None:
        return context.inductor
    return internals.inductor_can_run(device_of(inputs))


def device_of(values: Sequence[Any]) -> torch.device:
    devices = [value.device for value in values if isinstance(value, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
