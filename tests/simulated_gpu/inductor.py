"""Inductor without its Triton kernels. Its passes, its schedule and its wrapper run, and each op stays torch's own."""

import torch
from torch._inductor import config, graph
from torch._inductor.utils import should_fallback_by_default


def _stays_torchs_own(node):
    """Collectives keep their lowerings, which tell Inductor how long a buffer is in use.

    That of a broadcast would first copy its input with a Triton kernel.
    """
    is_plain = getattr(node.target, "namespace", None) in ("aten", "prims")
    return (is_plain or node.target is torch.ops._c10d_functional.broadcast.default) and should_fallback_by_default(
        node
    )


config.fallback_by_default = True
graph.should_fallback_by_default = _stays_torchs_own
config.shape_padding = False  # it times kernels
config.compile_threads = 1
torch._C._dynamo.guards._empty_strided_cuda = lambda shape, strides, dtype: torch.empty_strided(
    shape, strides, dtype=dtype, device="cuda"
)
