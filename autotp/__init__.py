"""Tensor parallelism for any PyTorch model, derived from its graph."""

from .access import (
    get_full_grad,
    get_full_param,
    get_full_state,
    get_local_grad,
    get_local_param,
    get_local_state,
    set_full_grad,
    set_full_param,
    set_full_state,
    set_local_grad,
    set_local_param,
    set_local_state,
)
from .api import compile, from_pretrained, shard, topology
from .checking import CheckResult, check
from .checkpoint.loading import load
from .checkpoint.saving import save
from .clipping import clip_grad_norm_
from .costs import Cost, cost
from .data_parallel import loss_denominator, no_sync, sampler, step_status
from .deepspeed.engine import Engine, initialize
from .errors import NonFiniteError, SkippedStepWarning, SlowPathWarning, UsageError
from .mesh import Topology
from .optim.optimizers import Adam, AdamW, Lion
from .optim.zenflow import ZenFlow
from .planning import plan
from .plans import Plan
from .settings import Offload, Precision, Zero
from .training.trainers import trainer
from .zero.scaling import StepStatus

__all__ = [
    "Adam",
    "AdamW",
    "CheckResult",
    "Cost",
    "Engine",
    "Lion",
    "NonFiniteError",
    "Offload",
    "Plan",
    "Precision",
    "SkippedStepWarning",
    "SlowPathWarning",
    "StepStatus",
    "Topology",
    "UsageError",
    "ZenFlow",
    "Zero",
    "check",
    "clip_grad_norm_",
    "compile",
    "cost",
    "from_pretrained",
    "get_full_grad",
    "get_full_param",
    "get_full_state",
    "get_local_grad",
    "get_local_param",
    "get_local_state",
    "initialize",
    "load",
    "loss_denominator",
    "no_sync",
    "plan",
    "sampler",
    "save",
    "set_full_grad",
    "set_full_param",
    "set_full_state",
    "set_local_grad",
    "set_local_param",
    "set_local_state",
    "shard",
    "step_status",
    "topology",
    "trainer",
]
