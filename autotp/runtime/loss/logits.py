"""The output of a head, not yet computed.

Slices, casts, factors, a cap and a log-softmax only change its ``Form``. A loss, a log-sum-exp or a picked logit is
then computed in chunks, without it. Any other use *makes* it, which is to compute it in full.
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
from autotp.runtime.tensors.blank import Blank
from autotp.runtime.tensors.outputs import Postponed, whole

from . import chunks, forms, reductions, trl_internals
from .forms import Form
from .heads import HeadLayer, product_of
from .product import Product
from .promises import HeadPromise, SamePromise, StepPromise, written_before_custom_function
from .replay import Family, Making

Step = Callable[[Tensor], Any]  # an op of the script, with all its arguments but the logits


def postponed_logits(linear: Any, head: HeadLayer, x: Tensor) -> Tensor | None:
    """What a linear layer gives for ``x``, not yet computed. ``None`` unless it is a head that the loss can take."""
    if not isinstance(x, Tensor):
        return None
    if torch.is_inference_mode_enabled() or internals.in_custom_function():
        return None
    if not torch.is_grad_enabled() and not _is_worth_a_copy_of_the_weight(linear, x, head.vocabulary):
        return None
    x = x.read() if isinstance(x, Postponed) else x
    product = product_of(linear, head, x)
    if product is None:
        return None
    trl_internals.go_before(Logits)
    return Logits.of(product, x.shape[:-1])


def _is_worth_a_copy_of_the_weight(linear: Any, x: Tensor, vocabulary: chunks.Vocabulary) -> bool:
    """Whether to postpone logits that have no gradient, and so must take a copy of the weight with them."""
    elements = x.shape[:-1].numel() * vocabulary.size
    return _is_large(elements, x.dtype) and elements > vocabulary.widest * linear.in_features


def _is_large(elements: int, dtype: torch.dtype) -> bool:
    """Whether logits would cost more than one chunk of the fused loss."""
    return elements * dtype.itemsize > chunks.CHUNK_BYTES


class Logits(Postponed):
    """A head's logits, or a tensor that the script has derived from them. It keeps two accounts of itself.

    Its form says what it is as a function of the logits, for the fused loss. Its making serves any other use.
    """

    _product: Product
    _family: Family  # the makings of all that was derived from the same logits
    _making: Making
    _form: Form
    _writes: int  # the product's count when the form was found. A later write may have changed this tensor
    _successor: Logits | None = None  # what a write to this very tensor gave
    _was_promised = False  # a custom autograd function has taken it

    @staticmethod
    def of(product: Product, tokens: torch.Size) -> Logits:
        """The logits of a product. ``tokens`` is the shape in which its rows came."""
        x = product.x
        like = torch.empty(*tokens, product.vocabulary.size, dtype=x.dtype, device="meta")
        form = Form(like, x.device, x.dtype, rows=Spans.span(0, product.tokens.count))
        family = Family()
        making = family.add(lambda: product.make(like.shape))
        logits = HeadPromise.apply(x, product.weight, product.bias, product, Logits, like)
        return logits._describe(product, family, making, form)

    def _describe(self, product: Product, family: Family, making: Making, form: Form) -> Logits:
        """Fill in a tensor that an autograd function has just returned."""
        self._product = product
        self._family = family
        self._making = making
        self._form = form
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
        """Whether an op on this tensor may be answered from its form."""
        is_outdated = self._product.is_made or self._latest()._writes != self._product.writes
        # A custom function must get real results. A checkpoint must see the same ops when it recomputes.
        return not (is_outdated or internals.in_custom_function() or self._is_in_hooks)

    @property
    def _is_in_hooks(self) -> bool:
        """Whether saved-tensor hooks, such as a checkpoint's, have been entered since the head was called."""
        pack_hook, _ = internals.saved_tensor_hooks()
        return pack_hook not in (None, self._product.saving_hook)

    def _latest(self) -> Logits:
        """The tensor that describes this one after all writes to it."""
        return self if self._successor is None else self._successor._latest()

    def read(self) -> Tensor:
        """Make the tensor, and with it all of its family that the script still holds."""
        return self._read_as_promised() if internals.in_custom_function() else self._value()

    def _value(self) -> Tensor:
        if self._making.value is None:
            self._family.make_all(hide_from_hooks=self._is_in_hooks)
        return self._making.get()

    def _read_as_promised(self) -> Tensor:
        """The value for a user whose gradient will go to this tensor's own node, which knows of no later write."""
        value = self._value()
        if value.requires_grad and not self._was_promised and self._making.was_written:
            raise written_before_custom_function()
        self._was_promised = True
        return value

    def outside(self, leaving: Callable[[Tensor], Tensor]) -> Tensor:
        """This tensor for the caller of the model, to whom it is whole. Its collective waits for its first use.

        Every output of the model goes through ``leaving``, and so must whatever is computed from this one.
        """
        inner = self._latest()
        if not inner.requires_grad:  # no backward will tell when the weights are about to change
            inner._product.keep_weights()
        blank = SamePromise.apply(inner, Blank)
        outer = SamePromise.apply(leaving(blank), Logits)
        family = Family(leaving)
        making = family.add(lambda: leaving(whole(inner._value()).contiguous()))
        outer._describe(inner._product, family, making, inner._form.computed(outer.dtype))
        outer._writes = inner._writes
        return outer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_rule = function in forms.RULES or function in reductions.RULES
        if has_rule and args and isinstance(args[0], Logits):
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
        """Run an op that torch's C++ code calls, such as the view that a module's backward hook takes."""
        args, kwargs = internals.pytree.tree_map_only(Logits, Logits._read_as_promised, (args, kwargs or {}))
        return op(*args, **kwargs)

    @torch.compiler.disable
    def _without_reading(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The result of ``function(self, *args, **kwargs)``, or ``None`` if that needs the logits made."""
        if not self.can_be_fused:
            return None
        if self._form.classes_second and function not in reductions.LOSSES:
            return None
        if any(isinstance(argument, Postponed) for argument in (*args, *kwargs.values())):
            return None
        rule = forms.RULES.get(function) or reductions.RULES[function]
        if not _accepts(rule, len(args), tuple(kwargs)):
            return None

        with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
            if function in reductions.RULES:
                source = reductions.Unmade(self._form, self._product, self._family.leaving)
                return rule(source, *args, **kwargs)
            is_write_behind_autograd = function in forms.WRITES and torch.is_grad_enabled() != self.requires_grad
            if is_write_behind_autograd:
                return None
            found = rule(self._form, *args, **kwargs)
            if found is None:
                return None
            if found is self._form:  # the op returns its argument, as a cast to the same type does
                return self
            return self._derive(function, lambda logits: function(logits, *args, **kwargs), found)

    def _derive(self, function: Any, step: Step, found: Any) -> Any:
        """The results of an op, not yet computed. ``found`` is the form of its result, or a tuple of forms."""
        if isinstance(found, tuple):
            return self._parts(step, found)
        if function in forms.WRITES:
            return self._written(step, found)
        if function in forms.LOG_SOFTMAX:  # it must give this type, whatever autocast says when it is made
            step = functools.partial(torch.log_softmax, dim=-1, dtype=found.like.dtype)
        parent = self._making
        making = self._family.add(lambda: step(parent.get()))
        return self._child(found, step, making, is_linear=function not in forms.NONLINEAR)

    def _parts(self, step: Step, part_forms: tuple[Form, ...]) -> tuple[Logits, ...]:
        """The results of an op such as ``split``."""
        parent = self._making

        @functools.cache  # so that they come from one autograd node, whose backward joins their gradients
        def make_parts() -> Any:
            return step(parent.get())

        def part(index: int, form: Form) -> Logits:
            making = self._family.add(lambda: make_parts()[index])
            return self._child(form, lambda logits: step(logits)[index], making, is_linear=True)

        return tuple(part(index, form) for index, form in enumerate(part_forms))

    def _written(self, step: Step, form: Form) -> Logits:
        """The result of an op that works in place. From now on it answers for this tensor."""
        self._product.writes += 1
        parent = self._making
        making = self._family.add(lambda: step(parent.get()), is_write=True)
        form = dataclasses.replace(form, like=self._form.like)
        self._successor = self._child(form, lambda logits: step(logits.clone()), making, is_linear=True)
        return self._successor

    def _child(self, form: Form, step: Step, making: Making, is_linear: bool) -> Logits:
        """The tensor ``step(self)``. The backward of a step that is not linear needs this tensor's values."""
        parent = None if is_linear else self._making
        child = StepPromise.apply(self, step, parent, Logits, form.like)
        return child._describe(self._product, self._family, making, form)


@functools.cache
def _accepts(rule: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether a rule knows that many arguments after the logits, and these keywords. No rule knows ``out``."""
    try:
        inspect.signature(rule).bind("logits", *range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return "out" not in keywords
