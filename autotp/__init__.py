"""Tensor parallelism for any PyTorch model, derived from its graph."""

from .access import get_full_grad, get_full_param
from .api import compile, shard, topology
from .checking import CheckResult, check
from .clipping import clip_grad_norm_
from .errors import SlowPathWarning, UsageError
from .mesh import Topology
from .planning import plan
from .plans import Plan

__all__ = [
    "CheckResult",
    "Plan",
    "SlowPathWarning",
    "Topology",
    "UsageError",
    "check",
    "clip_grad_norm_",
    "compile",
    "get_full_grad",
    "get_full_param",
    "plan",
    "shard",
    "topology",
]
