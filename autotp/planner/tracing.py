"""Record a model's ATen ops as a graph, on tensors that have shapes and no values."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotp.core.errors import UsageError, first_line
from autotp.core.model_copy import copy_structure
from autotp.core.places import short_place
from autotp.ops.kernels import flex
from autotp.ops.kernels.routing import route_kernels
from autotp.passes import torch_internals as internals

from .example_inputs import Arguments, CannotGuessInputs, Inputs, as_arguments, guess_inputs
from .folding import Block, watch_blocks
from .recording import Endless, Recorder, is_list_of_sizes

Watcher = Callable[[nn.Module, Recorder], None]
_MOST_ENDLESS_TRIES = 3


def trace(
    model: nn.Module,
    example_inputs: Inputs | None,
    with_values: bool = True,
    fold: bool = True,
    sizes: tuple[int, int] = (2, 8),
    dtype: torch.dtype | None = None,
    watch: Watcher | None = None,
) -> Trace:
    """Trace a model, trying one way after another until its code runs through.

    ``sizes`` are the rows and tokens of guessed inputs. ``with_values`` allows a last try on the real weights.
    ``watch`` gets the copy of the model that each try runs, and its recorder.
    """
    candidates = list(guess_inputs(model, *sizes)) if example_inputs is None else [as_arguments(example_inputs)]
    foldings = (True, False) if fold else (False,)
    route_kernels(model)
    errors = []
    for (guess, device), arguments, folds in itertools.product(_attempts(model, with_values), candidates, foldings):
        try:
            return Trace(model, arguments, guess, folds, dtype, device, watch)
        except Exception as error:  # whatever the model's own code raises
            errors.append(error)
        except Endless:
            errors.append(TimeoutError("its code loops over values that planning can only guess"))
            if sum(isinstance(error, TimeoutError) for error in errors) == _MOST_ENDLESS_TRIES:
                break
    name = type(model).__name__
    if example_inputs is None:
        problem = f"could not derive inputs for {name}. Pass example_inputs=, a tuple or a dict of its arguments"
        raise CannotGuessInputs(f"{problem}. The first guess failed with: {first_line(errors[0])}") from errors[0]
    raise UsageError(f"{name} failed on example_inputs: {first_line(errors[-1])}") from errors[-1]


def _attempts(model: nn.Module, with_values: bool) -> list[tuple[int | None, torch.device]]:
    """The guesses and devices to try, in order."""
    # A kernel without a shape function cannot be traced for a GPU, and a model often has other code for the CPU.
    devices = dict.fromkeys([_device_to_run_on(model), torch.device("cpu")])
    attempts: list[tuple[int | None, torch.device]] = []
    for device in devices:
        attempts += [(0, device), (1, device)]
    if with_values and not any(parameter.is_meta for parameter in model.parameters()):
        attempts.append((None, next(model.parameters()).device))
    return attempts


def _device_to_run_on(model: nn.Module) -> torch.device:
    """Where the model will compute.

    A model on the host is moved to the GPU later if this process uses one, as Trainer and offload do.
    """
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    if device.type not in ("cpu", "meta"):
        return device
    uses_gpu = torch.cuda.is_available() if device.type == "meta" else torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if uses_gpu else torch.device("cpu")


class Trace:
    """One forward of a copy of the model, as a graph.

    Where the code reads a value, it gets ``guess``. With no guess, the model runs on its real weights.
    The copy is on ``device``, so that it picks the kernels that it would pick there.
    """

    graph: fx.Graph  # each op's node has a phrase such as "blocks.0.mlp (model.py:12)" as ``meta["place"]``
    weights: dict[fx.Node, str]  # the graph's inputs that are parameters, with their names
    inputs: set[fx.Node]  # those that are forward's arguments
    read_raw: set[fx.Node]  # the weights that forward also reads other than as attributes
    blocks: list[Block]
    skipped: dict[str, str]  # the parameters of blocks that were skipped, each with the one that stands for it
    unused: set[str]  # the other parameters that forward did not read

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        guess: int | None,
        fold: bool,
        dtype: torch.dtype | None,
        device: torch.device,
        watch: Watcher | None = None,
    ) -> None:
        self.graph = fx.Graph()
        self.backward_graph = fx.Graph()
        self.copies: dict[fx.Node, fx.Node] = {}  # of each node of ``graph`` in ``backward_graph``
        self._recorder = recorder = Recorder(self.graph, guess)
        self._has_values = guess is None
        self._dtype = dtype
        self._device = device
        with internals.refusing_pointers():
            self._fake_mode = internals.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._stand_ins: dict[int, Tensor] = {}

        copied = copy_structure(model, self._stand_in)
        for module in checkpointed_modules(copied):  # the cost model works out what recomputing blocks would change
            vars(module)["gradient_checkpointing"] = False
        self.blocks = watch_blocks(copied, fold)
        raw_parameters = dict(copied.named_parameters())
        self._parameters = self._shadow_parameters(copied)
        self.weights = {recorder.node_of(parameter): name for name, parameter in self._parameters.items()}

        arguments = internals.pytree.tree_map_only(Tensor, self._input_for, arguments)
        self.inputs = {recorder.node_of(tensor) for tensor in internals.tensors_in(arguments)}
        if watch:
            watch(copied, recorder)
        self._outputs = internals.tensors_in(self._run_forward(copied, arguments))
        self.graph.output([recorder.node_of(tensor) for tensor in self._outputs])

        self.has_guessed_number, self.has_guessed_mask = recorder.has_guessed_number, recorder.has_guessed_mask
        self.read_raw = {node for node, name in self.weights.items() if recorder.has_seen(raw_parameters[name])}
        unread = {name for node, name in self.weights.items() if not node.users}
        self.skipped = self._find_skipped(copied, unread)
        self.unused = unread - self.skipped.keys()

    def block_of(self, node: fx.Node) -> Block | None:
        """The block whose forward or backward made this node, or a copy of it."""
        number = node.meta.get("seq_nr", -1)
        return next((block for block in self.blocks if number in block.ops), None)

    @functools.cached_property
    def backward(self) -> tuple[list[fx.Node], dict[str, fx.Node]]:
        """The loss and each weight's gradient. It fills ``backward_graph``, which begins with a copy of forward.

        The loss is the differentiable output with the fewest dimensions, if there is one.
        """
        recorder = self._recorder
        recorder.continue_in(self.backward_graph, self.copies)
        differentiable = [output for output in self._outputs if output.requires_grad]
        if not differentiable:
            return [], {}
        loss = min(differentiable, key=Tensor.dim)
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        with self._recording():
            seed = torch.ones(loss.shape, dtype=loss.dtype, device=loss.device)
            grads = _gradients(loss, seed, list(trained.values()))
        nodes = {name: recorder.node_of(grad) for name, grad in zip(trained, grads, strict=True) if grad is not None}
        return [recorder.node_of(loss)], nodes

    def _run_forward(self, model: nn.Module, arguments: Arguments) -> Any:
        args, kwargs = arguments
        paths = {id(module): path or type(module).__name__ for path, module in model.named_modules()}
        this_frame = sys._getframe()
        self._recorder.find_place = lambda: short_place(sys._getframe(), paths, bottom=this_frame)
        try:
            with self._recording():
                return model(*args, **kwargs)
        finally:
            self._recorder.find_place = None

    def _find_skipped(self, model: nn.Module, unread: set[str]) -> dict[str, str]:
        skipped = {}
        for block in self.blocks:
            names = [name for name, _ in model.get_submodule(block.name).named_parameters()]
            for name, twin in itertools.product(names, block.twins):
                if f"{twin}.{name}" in unread and f"{block.name}.{name}" in self._parameters:
                    skipped[f"{twin}.{name}"] = f"{block.name}.{name}"
        return skipped

    def _shadow_parameters(self, model: nn.Module) -> dict[str, Tensor]:
        """Give attribute reads a tensor of their own, to tell them from reads that would get a bare shard."""
        with self._without_values():
            shadows = {id(raw): nn.Parameter(raw.detach(), raw.requires_grad) for raw in model.parameters()}
        for module in model.modules():
            for name, raw in internals.parameter_table(module).items():
                if raw is not None:
                    vars(module)[name] = shadows[id(raw)]
        return {name: shadows[id(raw)] for name, raw in model.named_parameters()}

    def _input_for(self, tensor: Tensor) -> Tensor:
        if self._has_values or not is_list_of_sizes(tensor):
            return self._stand_in(tensor).to(self._device)
        self._recorder.has_known_sizes = True
        return tensor.to(self._device, copy=True)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """What the copy uses in place of a tensor. A tensor that is used twice gets one stand-in."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        if self._has_values:
            stand_in = tensor.detach().to(dtype, copy=True)
        else:
            with self._fake_mode:
                stand_in = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=self._device)
        # Frozen weights are traced as trainable, so that the plan does not depend on what is frozen.
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            stand_in = nn.Parameter(stand_in)
        self._stand_ins[id(tensor)] = stand_in
        return stand_in

    def _without_values(self) -> contextlib.AbstractContextManager[Any]:
        """New tensors have no values under this, unless the trace runs on the real weights."""
        return contextlib.nullcontext() if self._has_values else self._fake_mode

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        log = logging.getLogger(type(self._fake_mode).__module__)  # it logs each failed guess with a traceback
        was_disabled = log.disabled
        log.disabled = True
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
                torch.enable_grad(),
                torch.compiler.set_stance("force_eager"),  # or Dynamo would skip for good what the model compiles
                internals.without_saving_hooks(),
                internals.flex_attention_replaced(flex.stand_in),
                self._without_values(),
                self._recorder,
            ):
                yield
        finally:
            log.disabled = was_disabled


def checkpointed_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose flag, as transformers and diffusers name it, has backward run their forward again."""
    return [module for module in model.modules() if getattr(module, "gradient_checkpointing", False) is True]


def _gradients(loss: Tensor, seed: Tensor, weights: list[Tensor]) -> Sequence[Tensor | None]:
    """A reentrant checkpoint takes part only in a backward that writes ``grad``."""
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [child for child, _ in node.next_functions]
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        return torch.autograd.grad([loss], weights, [seed], allow_unused=True)
    loss.backward(seed)
    return [weight.grad for weight in weights]
