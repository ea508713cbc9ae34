"""The output of a head, not yet computed.

Slices, casts, factors, a cap and a log-softmax only change its ``Form``. A loss, a log-sum-exp or a picked logit is
then computed in chunks, without it. Any other use computes it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.spans import Spans
from autotp.runtime.loss.forms import Form
from autotp.runtime.loss.heads import product_of, vocabulary_of
from autotp.runtime.loss.product import Product
from autotp.runtime.loss.promises import Alias, Blank, HeadPromise, StepPromise, written_before_custom_function
from autotp.runtime.loss.replay import Family, Recipe

from .loss import chunks, forms, reductions, trl_internals
from .outputs import Postponed, whole


def postponed_logits(linear: Any, x: Tensor) -> Tensor | None:
    """What a linear layer gives for ``x``, not yet computed. ``None`` unless it is a head that the loss can take."""
    vocabulary = vocabulary_of(linear)
    if (
        vocabulary is None
        or torch.is_inference_mode_enabled()
        or internals.in_custom_function()
        or not isinstance(x, Tensor)
    ):
        return None
    if not torch.is_grad_enabled():  # the logits must be worth the copy of the weight that they will take with them
        elements = x.shape[:-1].numel() * vocabulary.size
        if not (_is_large(elements, x.dtype) and elements > vocabulary.widest * linear.in_features):
            return None
    x = whole(x.read() if isinstance(x, Postponed) else x)
    product = product_of(linear, x, vocabulary)
    if product is None:
        return None
    trl_internals.go_before(Logits)
    return Logits.of(product, x.shape[:-1])


def _is_large(elements: int, dtype: torch.dtype) -> bool:
    """Smaller logits cost no more than one chunk of the fused loss."""
    return elements * dtype.itemsize > chunks.CHUNK_BYTES


class Logits(Postponed):
    _product: Product
    _family: Family
    _recipe: Recipe
    _form: Form
    _writes: int  # the product's, when the form was found. A later one may have changed this tensor
    _successor: Logits | None = None  # what a write to this very tensor gave
    _was_promised = False  # a custom autograd function has taken it

    @staticmethod
    def of(product: Product, tokens: torch.Size) -> Logits:
        """``tokens`` is the shape in which the product's rows came."""
        x, vocabulary, family = product.x, product.vocabulary, Family()
        like = torch.empty(*tokens, vocabulary.size, dtype=x.dtype, device="meta")
        recipe = family.add(lambda: product.make(like.shape))
        logits = HeadPromise.apply(x, product.weight, product.bias, vocabulary, Logits, like)
        return logits._describe(product, family, recipe, Form(like, x.device, x.dtype, Spans.span(0, x.shape[0])))

    def _describe(self, product: Product, family: Family, recipe: Recipe, form: Form) -> Logits:
        self._product, self._family, self._recipe, self._form = product, family, recipe, form
        self._writes = product.writes
        return self

    @property
    def like(self) -> Tensor:
        """A meta tensor with the shape, strides and type that one device's would have."""
        return self._form.like

    @property
    def is_large(self) -> bool:
        return _is_large(self.like.numel(), self.like.dtype)

    @property
    def can_be_fused(self) -> bool:
        """A custom function must get real results. A checkpoint must see the same ops when it recomputes."""
        is_outdated = self._product.is_made or self._latest()._writes != self._product.writes
        return not (is_outdated or internals.in_custom_function() or self._is_in_hooks)

    @property
    def _is_in_hooks(self) -> bool:
        """Saved-tensor hooks, such as a checkpoint's, have been entered since the head was called."""
        return internals.saved_tensor_hooks()[0] not in (None, self._product.saving_hook)

    def read(self) -> Tensor:
        if internals.in_custom_function():
            return self._read_as_promised()
        return self._value()

    def _value(self) -> Tensor:
        if self._recipe.value is None:
            self._family.make_all(self._is_in_hooks)
        return self._recipe.get()

    def _read_as_promised(self) -> Tensor:
        """For a user whose gradient will go to this tensor's own node, which knows nothing of later writes."""
        value = self._value()
        if value.requires_grad and not self._was_promised and internals.version_of(value) != self._recipe.version:
            raise written_before_custom_function()
        self._was_promised = True
        return value

    def outside(self, leaving: Callable[[Tensor], Tensor]) -> Tensor:
        """For the caller of the model, who gets a whole tensor, and by a collective only when it is first used."""
        inner = self._latest()
        if not inner.requires_grad:  # no backward will tell when the weights are about to change
            inner._product.keep_weights()
        outer = Alias.apply(leaving(Alias.apply(inner, Blank)), Logits)
        family = Family(leaving)
        recipe = family.add(lambda: leaving(whole(inner._value()).contiguous()))
        outer._describe(inner._product, family, recipe, inner._form.computed(outer.dtype))
        outer._writes = inner._writes
        return outer

    def _latest(self) -> Logits:
        return self if self._successor is None else self._successor._latest()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (function in forms.RULES or function in reductions.RULES) and args and isinstance(args[0], Logits):
            result = args[0]._latest()._without_reading(function, args[1:], kwargs)
            if result is not None:
                return result
        if function in (Tensor.register_hook, Tensor.retain_grad) and args[0]._product.has_fused_gradient:
            raise UsageError(
                "the loss was computed without these logits, so its gradient does not pass through them. "
                f"Call {function.__name__} on them before computing the loss"
            )
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """An op that torch's C++ code calls, such as the view that a module's backward hook takes."""
        args, kwargs = internals.pytree.tree_map_only(Logits, Logits._read_as_promised, (args, kwargs or {}))
        return op(*args, **kwargs)

    @torch.compiler.disable
    def _without_reading(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The op's result, or ``None`` if that takes the logits."""
        if not self.can_be_fused or (self._form.classes_second and function not in reductions.LOSSES):
            return None
        if any(isinstance(argument, Postponed) for argument in (*args, *kwargs.values())):
            return None
        rule = forms.RULES.get(function) or reductions.RULES[function]
        if not _accepts(rule, len(args), tuple(kwargs)):
            return None
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
            if function in reductions.RULES:
                return rule(reductions.Source(self._form, self._product, self._family.leaving), *args, **kwargs)
            if function in forms.WRITES and torch.is_grad_enabled() != self.requires_grad:
                return None
            found = rule(self._form, *args, **kwargs)
            if found is None or found is self._form:
                return None if found is None else self
            return self._derive(function, lambda x: function(x, *args, **kwargs), found)

    def _derive(self, function: Any, op: Callable[[Tensor], Any], found: Any) -> Any:
        """The results of an op, given their forms."""
        parent = self._recipe
        if isinstance(found, tuple):
            parts = functools.cache(lambda: op(parent.get()))  # one node, whose backward joins their gradients
            return tuple(
                self._child(form, lambda x, k=k: op(x)[k], self._family.add(lambda k=k: parts()[k]))  # type: ignore[misc]
                for k, form in enumerate(found)
            )
        if function in forms.WRITES:
            self._product.writes += 1
            form = dataclasses.replace(found, like=self._form.like)
            recipe = self._family.add(lambda: op(parent.get()), is_write=True)
            self._successor = self._child(form, lambda x: op(x.clone()), recipe)
            return self._successor
        if function in forms.LOG_SOFTMAX:
            op = functools.partial(torch.log_softmax, dim=-1, dtype=found.like.dtype)  # whatever autocast says by then
        return self._child(found, op, self._family.add(lambda: op(parent.get())), function in forms.NONLINEAR)

    def _child(self, form: Form, step: Callable[[Tensor], Tensor], recipe: Recipe, nonlinear: bool = False) -> Logits:
        child = StepPromise.apply(self, step, self._recipe if nonlinear else None, Logits, form.like)
        return child._describe(self._product, self._family, recipe, form)


@functools.cache
def _accepts(rule: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether a rule knows all these arguments. None knows ``out``, for one."""
    try:
        inspect.signature(rule).bind(*[None] * (1 + positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return "out" not in keywords
