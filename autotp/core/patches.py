"""Everything that autotp changes in other libraries. Tests hold the manual's table, and the process, to this list."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Patch:
    targets: tuple[str, ...]  # a name that is replaced, or the function that adds a hook
    when: str
    why: str


_SHARDED = "From the first `compile` or `shard`"
_PEFT_TASKS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")  # these add a head
PEFT_ENTRIES = (
    "peft.tuners.tuners_utils.BaseTuner.inject_adapter",
    *(f"peft.{name}.{method}" for name in ("PeftModel", "PeftMixedModel") for method in ("__init__", "add_adapter")),
    *(f"peft.PeftModelFor{task}.{method}" for task in _PEFT_TASKS for method in ("__init__", "add_adapter")),
)
TRL_GATHERS = (
    *(f"trl.trainer.{name}_trainer.{gather}" for name in ("grpo", "rloo") for gather in ("gather", "gather_object")),
    "trl.trainer.distillation_trainer.gather_object",
    "trl.generation.vllm_generation.gather_object",
)
PATCHES = (
    Patch(
        ("torch.nn.utils.get_total_norm", "torch.nn.utils.clip_grad._get_total_norm"),
        _SHARDED,
        "`clip_grad_norm_` would see only this rank's shards",
    ),
    Patch(("torch.optim.Optimizer.add_param_group",), _SHARDED, "To learn anew whether an optimizer is elementwise"),
    Patch(
        ("torch.optim.Optimizer.state_dict", "torch.optim.Optimizer.load_state_dict"),
        _SHARDED,
        "To keep one rank's state from loading into another",
    ),
    Patch(("torch.optim.Optimizer.zero_grad",), _SHARDED, "To spare it the cost of [watching](outside.md) each `grad`"),
    Patch(
        ("torch.Tensor.data",),
        "From the first model with several ranks, `dtype` or `offload`",
        "An assignment to it would go past split tensors and compute copies",
    ),
    Patch(
        (
            "torch.optim.optimizer.register_optimizer_step_pre_hook",
            "torch.optim.optimizer.register_optimizer_step_post_hook",
        ),
        _SHARDED,
        "To finish gradients, skip bad steps, step on whole tensors, and keep the weights of postponed logits",
    ),
    Patch(
        (
            "torch.nn.modules.module.register_module_module_registration_hook",
            "torch.nn.modules.module.register_module_parameter_registration_hook",
        ),
        _SHARDED,
        "To refuse new parameters in a sharded model, and DDP around one",
    ),
    Patch(("torch.autograd.backward",), "From the first model in float16", "To check that the whole loss is scaled"),
    Patch(
        ("torch.nn.attention.flex_attention.flex_attention",),
        "From the first plan, wherever the function is held",
        "To run it on split tensors. The [fused kernels](rules.md#gpu-kernels) of other libraries are wrapped likewise",
    ),
    Patch(
        (*PEFT_ENTRIES, "peft.tuners.lora.ParamWrapper.forward"),
        "From `from_pretrained`, or from a `compile`, `shard`, `plan` or `cost` if peft is imported",
        "To split the adapters that are added to a sharded model, and to run LoRA on split experts",
    ),
    Patch(
        TRL_GATHERS,
        "From the first `autotp.trainer` of one of trl's classes",
        "In that trainer's steps, a tp group is one process",
    ),
    Patch(
        ("trl.trainer.utils._ChunkedLogProbFunction", "trl.trainer.distillation_trainer.ChunkedDivergenceFunction"),
        "From the first `autotp.trainer` of one of trl's classes",
        "To compute on each rank's part of the vocabulary",
    ),
    Patch(
        ("trl.trainer.utils._fused_logprob_entropy", "trl.trainer.utils._supports_trl_loss_kernel"),
        "From the first postponed logits, if trl is imported",
        "To take log-probabilities without making the logits",
    ),
    Patch(
        ("torch.optim.optimizer._foreach_supported_types", "torch.utils._foreach_utils._foreach_supported_types"),
        "From import",
        "They gain autotp's classes of shards, so that optimizers and clipping keep their many-tensor kernels",
    ),
    Patch(
        ("torch.library.custom_op", "torch._inductor.lowering.register_lowering"),
        "From import, or from the first compilation",
        "They add autotp's own ops, whose namespaces begin with `autotp`",
    ),
    Patch(
        ("torch.backends.mha.set_fastpath_enabled",),
        "During a forward",
        "It is turned off, since a whole layer as one op could not be split",
    ),
    Patch(
        ("transformers.utils.output_capturing._active_collector",),
        "During a compiled block",
        "It collects attentions and router logits in a way that Dynamo can trace",
    ),
    Patch(
        (
            "torch._dynamo.config",
            "torch._dynamo.utils._get_dynamo_config_for_logging",
            "torch._functorch.config",
            "torch._inductor.config",
        ),
        "While autotp compiles",
        "More recompilations and guards are allowed, and backward and collectives keep their order and types",
    ),
    Patch(
        ("torch.nn.attention.flex_attention.flex_attention_hop",),
        "While autotp plans",
        "Plain attention stands in for it, on any device",
    ),
    Patch(("threading.Thread",), "With several ranks", "Two daemon threads end a [job that hangs](clusters.md)"),
    Patch(("sys.excepthook",), _SHARDED, "To say what a rank held when it ran out of memory"),
    Patch(
        ("os.environ",),
        "Where ranks share a GPU, and with more than 8 ranks",
        "`NCCL_HOSTID`, since NCCL refuses two ranks on one GPU; `TORCH_GLOO_LAZY_INIT`, so that few pairs connect",
    ),
)


def replace(target: str, replacement: object) -> None:
    """Replace a library's attribute for good. It must be in the list above."""
    assert any(target in patch.targets for patch in PATCHES), f"{target} is not in the list of patches"
    owner, _, name = target.rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, replacement)
