"""FlexAttention outside a compiled region: in the planner's trace, and on split tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from autotp.core.errors import UsageError, first_line
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, encode
from autotp.runtime.context import Context
from autotp.runtime.graph_compiler import Compiled, compile_graph, wants_inductor
from autotp.runtime.regions import with_own_code
from autotp.runtime.split_tensor import SplitTensor, unwrap

Function = Callable[..., Any]
_RECOMPILE_LIMIT = 64


def stand_in(query: Tensor, key: Tensor, value: Tensor, score_mod: Function, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For the planner: plain attention, which is split as FlexAttention is, and which uses what the scores capture."""
    index = torch.zeros((), dtype=torch.int, device=query.device)
    score = score_mod(torch.zeros((), dtype=query.dtype, device=query.device), index, index, index, index)
    output = F.scaled_dot_product_attention(query + score.to(query.dtype), key, value, enable_gqa=True)
    statistics = output.sum(-1, dtype=torch.float32)
    return output, statistics, statistics


def on_split_tensors(original: Function) -> Function:
    """``flex_attention``, which also takes split tensors. It has a kernel only when compiled, so this compiles it."""

    def on_pieces(pieces: list[Tensor], places: list[str], args: Any, kwargs: Any) -> Any:
        wholes = [UNSHARD(piece, where) if where else piece for piece, where in zip(pieces, places, strict=True)]
        return original(*wholes, *args, **kwargs)

    @torch.compiler.disable
    def split_call(tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        context = next(x.context for x in tensors if isinstance(x, SplitTensor))
        pieces = [unwrap(x) if isinstance(x, SplitTensor) else x for x in tensors]
        try:
            with internals.capture_settings(_RECOMPILE_LIMIT):
                return _compiled(on_pieces, context)(pieces, list(map(_place, tensors)), args, kwargs)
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


def _place(x: Tensor) -> str:
    return encode(x.placement, x.context.tp_group) if isinstance(x, SplitTensor) and x.placement.cut else ""


def _compiled(function: Function, context: Context) -> Function:
    """It is kept on the context, so that its graphs are freed with the model."""

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
        return compile_graph(module, inputs, context, inductor=wants_inductor(context, inputs))

    if "_flex" not in vars(context):
        vars(context)["_flex"] = torch.compile(with_own_code(function, "flex"), backend=backend, fullgraph=True)
    return vars(context)["_flex"]
