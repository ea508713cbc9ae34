"""From a graph that Dynamo captured to the function that one rank runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autotp.core.places import traced_line
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.call import name_of
from autotp.passes.choices import agree_on_choices
from autotp.passes.context import graphs as striped_graphs
from autotp.passes.context.ops import BOUNDARIES, OVER_CP, UNSTRIPE, as_collective
from autotp.passes.context.propagate import Striping
from autotp.passes.float8 import kernels as float8_kernels
from autotp.passes.float8.merging import merge_peaks_of_weights
from autotp.passes.overlap import chunked, collectives
from autotp.passes.overlap.chunking import mark_for_async_tp, pipeline, reduce_in_place
from autotp.passes.overlap.narrow_products import merge_narrow_products
from autotp.passes.overlap.reordering import overlap
from autotp.passes.placement import Placement, place
from autotp.passes.propagate import Propagation
from autotp.passes.recompute import divide_keeping
from autotp.passes.rules.attention_rules import ATTENTION
from autotp.passes.tensor_parallel import lower
from autotp.passes.views import simplify_views
from autotp.passes.walk import label_of, value_of
from autotp.passes.zero import save_only_weights
from autotp.runtime import slow_paths
from autotp.runtime.async_tp import token_group, uses_async_tp
from autotp.runtime.context import Context
from autotp.runtime.tensors.distributions import Pieces
from autotp.runtime.tensors.split_tensor import SplitTensor, wrap
from autotp.zero.lending import is_lending_node
from autotp.zero.loss_scale.attached_losses import attaches_loss

from .accumulating import AccumulatingProducts
from .float8 import Float8Products
from .graph_breaks import NotCapturable
from .weight_half import DeferredProducts

Compiled = Callable[..., Any]
_CANNOT_RECOMPUTE = (
    "recompute= leaves out a block that writes to a buffer or an input. Use torch.utils.checkpoint for that block"
)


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
    module: fx.GraphModule,
    inputs: Sequence[Any],
    context: Context,
    *,
    inductor: bool,
    split_outputs: bool = True,
    fuses: bool = False,
) -> Compiled:
    """Compile a graph of whole tensors for this rank.

    With ``split_outputs``, an output that is computed in pieces is returned as a ``SplitTensor``. Only a graph that
    ``fuses``, and so is more than a lone layer, gets float8 products: alone, their casts would cost what they save.
    """
    _require_pure_pieces(module, inputs)
    if context.mesh.size > 1 or context.coordinator:
        _require_no_data_writes(module)
    compiler = _Compiler(context, device_of(inputs), inductor, fuses)
    try:
        return compiler.run(module, inputs, stop_at_split_outputs=split_outputs)
    except _Found as found:
        placements: Mapping[int, Placement] = found.value
    # AOTAutograd fixes output shapes before the pass runs, so the pieces must be asked for in its input.
    _return_pieces(module, placements, context)
    compiled = compiler.run(module, inputs, stop_at_split_outputs=False)

    def run(*args: Any) -> list[Any]:
        results = list(compiled(*args))
        for index, placement in placements.items():
            results[index] = wrap(results[index], Pieces(placement), context)
        return results

    return run


def _return_pieces(module: fx.GraphModule, placements: Mapping[int, Placement], context: Context) -> None:
    """Have the graph return this rank's piece of the outputs with these positions."""
    output = module.graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(output):
        for index, placement in placements.items():
            values[index] = module.graph.call_function(SHARD, (values[index], encode(placement, context.tp_group)))
    output.args = (tuple(values),)
    module.recompile()


