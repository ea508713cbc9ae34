"""FlexAttention on split tensors, outside a compiled region."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from autotp.core.errors import UsageError, first_line
from autotp.ops.kernels.operands import Function
from autotp.ops.kernels.routing import route
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, encode
from autotp.runtime.context import Context
from autotp.runtime.regions.graph_compiler import Compiled, compile_graph, wants_inductor
from autotp.runtime.regions.region import with_own_code
from autotp.runtime.tensors.split_tensor import SplitTensor, unwrap

_RECOMPILE_LIMIT = 64


def route_flex_attention() -> None:
    route("torch.nn.attention.flex_attention", "flex_attention", _on_split_tensors)


def _on_split_tensors(original: Function) -> Function:
    """``flex_attention``, which also takes split tensors. It has a kernel only when compiled, so this compiles it."""

    def on_pieces(pieces: list[Tensor], encodings: list[str], args: Any, kwargs: Any) -> Any:
        wholes = [UNSHARD(piece, where) if where else piece for piece, where in zip(pieces, encodings, strict=True)]
        return original(*wholes, *args, **kwargs)

    @torch.compiler.disable
    def split_call(tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        context = next(tensor.context for tensor in tensors if isinstance(tensor, SplitTensor))
        pieces = [unwrap(tensor) if isinstance(tensor, SplitTensor) else tensor for tensor in tensors]
        encodings = [_encoded_placement(tensor) for tensor in tensors]
        try:
            with internals.capture_settings(_RECOMPILE_LIMIT):
                return _compiled(on_pieces, context)(pieces, encodings, args, kwargs)
        except internals.CAPTURE_ERRORS as error:
            raise UsageError(
                "flex_attention runs outside a compiled block here, and could not be compiled by itself "
                f"({first_line(error)}). If its score or mask function captures a split tensor, "
                "remove the block's graph break, or make the weights behind that tensor replicated in the plan"
            ) from error

    def call(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(query, SplitTensor) or isinstance(key, SplitTensor) or isinstance(value, SplitTensor):
            return split_call([query, key, value], args, kwargs)
        return original(query, key, value, *args, **kwargs)

    return call


def _encoded_placement(tensor: Tensor) -> str:
    """It is empty for a whole tensor."""
    if isinstance(tensor, SplitTensor) and tensor.placement.cut:
        return encode(tensor.placement, tensor.context.tp_group)
    return ""


def _compiled(function: Function, context: Context) -> Function:
    """The function compiled for one model."""

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        return compile_graph(module, inputs, context, inductor=wants_inductor(context, inputs))

    if context.flex_attention is None:
        internals.try_oldest_graphs_first()
        context.flex_attention = torch.compile(with_own_code(function, "flex"), backend=backend, fullgraph=True)
    return context.flex_attention
