"""Everything that autotp changes in other libraries, and what each name must look like for the change to be right.

``wrap`` is the only way to replace a name for good, and it checks the name first. Tests hold the manual's table, the
source and the process to this list, and they take away and change each private name in it.
"""

from __future__ import annotations

import enum
import functools
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotp.passes.torch_internals.versions import SUPPORTED, unsupported

from .errors import SlowPathWarning
from .expectations import Expectation, Has, Takes


class IfChanged(enum.Enum):
    """What happens when a library no longer has a name as it is expected."""

    REFUSED = "Refused"  # the result depends on the patch
    SLOWER = "The library's own code runs, with a warning"  # the patch only saves work
    LEFT_OUT = "Left out"  # the patch only keeps a log clean


@dataclass(frozen=True)
class Patch:
    targets: Mapping[str, Expectation]  # names that are replaced or overridden, or the function that adds a hook
    when: str
    why: str
    if_changed: IfChanged = IfChanged.REFUSED


_ANY = Takes("...")
_SHARDED = "From the first `compile` or `shard`"
_OF_ACCELERATES_STATE = ("is_main_process", "is_last_process", "use_distributed")
_PEFT_TASKS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")  # these add a head
PEFT_ENTRIES = (
    "peft.tuners.tuners_utils.BaseTuner.inject_adapter",
    *(f"peft.{name}.{method}" for name in ("PeftModel", "PeftMixedModel") for method in ("__init__", "add_adapter")),
    *(f"peft.PeftModelFor{task}.{method}" for task in _PEFT_TASKS for method in ("__init__", "add_adapter")),
)
LIGHTNING_CLASSES = ("lightning.Fabric", "lightning.Trainer", "pytorch_lightning.Trainer")
_NORM = "tensors norm_type error_if_nonfinite foreach"
_HEAD = "weight bias targets temperature chunk_size final_logit_softcapping logit_scale"
_TWO_HEADS = (
    "ctx student_hidden student_weight student_bias teacher_hidden teacher_weight teacher_bias beta temperature "
    "student_logit_scale student_final_logit_softcapping teacher_logit_scale teacher_final_logit_softcapping"
)
PATCHES = (
    Patch(
        {
            "torch.nn.utils.clip_grad._get_total_norm": Takes(_NORM, f"{_NORM} dtype"),
            "torch.nn.utils.clip_grad._clip_grads_with_norm_": Takes("parameters ..."),
        },
        _SHARDED,
        "`clip_grad_norm_` then works on all shards at once, and reads nothing from the device",
        IfChanged.SLOWER,
    ),
    Patch(
        {
            "torch.optim.Optimizer.add_param_group": _ANY,
            "torch.optim.Optimizer.load_state_dict": Takes("self state_dict ..."),
        },
        _SHARDED,
        "An optimizer of a parallel model keeps only this rank's shards of the state that it makes or loads",
    ),
    Patch(
        {"torch.Tensor.data": Has("__get__ __set__")},
        "From the first model with several ranks, `dtype` or `offload`",
        "An assignment to it would go past split tensors and compute copies",
    ),
    Patch(
        dict.fromkeys(
            ("torch.optim.optimizer.register_optimizer_step_pre_hook", "torch.optim.Optimizer.profile_hook_step"), _ANY
        ),
        _SHARDED,
        "To wrap the `step` of a class that updates a parallel model, and to keep the weights of postponed logits",
    ),
    Patch(
        {
            "torch.nn.modules.module.register_module_module_registration_hook": _ANY,
            "torch.nn.modules.module.register_module_parameter_registration_hook": _ANY,
        },
        _SHARDED,
        "To refuse new parameters in a sharded model, and DDP around one",
    ),
    Patch(
        {"torch.autograd.backward": Takes("tensors ...")},
        "From the first model in float16",
        "To check that the whole loss is scaled",
    ),
    Patch(
        {"torch.nn.attention.flex_attention.flex_attention": Takes("query key value ...")},
        "From the first plan, wherever it has been imported",
        "To run it on split tensors. The [fused kernels](rules.md#gpu-kernels) of other libraries are wrapped likewise",
    ),
    Patch(
        dict.fromkeys(PEFT_ENTRIES, _ANY),
        "From `from_pretrained`, or from a `compile` or `shard` if peft is imported",
        "To split the adapters that are added to a sharded model",
    ),
    Patch(
        {"peft.tuners.lora.ParamWrapper.forward": Takes("self x * **")},
        "From the first model with LoRA on a bare parameter",
        "To run LoRA on split experts",
    ),
    Patch(
        {
            "transformers.Trainer._save_optimizer_and_scheduler": Takes("self output_dir"),
            "transformers.Trainer._load_optimizer_and_scheduler": Takes("self checkpoint"),
            "transformers.Trainer._load_from_checkpoint": Takes("self resume_from_checkpoint model"),
        },
        "In `autotp.trainer`'s subclass",
        "The optimizer's files would hold one rank's shards",
    ),
    Patch(
        {"transformers.TrainingArguments._setup_devices": Has(), "transformers.TrainingArguments._n_gpu": Has()},
        "In the arguments of an `autotp.trainer`",
        "To start neither `DataParallel` nor DeepSpeed",
    ),
    Patch(
        {"accelerate.Accelerator._models": Has("append"), "accelerate.Accelerator._optimizers": Has("append")},
        "In an `autotp.accelerator`",
        "To save and load them as autotp's checkpoints",
    ),
    Patch(
        {
            "lightning.fabric.strategies.DDPStrategy._backward_sync_control": Has(),
            "lightning.fabric.strategies.strategy._BackwardSyncControl.no_backward_sync": Takes("self module enabled"),
        },
        "In an `autotp.strategy` for `Fabric`",
        "To hold back gradients as `no_sync` does",
    ),
    Patch(
        {f"{name}.__init__": _ANY for name in LIGHTNING_CLASSES},
        "From the first `autotp.strategy`, and under `autotp run`",
        "Each of them needs a strategy of its own class",
    ),
    Patch(
        {"lightning.pytorch.strategies.DDPStrategy._layer_sync": Has()},
        "In an `autotp.strategy` for `Trainer`",
        "It is read, to refuse `sync_batchnorm`",
    ),
    Patch(
        {
            "accelerate.utils.operations.torch": Has("distributed"),
            "torchmetrics.utilities.distributed.torch": Has("distributed"),
            "sentence_transformers.util.distributed.torch": Has("distributed"),
            "sentence_transformers.util.distributed.dist": Has("all_gather"),
            **{f"accelerate.PartialState.{name}": Has() for name in _OF_ACCELERATES_STATE},
            **{
                f"transformers.training_args.TrainingArguments.{name}": Has()
                for name in ("world_size", "process_index")
            },
        },
        "From the first tp or cp above 1, once the library is imported",
        "A tp group [counts as one process](trainer.md#a-tp-group-is-one-process), also in accelerate's "
        "`num_processes` and `process_index`",
    ),
    Patch(
        {"accelerate.data_loader.DataLoaderShard.__iter__": Takes("self")},
        "From the first loader that autotp's `Accelerator` prepares",
        "A tp group takes its first rank's random state before each training batch",
    ),
    Patch(
        {
            "sentence_transformers.base.trainer.distributed_evaluation": Takes("model ..."),
            "sentence_transformers.base.model_card.BaseModelCardData.to_dict": Takes("self ..."),
        },
        "From the first `autotp.trainer` of a class of sentence-transformers'",
        "Every rank runs the evaluator, and none runs a forward alone for the model card",
    ),
    Patch(
        {
            "transformers.trainer.Trainer.__new__": _ANY,
            "accelerate.Accelerator.__new__": _ANY,
            "accelerate.PartialState.__init__": Takes("self cpu **"),
            "transformers.modeling_utils.PreTrainedModel.from_pretrained": Takes("pretrained_model_name_or_path ..."),
        },
        "Under `autotp run`",
        "To [take the program over](run.md)",
    ),
    Patch(
        {"torch.Tensor.backward": _ANY, "torch.distributed.run.run": Takes("args"), "subprocess.Popen.__init__": _ANY},
        "Under `autotp run`",
        "To stop a program that trains without autotp, and to take over a script that it starts",
    ),
    Patch(
        {
            "trl.trainer.dpo_trainer.DPOTrainer._precompute_ref_logps": Takes("self dataset ..."),
            "trl.trainer.kto_trainer.KTOTrainer._precompute_ref_logps": Takes("self dataset ..."),
        },
        "In `autotp.trainer`'s subclass, with `precompute_ref_log_probs`",
        "Only rank 0 would write the file that all read",
    ),
    Patch(
        {
            "trl.trainer.utils._ChunkedLogProbFunction": Takes(
                f"ctx last_hidden {_HEAD}",
                f"ctx hidden {_HEAD} outputs",
                f"ctx hidden {_HEAD} outputs support_ids score_ids",
                f"ctx hidden {_HEAD} outputs support_ids score_ids vocab_size",
            ),
            "trl.trainer.distillation_trainer.ChunkedDivergenceFunction": Takes(_TWO_HEADS, f"{_TWO_HEADS} vocab_size"),
        },
        "From the first `autotp.trainer` of a class of trl's that uses it",
        "To compute on each rank's part of the vocabulary",
        IfChanged.SLOWER,
    ),
    Patch(
        {
            "trl.trainer.utils._fused_logprob_entropy": Takes("logits index temperature row_mask"),
            "trl.trainer.utils._supports_trl_loss_kernel": Takes("logits ..."),
            "trl.trainer.utils.selective_log_softmax": Takes("logits ..."),
        },
        "From the first postponed logits, if trl is imported",
        "To take log-probabilities without making the logits",
        IfChanged.SLOWER,
    ),
    Patch(
        {
            "trl.generation.vllm_generation.VLLMGeneration.sync_weights": _ANY,
            "trl.generation.vllm_generation.VLLMGeneration._iter_named_params": Takes("self"),
        },
        "From the first `autotp.trainer` with vLLM",
        "One rank sends whole weights",
    ),
    Patch(
        {
            "torch.optim.optimizer._foreach_supported_types": Has("append"),
            "torch.utils._foreach_utils._foreach_supported_types": Has("append"),
        },
        "From import",
        "They gain autotp's classes of tensors, so that optimizers and clipping keep their many-tensor kernels",
        IfChanged.SLOWER,
    ),
    Patch(
        {"torch.library.custom_op": _ANY, "torch._inductor.lowering.register_lowering": _ANY},
        "From import, or from the first compilation",
        "They add autotp's own ops, whose namespaces begin with `autotp`",
    ),
    Patch(
        {"torch.backends.mha.set_fastpath_enabled": _ANY},
        "During a forward",
        "It is turned off, since a whole layer as one op could not be split",
    ),
    Patch(
        {"transformers.utils.output_capturing._active_collector": Has("compiling global_var get")},
        "During a compiled block",
        "It collects attentions and router logits in a way that Dynamo can trace",
        IfChanged.SLOWER,
    ),
    Patch(
        dict.fromkeys(("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config"), Has("patch")),
        "While autotp compiles",
        "More recompilations and guards are allowed, and backward and collectives keep their order and types",
    ),
    Patch(
        {"torch._C._dynamo.eval_frame._set_lru_cache": Has()},
        "From the first compiled block",
        "Dynamo tries its oldest graphs first, so that a checkpoint runs a call again in the same graph",
    ),
    Patch(
        {"torch._dynamo.utils._get_dynamo_config_for_logging": _ANY},
        "While autotp compiles, before torch 2.13",
        "It would log an error about those settings",
        IfChanged.LEFT_OUT,
    ),
    Patch(
        {
            "torch.nn.attention.flex_attention.flex_attention_hop": _ANY,
            "torch.nn.attention.flex_attention._validate_device": _ANY,
            "torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": Has(),
        },
        "While autotp plans",
        "Plain attention stands in for FlexAttention, on any device",
    ),
    Patch(
        {"torch.nn.functional.scaled_dot_product_attention": Has()},
        "While autotp predicts costs",
        "On a CPU, attention with narrow values then keeps what it would on a GPU",
    ),
    Patch(
        {"torch.distributed.distributed_c10d._world": Has("group_count")},
        "While autotp makes its process groups",
        "A rank makes only its own groups, and must count the others, since torch names a group by the count",
    ),
    Patch({"threading.Thread": Has()}, "With several ranks", "Two daemon threads end a [job that hangs](clusters.md)"),
    Patch({"sys.meta_path": Has()}, "With tp or cp above 1, and under `autotp run`", "To see those libraries imported"),
    Patch({"sys.excepthook": _ANY}, _SHARDED, "To say what a rank held when it ran out of memory"),
    Patch(
        {"os.environ": Has()},
        "Where ranks share a GPU, and with more than 8 ranks",
        "`NCCL_HOSTID`, since NCCL refuses two ranks on one GPU; `TORCH_GLOO_LAZY_INIT`, so that few pairs connect",
    ),
)
PATCH_OF = {target: patch for patch in PATCHES for target in patch.targets}


