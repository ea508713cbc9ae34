"""Tensor parallelism for any PyTorch model, derived from its graph."""

from autotp.api import compile, cost, from_pretrained, plan, shard, topology
from autotp.checking import CheckResult, check
from autotp.checkpoint.saving import save
from autotp.core.errors import NonFiniteError, ShardWarning, SkippedStepWarning, SlowPathWarning, UsageError
from autotp.core.mesh import Topology
from autotp.core.options import Offload, Precision, Zero
from autotp.frontends.accelerators import accelerator
from autotp.frontends.deepspeed.engine import Engine, initialize
from autotp.frontends.strategies import strategy
from autotp.frontends.trainer.trainers import trainer
from autotp.huggingface.loading import load
from autotp.ops.user_rules import check_rule, register_rule
from autotp.optim.access import get_full_state, get_local_state, set_full_state, set_local_state
from autotp.optim.optimizers import Adam, AdamW, Lion
from autotp.optim.zenflow import ZenFlow
from autotp.planner.costs.pricing import Cost
from autotp.planner.plans import Plan
from autotp.runtime.data_parallel import loss_denominator, no_sync, sampler, step_status
from autotp.runtime.parameters.access import (
    get_full_grad,
    get_full_param,
    get_local_grad,
    get_local_param,
    set_full_grad,
    set_full_param,
    set_local_grad,
    set_local_param,
)
from autotp.runtime.parameters.clipping import clip_grad_norm_
from autotp.runtime.parameters.whole import whole
from autotp.zero.loss_scale.scaling import StepStatus

__version__ = "0.1.0"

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
    "ShardWarning",
    "SkippedStepWarning",
    "SlowPathWarning",
    "StepStatus",
    "Topology",
    "UsageError",
    "ZenFlow",
    "Zero",
    "accelerator",
    "check",
    "check_rule",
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
    "register_rule",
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
    "strategy",
    "topology",
    "trainer",
    "whole",
]
