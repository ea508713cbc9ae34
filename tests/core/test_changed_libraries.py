"""Each private name that autotp wraps is taken away, and given one more argument. Training is right, or refused."""

import copy
import re
import warnings

import peft
import pytest
import torch
import trl_runs
from changed_libraries import changed
from scripts import IDS, X, gradients, llama, mlp, seeded, weights
from testbed.ranks import as_under_torchrun
from torch import nn
from torch.nn.attention import flex_attention
from torch.optim.optimizer import register_optimizer_step_pre_hook
from trl.trainer.utils import selective_log_softmax

import autotp
from autotp.core.expectations import Takes
from autotp.core.layout import layout_of
from autotp.core.patches import PATCH_OF, IfChanged

SHORT = {"max_steps": 1, "eval_strategy": "no"}

# A use gives numbers from one plain process if ``options`` is ``None``, and must give the same from two ranks.


def parallel(model, options, compiled=False):
    if options is None:
        return model
    return (autotp.compile if compiled else autotp.shard)(model, inductor=False, **options)


def clipped_step(_, options):
    model = parallel(seeded(mlp), options)
    model(X).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    torch.optim.SGD(model.parameters(), 1.0).step()
    return weights(model)


def compiled_step(_, options):
    """trl's kernel gets the logits if they are on a GPU."""
    model = parallel(seeded(lambda: llama(num_hidden_layers=1)), options and options | {"lazy_logits": True}, True)
    selective_log_softmax(model(input_ids=IDS).logits, IDS).mean().backward()
    return gradients(model)


class Flex(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(4, 64), nn.Linear(64, 4)

    def forward(self, x):
        heads = self.into(x).view(1, len(x), 4, 16).transpose(1, 2)
        return self.out(flex_attention.flex_attention(heads, heads, heads).transpose(1, 2).flatten(2))


def flex_is_split(_, options):
    """On a CPU it has no backward, and these names only serve the plan."""
    return options is None or layout_of(parallel(Flex(), options | {"example_inputs": (X,)}).into.weight).is_split


def lora_on_a_parameter(_, options):
    config = peft.LoraConfig(target_modules=[], target_parameters=["2.weight"], init_lora_weights=False)
    model = parallel(seeded(lambda: peft.get_peft_model(mlp(), config)), options and options | {"example_inputs": (X,)})
    model(X).square().mean().backward()
    return gradients(model)


def with_accelerate(folder, options):
    if options is not None:
        autotp.accelerator(**options)
    return clipped_step(folder, options)


def with_fabric(folder, options):
    if options is not None:
        pytest.importorskip("lightning").Fabric(accelerator="cpu", strategy=autotp.strategy(**options))
    return clipped_step(folder, options)


def with_lightning(folder, options):
    import test_lightning

    return test_lightning.on_ranks(test_lightning.with_trainer, folder / "saved", options)


def with_trl(name, **changes):
    return lambda folder, options: trl_runs.run(name, folder, 1, options, **SHORT, **copy.deepcopy(changes))[1]


def with_vllm(**changes):
    return lambda folder, options: trl_runs.run_with_vllm(folder, 1, options, **SHORT, **copy.deepcopy(changes))[1:]


# The first pattern that a name matches gives the use that needs the name.
USES = {
    "flex_attention": flex_is_split,
    r"^torch\._dynamo|_active_collector|_fused_logprob|_supports_trl|selective_log": compiled_step,
    r"^torch\.": clipped_step,
    "ParamWrapper": lora_on_a_parameter,
    r"^accelerate\.": with_accelerate,
    "_layer_sync": with_lightning,
    r"^lightning\.": with_fabric,
    r"^transformers\.Train|_ChunkedLogProb": with_trl("DPO"),
    "dpo_trainer": with_trl("DPO", precompute_ref_log_probs=True),
    "kto_trainer": with_trl("KTO", precompute_ref_log_probs=True),
    "distillation_trainer": with_trl("Distillation"),
    "save_lora_adapter": with_vllm(serves_adapters=True, peft_config=peft.LoraConfig(target_modules=["q_proj"])),
    "vllm_generation": with_vllm(),
}
CAME_WITH_TRL = {"ChunkedDivergenceFunction": "1.16", "save_lora_adapter": "1.21"}


def use_of(target):
    return next(use for pattern, use in USES.items() if re.search(pattern, target))


def cases():
    """trl promises nothing about the names inside its modules, whatever they begin with."""
    for target, patch in PATCH_OF.items():
        if re.search(r"\._(?!_)|^trl\.|ParamWrapper", target):
            marks = trl_runs.needs_trl(CAME_WITH_TRL.get(target.rpartition(".")[2], "1.14"))
            yield pytest.param(target, False, marks=marks, id=f"{target} is gone")
            if isinstance(patch.targets[target], Takes):
                marks = [marks, pytest.mark.slow] if target.startswith("trl.") else marks
                yield pytest.param(target, True, marks=marks, id=f"{target} takes one more")


def outcome(target, takes_one_more, folder):
    """The use's numbers or its refusal, and autotp's warnings."""
    steps = []
    with (
        as_under_torchrun(),
        register_optimizer_step_pre_hook(lambda *_: steps.append(1)),
        warnings.catch_warnings(record=True) as caught,
        changed(target, takes_one_more),
    ):
        warnings.filterwarnings("always", category=autotp.SlowPathWarning)
        try:
            result = use_of(target)(folder, {"tp": 2})
        except ImportError as error:
            assert not steps
            result = error
    return result, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("target", "takes_one_more"), list(cases()))
def test_training_is_right_or_refused(ranks, tmp_path, target, takes_one_more):
    patch, library = PATCH_OF[target], target.partition(".")[0]
    is_noticed = not (takes_one_more and patch.targets[target].forms[0][-1] == "...")
    results = ranks(2, outcome, target, takes_one_more, tmp_path)
    if is_noticed and patch.if_changed is IfChanged.REFUSED:
        for refusal, _ in results:
            assert re.match(rf"autotp supports {library} \d.*{target}", str(refusal)), refusal
        return
    (ours, told), _ = results
    torch.testing.assert_close(ours, use_of(target)(tmp_path, None), rtol=1e-4, atol=1e-5)
    assert any(target in message for message in told) == (is_noticed and patch.if_changed is IfChanged.SLOWER)
