"""Record a model's ATen ops as a graph, on tensors that have shapes and no values."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotp.core.errors import UsageError, first_line
from autotp.passes import torch_internals as internals
from autotp.passes.call import named, run_for_shapes
from autotp.passes.operations import Functional, written_by
from autotp.passes.rules import has_rule
from autotp.runtime.kernels import flex
from autotp.runtime.kernels.routing import route_kernels

from .example_inputs import Arguments, Inputs, as_arguments, guess_inputs
from .folding import Block, watch_blocks

aten = torch.ops.aten
_SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}


class Trace(internals.TorchDispatchMode):
    """One forward of a copy of the model.

    Where the code reads a value, it gets ``guess``. With no guess, the model runs on its real weights.
    The copy is on ``device``, so that it picks the kernels that it would pick there.
    """

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        guess: int | None,
        fold: bool,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.graph, self.backward_graph, self._guess, self._dtype = fx.Graph(), fx.Graph(), guess, dtype
        self._growing, self.copies = self.graph, dict[fx.Node, fx.Node]()
        self._device = device
        with internals.refusing_pointers():
            self._fake = internals.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holding the tensor keeps its id from being reused
        self._stand_ins: dict[int, Tensor] = {}
        twin = _copy_structure(model, self._stand_in, {})
        self.blocks = watch_blocks(twin, fold)
        self._parameters, raw = self._shadow_parameters(twin)
        self.weights = {self._node(parameter): name for name, parameter in self._parameters.items()}
        args, kwargs = internals.pytree.tree_map_only(Tensor, lambda x: self._stand_in(x).to(device), arguments)
        self.inputs = {self._node(x) for x in internals.pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        with self._recording():
            result = twin(*args, **kwargs)
        self._outputs = [x for x in internals.pytree.tree_leaves(result) if isinstance(x, Tensor)]
        self.graph.output([self._node(x) for x in self._outputs])
        self.read_raw = {node for node, name in self.weights.items() if id(raw[name]) in self._nodes}
        idle = {name for node, name in self.weights.items() if not node.users}
        self.skipped = {  # the parameters of blocks that were skipped, each with the one that stands for it
            f"{other}.{name}": f"{block.name}.{name}"
            for block in self.blocks
            for name, _ in twin.get_submodule(block.name).named_parameters()
            for other in block.twins
            if f"{other}.{name}" in idle and f"{block.name}.{name}" in self._parameters
        }
        self.unused = idle - self.skipped.keys()

    def block_of(self, node: fx.Node) -> Block | None:
        """The block whose forward or backward made this node, or a copy of it."""
        return next((block for block in self.blocks if node.meta.get("seq_nr", -1) in block.ops), None)

    def _shadow_parameters(self, twin: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Give attribute reads a tensor of their own, to tell them from reads that would get a bare shard."""
        raw: dict[str, Any] = dict(twin.named_parameters())
        with contextlib.nullcontext() if self._guess is None else self._fake:
            shadows = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in raw.values()}
        for module in twin.modules():
            vars(module).update(
                {name: shadows[id(p)] for name, p in internals.parameter_table(module).items() if p is not None}
            )
        return {name: shadows[id(p)] for name, p in raw.items()}, raw

    @functools.cached_property
    def backward(self) -> tuple[list[fx.Node], dict[str, fx.Node]]:
        """The loss and each weight's gradient. It fills ``backward_graph``, which begins with a copy of forward."""
        self._growing = self.backward_graph
        self.backward_graph.graph_copy(self.graph, self.copies)
        self._nodes = {key: (tensor, self.copies[node]) for key, (tensor, node) in self._nodes.items()}
        trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        losses = sorted((x for x in self._outputs if x.requires_grad), key=Tensor.dim)[:1]
        with self._recording():
            seeds = [torch.ones(loss.shape, dtype=loss.dtype, device=loss.device) for loss in losses]
            grads = torch.autograd.grad(losses, list(trained.values()), seeds, allow_unused=True) if losses else []
        nodes = {name: self._node(grad) for name, grad in zip(trained, grads, strict=False) if grad is not None}
        return [self._node(loss) for loss in losses], nodes

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        fake = contextlib.nullcontext() if self._guess is None else self._fake
        log = logging.getLogger(type(self._fake).__module__)  # it logs each failed guess with a traceback
        disabled, log.disabled = log.disabled, True
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
                torch.enable_grad(),
                torch.compiler.set_stance("force_eager"),  # or Dynamo would skip for good what the model compiles
                internals.flex_attention_replaced(flex.stand_in),
                fake,
                self,
            ):
                yield
        finally:
            log.disabled = disabled

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
            if self._guess is None:
                twin = tensor.detach().to(dtype, copy=True)
            else:
                with self._fake:
                    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=self._device)
            # Frozen weights are traced as trainable, so that the plan does not depend on what is frozen.
            trainable = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            self._stand_ins[id(tensor)] = nn.Parameter(twin) if trainable else twin
        return self._stand_ins[id(tensor)]

    def _node(self, tensor: Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            self._bind(tensor, self._growing.placeholder(f"input_{len(self._nodes)}"))
        return self._nodes[id(tensor)][1]

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        node.meta["val"] = tensor
        self._nodes[id(tensor)] = (tensor, node)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(self._is_new_wrapper, internals.pytree.tree_leaves((args, kwargs)))):
            return NotImplemented  # it turns the op into ops on plain tensors, which come back here
        if op.namespace == "aten" and not has_rule(op):
            with self:  # such a subclass runs below autograd, where composite ops are no longer taken apart
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        try:
            result = op(*args, **kwargs) if self._guess is None else run_for_shapes(op, args, kwargs)
        except internals.DataDependentOutputException:
            is_flag = op is not aten._local_scalar_dense.default or args[0].dtype == torch.bool
            return bool(self._guess) if is_flag else self._guess
        except internals.DynamicOutputShapeException:
            if op is not aten.nonzero.default:
                raise
            result = args[0].new_empty((args[0].numel(), args[0].ndim), dtype=torch.long)
        if op.namespace != "aten" and internals.schema_of(op).is_mutable and has_rule(op):
            self._record_writes(op, args, kwargs, result)
        elif isinstance(result, (Tensor, list, tuple)):
            node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), self._argument)
            node = self._growing.call_function(op, node_args, node_kwargs)
            node.meta.update(val=result, seq_nr=internals.current_node_number())
            if isinstance(result, Tensor):
                self._bind(result, node)
            if op is aten.copy_.default:
                self._write_back(node.all_input_nodes[0], node)
            for index, item in enumerate(() if isinstance(result, Tensor) else result):
                if isinstance(item, Tensor):
                    self._bind(item, self._growing.call_function(operator.getitem, (node, index)))
        return result

    def _is_new_wrapper(self, value: Any) -> bool:
        """A tensor subclass that forward has built around other tensors, as float8 training does."""
        return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and id(value) not in self._nodes

    def _record_writes(self, op: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        """A kernel that fills its arguments is recorded as the compiler will see it, returning them."""
        functional, arguments = Functional(op, written_by(op)), named(op, args, kwargs)
        results = [result, *(arguments[name] for name in functional.written if arguments[name] is not None)]
        keywords: Any = fx.node.map_aggregate(functional.keywords((), arguments), self._argument)
        node = self._growing.call_function(internals.auto_functionalized_v2, (op,), keywords)
        node.meta.update(val=results, seq_nr=internals.current_node_number())
        for index, item in enumerate(results):
            self._bind(item, self._growing.call_function(operator.getitem, (node, index)))

    def _write_back(self, view: fx.Node, written: fx.Node) -> None:
        """After ``x[i] = y``, later uses of ``x`` depend on ``y``."""
        while view.target in _SCATTERS and (base := view.all_input_nodes[0]).op != "placeholder":
            tensor = base.meta["val"]
            written = self._growing.call_function(_SCATTERS[view.target], (self._node(tensor), written, *view.args[1:]))
            written.meta.update(base.meta)
            self._bind(tensor, written)
            view = base

    def _argument(self, value: Any) -> Any:
        return self._node(value) if isinstance(value, Tensor) else value


def _copy_structure(module: nn.Module, stand_in: Callable[[Tensor], Tensor], made: dict[int, Any]) -> nn.Module:
    """A copy without hooks, so that neither what forward stores on a module nor what hooks do reaches the model."""

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return _copy_structure(value, stand_in, made)
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copied(item)) for key, item in value.items())
        if type(value) is list:
            return [copied(item) for item in value]
        return stand_in(value) if isinstance(value, Tensor) else value

    if id(module) not in made:
        twin = made[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(twin)[name] = OrderedDict() if internals.is_hook_table(name) else copied(value)
        if type(module).forward is not nn.Module.forward:
            vars(twin).pop("forward", None)  # one that was set on the instance would run the model, not the copy
        if hasattr(config := vars(module).get("config"), "to_dict"):
            vars(twin)["config"] = copy.copy(config)
    return made[id(module)]


def _device_to_run_on(model: nn.Module) -> torch.device:
    """A model on the host is moved to the GPU later if this process uses one, as Trainer and offload do."""
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    if device.type not in ("cpu", "meta"):
        return device
    uses_gpu = torch.cuda.is_available() if device.type == "meta" else torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu else torch.device("cpu")


def trace(
    model: nn.Module,
    example_inputs: Inputs | None,
    with_values: bool = True,
    fold: bool = True,
    sizes: tuple[int, int] = (2, 8),
    dtype: torch.dtype | None = None,
) -> Trace:
    """``sizes`` are the rows and tokens of guessed inputs."""
    candidates = list(guess_inputs(model, *sizes)) if example_inputs is None else [as_arguments(example_inputs)]
    has_values = with_values and not any(parameter.is_meta for parameter in model.parameters())
    # A kernel without a shape function cannot be traced for a GPU, and a model often has other code for the CPU.
    devices = dict.fromkeys([_device_to_run_on(model), torch.device("cpu")])
    attempts: list[tuple[int | None, torch.device]] = [(guess, device) for device in devices for guess in (0, 1)]
    if has_values:
        attempts.append((None, next(model.parameters()).device))
    route_kernels()
    errors = []
    for guess, device in attempts:
        for arguments, folds in itertools.product(candidates, dict.fromkeys((fold, False))):
            try:
                return Trace(model, arguments, guess, folds, dtype, device)
            except Exception as error:  # whatever the model's own code raises
                errors.append(error)
    name = type(model).__name__
    if example_inputs is None:
        problem = f"could not derive inputs for {name}. Pass example_inputs=, a tuple or a dict of its arguments"
        raise UsageError(f"{problem}. The first guess failed with: {first_line(errors[0])}") from errors[0]
    raise UsageError(f"{name} failed on example_inputs: {first_line(errors[-1])}") from errors[-1]
