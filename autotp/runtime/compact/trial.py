"""Find out by trial which savings a model allows.

A copy runs twice on a made-up batch. The second time, each tensor with tokens that its regions compute is made compact
and spread again at once. That spoils all that the real pass could spoil, and more. If no position that counts changes
in any of those tensors, nor any result or buffer, the saving is safe. Batch norm, a convolution that reads padding,
experts with a capacity and attention to later tokens all show in that way, and so does dropout in a shared beginning.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autotp.passes import torch_internals as internals
from autotp.passes.call import as_list
from autotp.passes.compact.dims import FLAT, ROWS_FIRST, OtherSizes, TokenSizes
from autotp.passes.compact.ops import Indices, spread, take
from autotp.passes.compact.per_token import READ_THE_FIRST
from autotp.planner.experts import find_experts

from .batches import HostBatch, TokenBatch
from .made_up import ROWS, MadeUpModel, Outline, made_up_batch, with_own_forward
from .positions import Positions, Savings
from .rows import first_tensor, on_rows

_LENGTHS = (67, 23)  # the second is for a model that has fewer positions than the first
_TOLERANCE = 1e-4
_NOTED_WIDTH = 256  # how many numbers of each position are compared
_RESULT = "the model"
_log = logging.getLogger("autotp")


class Trial:
    """Of one module, for one form of batch. ``own_forwards`` are those that were set on modules in the ``regions``."""

    def __init__(
        self, module: nn.Module, outline: Outline, regions: Collection[nn.Module], own_forwards: Mapping[nn.Module, Any]
    ) -> None:
        self._originals = dict(module.named_modules())
        self._regions = {name for name, each in self._originals.items() if each in regions}
        self._own_forwards = own_forwards
        self._model = MadeUpModel(module, outline)
        self._plain: _TrialRun | None = None
        self.takers: set[nn.Module] = set()  # the modules whose first tensor always holds the tokens
        self.experts: set[nn.Module] = set()  # those of them that route each row to some of their experts
        self.others = OtherSizes(set(), set())

    def begin(self, batch: TokenBatch, host: HostBatch, leads: bool) -> None:
        """Run the copy as it is. ``leads`` is whether rows have padding before a real token."""
        for length in _LENGTHS:
            self._arguments, self._is_real = made_up_batch(batch, host, length, leads)
            self._sizes = TokenSizes(ROWS, length)
            plain = self._run(None)
            if plain and not any(
                x.isnan().any() for what, x, _ in plain.notes if what == _RESULT
            ):  # it would hide a change
                self._plain, self.others = plain, plain.others
                takes = {kind for kind, answers in plain.takes_tokens.items() if answers == {True}}
                self.takers = {each for name, each in self._originals.items() if _kind(name, each) in takes}
                self.experts = {each for name, each in self._originals.items() if _kind(name, each) in plain.experts}
                return

    def allows(self, savings: Savings) -> bool:
        if self._plain is None or not self.takers:
            return False
        positions = Positions.of(self._is_real, self._given(), savings)
        kept, stands_for = map(torch.from_numpy, positions.indices())
        spoilt = self._run(Indices(kept, stands_for, None))
        counts = torch.from_numpy(~positions.is_skipped).flatten()
        if spoilt is None or len(spoilt.notes) != len(self._plain.notes):
            return False
        for (what, found, has_tokens), (_, expected, _) in zip(spoilt.notes, self._plain.notes, strict=True):
            if not _is_same(found, expected, counts if has_tokens else slice(None)):
                _log.debug("compact_tokens: %s would change the result of %s", savings, what)
                return False
        return True

    def _given(self) -> list[Any]:
        shape = self._is_real.shape
        values = {name: x.numpy() for name, x in self._arguments.items() if getattr(x, "shape", None) == shape}
        return HostBatch(values, torch.Size(shape)).given

    def _run(self, indices: Indices | None) -> _TrialRun | None:
        run = _TrialRun(self._sizes, indices)
        arguments = internals.pytree.tree_map_only(Tensor, Tensor.clone, self._arguments)
        try:
            with _on_its_own():
                copied = self._model.fresh_copy()
                self._prepare(copied, run)
                with self._model, run:
                    outputs = copied(**arguments)
                run.note_results([outputs, list(copied.buffers())])
        except Exception:  # whatever the model's own code raises
            _log.debug("compact_tokens: the trial failed", exc_info=True)
            return None
        return run

    def _prepare(self, copied: nn.Module, run: _TrialRun) -> None:
        routed = {module for module, experts in find_experts(copied).items() if experts.is_routed}
        for name, module in copied.named_modules():
            original = self._originals[name]
            if original in self._own_forwards and not with_own_forward(original, module, self._own_forwards[original]):
                raise NotImplementedError(f"the forward that was set on {name} cannot run on a copy")
            if next(module.parameters(), None) is not None:
                run.watch(module, _kind(name, original), name in self._regions, module in routed)
        self._model.fold(copied)


def _kind(name: str, module: nn.Module) -> Hashable:
    """Blocks that the copy skips are taken to be like those that it runs."""
    return re.sub(r"\d+", "", name), type(module).__name__


@contextlib.contextmanager
def _on_its_own() -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.compiler.set_stance("force_eager"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def _is_same(found: Tensor, expected: Tensor, rows: Any) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = found[rows].nan_to_num(1e9), expected[rows].nan_to_num(1e9)
    sizes = expected.norm(dim=1)
    return bool(((found - expected).norm(dim=1) <= _TOLERANCE * sizes.maximum(sizes.mean())).all())


class _TrialRun(TorchFunctionMode):
    """One forward of the copy. With ``indices`` it spoils what it notes."""

    def __init__(self, sizes: TokenSizes, indices: Indices | None) -> None:
        super().__init__()
        self.sizes, self.indices = sizes, indices
        self.notes: list[tuple[str, Tensor, bool]] = []  # what gave it, its rows, and whether those are positions
        self.takes_tokens: dict[Hashable, set[bool]] = {}
        self.experts: set[Hashable] = set()
        self.others = OtherSizes(set(), set())
        self._depth = 0  # of regions
        self._is_paused = False

    def watch(self, module: nn.Module, kind: Hashable, is_region: bool, is_experts: bool) -> None:
        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            self._depth += is_region
            if self._depth and not self._is_paused:
                first = first_tensor(args, kwargs)
                takes = self._is_activation(first) and all(first.stride())
                self.takes_tokens.setdefault(kind, set()).add(takes)
                self._spoil([first] if takes else [], type(module).__name__)

        def after(_: nn.Module, args: Any, outputs: Any) -> None:
            if self._depth and not self._is_paused:
                leaves = internals.pytree.tree_leaves(outputs)
                self._spoil([x for x in leaves if self._is_activation(x) and _is_marked(x)], type(module).__name__)
            self._depth -= is_region

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)
        if is_experts:
            self.experts.add(kind)
            vars(module)["forward"] = functools.partial(self._run_experts, module.forward)

    def _is_activation(self, x: Any) -> bool:
        return self.sizes.dims_of(x) in (ROWS_FIRST, FLAT) and x.is_floating_point() and x.ndim > 1

    def _run_experts(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """They really get the compact rows, since what they do inside is not followed."""
        with internals.temporarily(self, _is_paused=True):
            if self.indices is None or not self._is_activation(first_tensor(args, kwargs)):
                result = forward(*args, **kwargs)
            else:
                result = on_rows(forward, args, kwargs, self.indices)
        vars(result)[_MARK] = True
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._is_paused or not self._depth:
            return result
        name = getattr(function, "__name__", "")
        results = [x for x in as_list(args[0] if name == "__setitem__" else result) if isinstance(x, Tensor)]
        operands = internals.tensors_in((args, kwargs)) if results else []
        for x in (*operands, *results):
            self._note_sizes(x)
        read = operands[:1] if name in READ_THE_FIRST else operands
        if any(isinstance(x, nn.Parameter) or _is_marked(x) for x in read):
            for x in results:
                vars(x)[_MARK] = True
            shared = {x.untyped_storage() for x in operands}  # a view, or a write in place, is never made compact
            self._spoil([x for x in results if x.untyped_storage() not in shared and "empty" not in name], name)
        return result

    def _spoil(self, tensors: list[Tensor], what: str) -> None:
        with internals.temporarily(self, _is_paused=True):
            for x in tensors:
                vars(x)[_MARK] = True
                dims = self.sizes.dims_of(x)
                if dims and dims.batch is not None:
                    self.notes.append((what, _by_position(x, dims), True))
                    if self.indices:
                        x.copy_(spread(take(x, self.indices.kept, dims), self.indices.stands_for, None, dims))

    def _note_sizes(self, x: Tensor) -> None:
        batch, length = self.sizes
        dims = self.sizes.dims_of(x)
        self.others.anywhere.update(size for size in x.shape if size % length and size != batch)
        self.others.like_a_batch.update(
            size // length for size in x.shape if size % length == 0 and size != batch * length
        )
        if dims and not dims.is_flat:
            self.others.like_a_batch.update(set(x.shape[: dims.batch]) - {length})

    def note_results(self, results: Any) -> None:
        for x in internals.pytree.tree_leaves(results):
            if not isinstance(x, Tensor) or x.shape.count(self.sizes.length) > 1:
                continue
            dims = self.sizes.dims_of(x)
            has_tokens = dims is not None and dims.batch is not None
            self.notes.append(
                (_RESULT, _by_position(x, dims) if has_tokens else _numbers(x.reshape(1, -1)), has_tokens)
            )


_MARK = "_autotp_of_weights"  # on a tensor that depends on them. A mask does not, and is never spread


def _is_marked(x: Tensor) -> bool:
    return _MARK in vars(x)


def _by_position(x: Tensor, dims: Any) -> Tensor:
    """A row for each position, with some of its numbers."""
    x = x.movedim(dims.length, 0) if dims.is_flat else x.movedim(tuple(dims), (0, 1)).flatten(0, 1)
    x = x.reshape(len(x), -1)
    return _numbers(x[:, :: x.shape[1] // _NOTED_WIDTH + 1])


def _numbers(x: Tensor) -> Tensor:
    return (x.abs() if x.is_complex() else x).double().clamp(-1e9, 1e9)