class _Checked(NamedTuple):
    value: Any  # what the name held when it was checked, or the wrapper that was then put there
    is_as_expected: bool
    is_wrapper: bool = False


_MISSING = object()
_seen: dict[str, _Checked] = {}


def wrap(target: str, wrapper_of: Callable[[Any], Any], if_changed: Callable[[Any], Any] | None = None) -> bool:
    """Check a name, and replace it for good by ``wrapper_of(its value)``. Returns whether it was as expected.

    ``if_changed`` makes the wrapper for a function that has changed, if the patch only saves work.
    """
    is_as_expected = check(target)
    seen = _seen[target]
    make = wrapper_of if is_as_expected else if_changed if callable(seen.value) else None
    if make and not seen.is_wrapper:
        wrapper = make(seen.value)
        owner, _, name = target.rpartition(".")
        setattr(_resolved(owner), name, wrapper)
        _seen[target] = _Checked(wrapper, is_as_expected, is_wrapper=True)
    return is_as_expected


def check(target: str, instance: object = None) -> bool:
    """Whether a name is as expected. If not, this raises or warns, as the list says. A second call is cheap.

    ``instance`` is for an attribute that a constructor sets.
    """
    patch = PATCH_OF[target]
    owner, _, name = target.rpartition(".")
    value = getattr(_resolved(owner) if instance is None else instance, name, _MISSING)
    if target in _seen and _seen[target].value is value:
        return _seen[target].is_as_expected
    difference = "is missing" if value is _MISSING else patch.targets[target].difference(value)
    if difference:
        _report(f"{target} {difference}", target.partition(".")[0], patch.if_changed)
    if instance is None:
        _seen[target] = _Checked(value, is_as_expected=not difference)
    return not difference


def check_all(prefix: str, instance: object = None) -> None:
    """Check every name in the list that begins with ``prefix``."""
    for target in targets_in(prefix):
        check(target, instance)


def targets_in(prefix: str) -> list[str]:
    return [target for target in PATCH_OF if target.startswith(f"{prefix}.")]


@functools.cache
def _resolved(owner: str) -> Any:
    try:
        return pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return _MISSING


def _report(difference: str, library: str, outcome: IfChanged) -> None:
    if outcome is IfChanged.REFUSED:
        raise unsupported(library, difference)
    if outcome is IfChanged.SLOWER:
        warnings.warn(
            f"autotp: in {library} {importlib.metadata.version(library)}, {difference}, so {library}'s own code runs "
            f"there, on whole tensors. That is right, but takes longer or more memory. The newest {library} that "
            f"autotp knows is {SUPPORTED[library].split()[-1]}",
            SlowPathWarning,
            stacklevel=4,
        )
