"""Let PEFT add its adapters to a model that is already sharded, so that no rank ever holds the base model whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import nn

from autotp.core import patches
from autotp.huggingface.adapters import without_parametrizing
from autotp.ops.quantized.linear import require_unquantized
from autotp.runtime.context import Context, find_context
from autotp.runtime.parameters import registration
from autotp.runtime.parameters.whole import whole

ShardAgain = Callable[[nn.Module, Context], Any]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_ON_PARAMETERS = "peft.tuners.lora.ParamWrapper.forward"


@functools.cache
def watch_peft(shard_again: ShardAgain) -> None:
    """Wrap the calls by which PEFT adds parameters. It must be installed."""
    for target in patches.PEFT_ENTRIES:
        patches.wrap(target, functools.partial(_then_sharding, shard_again=shard_again))


def knowing_peft(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that traces a model. PEFT's own forward for LoRA on a bare parameter cannot be traced."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for model in (value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)):
            replace_lora_on_parameters(model)
        return function(*args, **kwargs)

    return call


def replace_lora_on_parameters(model: nn.Module) -> None:
    """PEFT's layers are recognised by their attributes, so that it need not be installed."""
    if any(
        hasattr(type(layer), "adapter_layer_names") and "parameter_name" in vars(layer) for layer in model.modules()
    ):
        patches.wrap(_ON_PARAMETERS, without_parametrizing)


def _reads_base_weights(config: Any) -> bool:
    start = getattr(config, "init_lora_weights", True)
    return getattr(config, "use_dora", False) is True or (
        isinstance(start, str) and start not in ("gaussian", "orthogonal")
    )


def _then_sharding(method: Callable[..., Any], shard_again: ShardAgain) -> Callable[..., Any]:
    """PEFT sees whole weights, and makes whole adapters. When its outermost call ends, they are split too."""

    @functools.wraps(method)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)]
        base = given[0] if given else self  # a constructor gets the model, and a method already has it
        context = find_context(base)
        if context is None or registration.are_changes_allowed():
            return method(self, *args, **kwargs)
        if any(map(_reads_base_weights, (*args, *kwargs.values()))):
            require_unquantized(base, "DoRA, or an initialisation from the base weights,")
        context.mesh.meet("adding an adapter")
        with whole(base), registration.changes_allowed():
            result = method(self, *args, **kwargs)
        is_wrapper = hasattr(type(self), "add_adapter") and any(inner is context.root for inner in self.modules())
        assert context.root is not None
        shard_again(self if is_wrapper else context.root, context)
        return result

    return call