def _require_pure_pieces(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Refuse a graph unless it gets split tensors only as pieces, and only reads them."""
    if any(isinstance(value, SplitTensor) for value in inputs):
        raise NotCapturable(
            "a split tensor reaches it inside another object", "Pass the tensor as an argument, or inside a tuple"
        )
    nodes = _nodes_of(module)
    behind_data = {_memory_of(node.args[0]) for node in nodes if internals.reads_data_attribute(node)}
    for node in [node for node in nodes if node.target in (UNSHARD, UNSTRIPE)]:
        is_written = internals.version_of(node.meta["example_value"]) > 0
        hides_writes = _memory_of(node) in behind_data  # ``.data``, also of a view, has a version of its own
        if is_written or hides_writes:  # the write would land in a temporary, not in the piece
            raise NotCapturable(
                "it writes to a split weight or input",
                "Compute a new tensor instead, or move the write out of forward",
                traced_line([node, *node.users]),
            )


def _nodes_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for child in module.modules() if isinstance(child, fx.GraphModule) for node in child.graph.nodes]


def _memory_of(node: Any) -> object:
    """What a node of Dynamo's graph shares with its views. Without a storage, that is the node itself."""
    value = node.meta.get("example_value")
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else node


def _require_no_data_writes(module: fx.GraphModule) -> None:
    """Refuse a graph that assigns to ``.data``, or writes through it to an input. Autograd would not see either."""
    inputs = module.graph.find_nodes(op="placeholder")
    trained = {_memory_of(node) for node in inputs if getattr(node.meta.get("example_value"), "requires_grad", False)}
    for node in _nodes_of(module):
        reads_data = internals.reads_data_attribute(node) and _memory_of(node.args[0]) in trained
        writes_weight = reads_data and internals.version_of(node.meta["example_value"]) > 0
        if writes_weight or node.target in (Tensor.set_, "set_"):
            raise NotCapturable(
                "it writes to a tensor's .data", "Compute a new tensor instead, or use copy_", traced_line([node])
            )


class _Compiler:
    """Runs AOTAutograd with autotp's passes, and then Inductor if that is wanted."""

    def __init__(self, context: Context, device: torch.device, inductor: bool, fuses: bool) -> None:
        self.context = context
        self.uses_float8 = fuses and context.options.precision.float8 is not None
        self.group = token_group(context, device)
        self.async_tp = uses_async_tp(context, device)
        self.inductor = self._start_inductor(device) if inductor else None

    def _start_inductor(self, device: torch.device) -> internals.Inductor:
        if device.type != "cpu":
            internals.start_compile_workers()
        for op in chunked.COLLECTIVES:
            internals.lower_as_collective(op)
        options = {
            "fallback_random": self.context.options.exact_rng,
            "reorder_for_peak_memory": False,  # it would undo the overlap
            "triton.cudagraphs": False,  # blocks share a graph, and each would overwrite what the last one saved
        }
        if self.async_tp:  # each rank pads by its own timings, and a padded product would be fused on some ranks only
            options["shape_padding"] = False
        return internals.Inductor(options)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], stop_at_split_outputs: bool) -> Compiled:
        """Compile, or with ``stop_at_split_outputs`` raise ``_Found`` if an output would have to be gathered."""
        weights = _lent_weights(module, inputs)
        float8 = Float8Products(self.context.options.precision, _slot_positions(module), device_of(inputs))
        defers = self.context.pipeline and self.context.pipeline.schedule == "zero-bubble"
        accumulating = (DeferredProducts if defers else AccumulatingProducts)(self.context.coordinator, weights)
        is_scaled = self.context.options.precision.dtype == torch.float16
        may_attach_loss = (is_scaled or self.context.pipeline) and any(
            map(internals.applies_custom_function, _nodes_of(module))
        )
        if is_scaled and any(map(internals.registers_hook, _nodes_of(module))):
            raise NotCapturable("a hook on a tensor would see float16's loss scale", "Remove it, or use bfloat16")

        def partition(joint: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
            if may_attach_loss and attaches_loss(joint):
                raise NotCapturable(
                    "an autograd function attaches a loss in backward, which float16 and pp must scale",
                    "Return that loss from forward, or use bfloat16",
                )
            if self.uses_float8:
                float8.rewrite(joint)
            joint = self._lower(self._stripe(joint, weights), stop_at_split_outputs)
            accumulating.mark(joint)
            released = {index for index, value in enumerate(inputs) if getattr(value, "_autotp_released", False)}
            released_nodes = [node for index, node in internals.user_inputs(joint).items() if index in released]
            save_only_weights(joint.graph, released_nodes)
            divide = self.inductor.partition if self.inductor else internals.min_cut_rematerialization_partition
            share = self.context.options.kept_share
            if share < 1 and internals.writes_to_inputs(joint):  # backward would start from the new values
                self.context.slow_paths.warn_once("recompute", _CANNOT_RECOMPUTE)
                share = 1
            return divide_keeping(share, self.context.blocks, joint, lambda x: divide(x, joint_inputs, **kwargs))

        def inference(graph: fx.GraphModule, example: Sequence[Any]) -> Compiled:
            if self.uses_float8:
                float8.rewrite(graph)
            return self._generate(self._lower(self._stripe(graph, ()), stop_at_split_outputs), example, "inference")

        with internals.autograd_settings():
            compiled = internals.aot_autograd(
                partition_fn=partition,
                fw_compiler=functools.partial(self._generate, stage="forward"),
                bw_compiler=functools.partial(self._generate, stage="backward", accumulating=accumulating),
                inference_compiler=inference,
                keep_inference_input_mutations=not torch.is_grad_enabled(),  # Inductor then writes a cache in place
            )(module, inputs)
        return float8.reporting(accumulating.around_forward(compiled), inputs, self.context)

    def _stripe(self, module: fx.GraphModule, weights: Collection[int]) -> fx.GraphModule:
        """Rewrite a graph of all tokens into that of this rank's stripe. ``weights`` are positions of inputs."""
        if not any(node.target in BOUNDARIES for node in module.graph.nodes):
            return module
        module.graph.eliminate_dead_code()
        gradients = [node for index, node in internals.input_gradients(module).items() if index in weights]
        striping = Striping(module.graph, self.context.cp_settings(), gradients)
        for node in striping.ops.operands:
            if name_of(node) in ATTENTION and node not in striping.strategies and striping.meets_stripe(node):
                self.context.slow_paths.warn_of_gather(label_of(node), slow_paths.ATTENDS_TO_ALL, node)
        return striped_graphs.lower(module, striping, self.context.cp_group)

    def _lower(self, module: fx.GraphModule, stop_at_split_outputs: bool) -> fx.GraphModule:
        """Rewrite a graph of whole tensors into the graph that this rank runs."""
        module.graph.eliminate_dead_code()
        propagation = Propagation(module.graph, self.context.settings)
        if not self.context.on_own_experts and agree_on_choices(module, propagation, self.context.tp_group):
            propagation = Propagation(module.graph, self.context.settings)
        split_outputs = _split_outputs(module, propagation) if stop_at_split_outputs else {}
        if split_outputs:
            raise _Found(split_outputs)
        for node, has_rule in propagation.gathering_nodes().items():
            why = slow_paths.NEEDS_WHOLE if has_rule else slow_paths.NO_RULE
            self.context.slow_paths.warn_of_gather(label_of(node), why, node)
        decompositions = self.inductor.decompositions() if self.inductor else {}
        lowered = lower(
            module, propagation, self.group, {**decompositions, **float8_kernels.KERNELS, OVER_CP: as_collective}
        )
        if self.async_tp:
            mark_for_async_tp(lowered.graph, self.group.size)
        return lowered

    def _generate(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        stage: str,
        accumulating: AccumulatingProducts | None = None,
    ) -> Compiled:
        """Schedule the collectives of a lowered forward, backward or inference graph, and make it callable."""
        if stage == "forward":
            internals.donate_no_buffers()
        collectives.merge_waits(module.graph)
        if self.inductor:
            merge_narrow_products(module)
        if stage == "backward":
            collectives.drop_unused(module)
        if self.uses_float8:
            merge_peaks_of_weights(module)
        if accumulating:
            accumulating.rewrite(module)
        if stage == "backward":
            collectives.merge_small(module)
            pipeline(module, self.context.options.chunks or 1)  # weight gradients hide a whole all-reduce
            overlap(module)
        else:
            pipeline(module, self.context.options.chunks)
            if stage == "forward" and self.context.mesh["cp"].size > 1:  # queries travel while keys are computed
                overlap(module)
        if self.inductor:
            _name_kernels(module)
            with internals.only_compilation():
                compiled = self.inductor.compile(module, inputs, stage)
        else:
            simplify_views(module)
            reduce_in_place(module)
            compiled = internals.boxed(module)
        return internals.on_plain_tensors(accumulating.around_backward(compiled) if accumulating else compiled)


def _slot_positions(module: fx.GraphModule) -> list[int]:
    """The positions of the inputs that are ZeRO's compute copies in every call, since they are read from its slots."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if "autotp_weights_slots" in node.name]


def _lent_weights(module: fx.GraphModule, inputs: Sequence[Any]) -> set[int]:
    """Those of them whose gradients go to ZeRO."""
    return {index for index in _slot_positions(module) if is_lending_node(getattr(inputs[index], "grad_fn", None))}


def _split_outputs(module: fx.GraphModule, propagation: Propagation) -> dict[int, Placement]:
    """The outputs that are computed in pieces and can leave as such, by position."""
    found = {}
    for index, output in internals.user_outputs(module).items():
        placement = propagation.placement(value_of(output))
        if placement.cut and isinstance(placement.cut.inner, int):  # not a cut that depends on a symbolic size
            found[index] = place(placement.cut, placement.dim)
    return found


def _name_kernels(module: fx.GraphModule) -> None:
    """Give Inductor the ops after which it names its kernels in profiles. Lowering has forgotten AOTAutograd's."""
    for node in module.graph.nodes:
        if isinstance(node.target, internals.OpOverload):
            node.meta.setdefault("original_aten", node.target)


def wants_inductor(context: Context, inputs: Sequence[Any]) -> bool:
    """Whether to generate code: as the user said, or else wherever that is possible."""
    if context.options.inductor is not None:
        return context.options.inductor
    return internals.inductor_can_run(device_of(inputs))


def device_of(values: Sequence[Any]) -> torch.device:
    """The first device other than the CPU that one of these values is on, or else the CPU."""
    devices = [value.device for value in values if isinstance(value, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
