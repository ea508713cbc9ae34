"""trl's trainers, against the same classes in one plain process."""

import copy
import math
import types
import warnings

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from packaging.version import Version
from scripts import SETTINGS, llama, seeded
from testbed.ranks import as_under_torchrun
from tokenizers import Tokenizer, models, pre_tokenizers
from trl.generation import vllm_generation

import autotp
from autotp.core.layout import layout_of
from autotp.frontends.trainer import trl_heads, trl_support

PROMPTS = [f"{n + 10} {n + 30} " for n in range(24)]
GOOD, BAD = ([f"{(n * step) % 60 + 2} {n + 2} 7" for n in range(24)] for step in (3, 5))
ONLINE = {"max_completion_length": 3, "shuffle_dataset": False}
METRICS = ("loss", "grad_norm", "entropy", "reward", "rewards/margins", "kl", "eval_loss", "mean_token_accuracy")


def tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def other_llama(cls=transformers.LlamaForCausalLM, **changes):
    torch.manual_seed(1)
    return cls(llama(**changes).config)


def with_fixed_draws(model):
    """Each dp rank would sample from a stream of its own. These completions depend on the row and the weights alone."""

    def generate(input_ids, **options):
        options["generation_config"] = copy.deepcopy(options["generation_config"])
        options["generation_config"].do_sample = False
        ids = stock(input_ids=input_ids, **options)
        sequences = getattr(ids, "sequences", ids)
        sequences[1::2, -2] = 9
        return ids

    stock, model.generate = model.generate, generate


def make(name, folder, dp=1, options=None, seen=None, **changes):
    """An epoch is three steps of two micro-batches of four rows."""

    def reward(prompts, completion_ids, **_):
        seen.extend(prompts[::2])
        return [float(sum(ids) % 7) for ids in completion_ids]

    model, parts = seeded(llama), {}
    rows = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
    if name == "DPO":
        parts["ref_model"] = None if "peft_config" in changes else other_llama()
    if name == "KTO":
        rows = {"prompt": PROMPTS, "completion": GOOD, "label": [n % 3 == 0 for n in range(24)]}
        parts["ref_model"], changes = other_llama(), changes | {"loss_type": "apo_zero_unpaired"}
    if name == "Reward":
        model = other_llama(transformers.LlamaForSequenceClassification, num_labels=1)
    if name in ("GRPO", "RLOO"):
        rows, changes = {"prompt": PROMPTS[:12]}, ONLINE | {"num_generations": 2, "beta": 0.1} | changes
        if options is None:
            model.save_pretrained(folder / "reference")
        model.config.name_or_path = str(folder / "reference")  # the trainer loads it from there
        parts["reward_funcs"] = [reward, other_llama(transformers.LlamaForSequenceClassification, num_labels=1)]
        parts["reward_processing_classes"] = [None, tokenizer()]
    if name == "Distillation":
        rows, parts["teacher_model"], changes = {"prompt": PROMPTS}, other_llama(), ONLINE | changes
        del changes["shuffle_dataset"]
    if "peft_config" in changes:
        parts["peft_config"] = changes.pop("peft_config")
    settings = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 4 // dp, "num_train_epochs": 1}
    settings |= {"gradient_accumulation_steps": 2, "learning_rate": 0.1, "optim": "sgd", "logging_steps": 1}
    settings |= {"eval_strategy": "epoch", "save_strategy": "no", "bf16": False, "use_cpu": True, "disable_tqdm": True}
    cls = getattr(trl, f"{name}Trainer")
    if options is not None:
        cls = autotp.trainer(cls, inductor=False, **options)
    data = datasets.Dataset.from_dict(rows)
    args = getattr(trl, f"{name}Config")(str(folder), **settings | changes)
    trainer = cls(
        model, args=args, train_dataset=data, eval_dataset=data.select(range(4)), processing_class=tokenizer(), **parts
    )
    if "max_completion_length" in changes:
        with_fixed_draws(trainer.model)
    return trainer


def run(name, folder, dp=1, options=None, compiled=False, **changes):
    seen = []
    trainer = make(name, folder, dp, options, seen, **changes)
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    others += getattr(trainer, "reward_funcs", [])[1:]
    for model in filter(None, [trainer.model, *others] if options else []):
        model._autotp_context.compiled = compiled
        assert layout_of(model.get_submodule("model").get_parameter(_matrix_of(model))).is_split
    trainer.train()
    history = [{key: each[key] for key in METRICS if key in each} for each in trainer.state.log_history]
    return history, {name: value.clone() for name, value in trainer.model.state_dict().items()}, seen


def _matrix_of(model):
    return next(name for name, _ in model.get_submodule("model").named_parameters() if "up_proj" in name)


def on_ranks(*args, **kwargs):
    warnings.filterwarnings("ignore", "autotp: graph break")
    with as_under_torchrun():
        return run(*args, **kwargs)


CASES = {
    "DPO": ("DPO", {}),
    "DPO, synced": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "DPO, precomputed": ("DPO", {"precompute_ref_log_probs": True}),
    "DPO, LoRA": ("DPO", {"peft_config": peft.LoraConfig(target_modules=["q_proj", "up_proj"])}),
    **{name: (name, {}) for name in ("KTO", "Reward", "GRPO", "RLOO", "Distillation")},
}
QUICK = [("DPO, synced", "tp"), ("GRPO", "tp"), ("Distillation", "stage 3")]


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        pytest.param(case, setting, marks=[] if (case, setting) in QUICK else pytest.mark.slow)
        for case in CASES
        for setting in ("tp", "stage 3", "cp")
    ],
)
def test_a_trainer_follows_one_process(ranks, tmp_path, case, setting):
    if case == "Distillation" and Version(trl.__version__) < Version("1.16"):
        pytest.skip("it reads the head's shard, and is warned")
    (name, changes), (world, options) = CASES[case], SETTINGS[setting]
    dp = world // options.get("tp", options.get("cp", 1))
    history, weights, seen = run(name, tmp_path, **copy.deepcopy(changes))
    results = ranks(world, on_ranks, name, tmp_path, dp, options, **changes)
    assert len(history) == 5
    for ours, theirs in zip(results[0][0], history, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(results[0][1], weights, rtol=1e-4, atol=1e-5)
    assert sorted(prompt for result in results[:: world // dp] for prompt in result[2]) == sorted(seen)


def first_loss_in_bfloat16(folder):
    with as_under_torchrun():
        trainer = make("DPO", folder, options={"tp": 2}, bf16=True, max_steps=1, eval_strategy="no")
        trainer.ref_model.load_state_dict(trainer.model.state_dict())
        assert trainer.ref_model.lm_head.weight.dtype == torch.bfloat16
        return trainer.train().training_loss


@pytest.mark.slow
def test_a_reference_computes_as_the_policy_does(ranks, tmp_path):
    assert ranks(2, first_loss_in_bfloat16, tmp_path)[0] == pytest.approx(math.log(2), abs=1e-6)


def heads():
    """Uneven pieces, a bias, a cap, and lists of words."""

    from trl.kernels import ChunkedLogProbFunction
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def make():
        return torch.nn.Sequential(torch.nn.Embedding(131, 8), torch.nn.Linear(8, 131))

    plain = seeded(make), make().requires_grad_(False)
    split = [autotp.shard(copy.deepcopy(model), 2, example_inputs=(torch.arange(4),)) for model in plain]
    assert layout_of(split[0][1].weight).placement.cut
    x, other = torch.randn(2, 9, 8)
    targets = torch.cat([plain[0][1](x).argmax(1)[:4], torch.tensor([0, 65, 66, 130, 7])])
    support = torch.stack([targets, (targets + 70) % 131, torch.full((9,), -1)], 1)
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

    def results(models, log_probabilities, divergence):
        student, teacher = (model[1] for model in models)
        head = (x.clone().requires_grad_(), student.weight, student.bias)
        found = []
        for words in ((None, None), (support, support[:, 1:])):
            found += log_probabilities.apply(*head, targets, 0.7, 64, 3.0, 1.5, outputs, *words)
        for beta in (0.0, 0.3, 1.0):
            found += divergence.apply(*head, other, teacher.weight, teacher.bias, beta, 0.7, 1.5, 3.0, 1.0, None)
        sum(found[index].square().sum() for index in (0, 1, 6, 11, 12, 14, 16)).backward()
        return found, head[0].grad, autotp.get_full_grad(student.weight), autotp.get_full_grad(student.bias)

    expected = results(plain, ChunkedLogProbFunction, ChunkedDivergenceFunction)
    got = results(split, trl_heads.LogProbabilities(None), trl_heads.Divergence(None))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(Version(trl.__version__) < Version("1.17"), reason="it calls the kernels as they are from 1.17 on")
def test_the_split_vocabulary_gives_trls_numbers(ranks):
    ranks(2, heads)


def weights_for_vllm(options):
    def make():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    received = {}
    client = types.SimpleNamespace(reset_prefix_cache=lambda: None)
    client.update_named_params = lambda metadata, weights: received.update(weights)
    model = autotp.shard(seeded(make), **options)
    accelerator = types.SimpleNamespace(is_main_process=dist.get_rank() == 0, state=types.SimpleNamespace())
    generation = object.__new__(vllm_generation.VLLMGeneration)
    backend = types.SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad())
    vars(generation).update(model=model, mode="server", accelerator=accelerator, vllm_client=client, _dist=backend)
    generation._weight_metadata = None
    trl_support.send_whole_weights(types.SimpleNamespace(vllm_generation=generation), model, model._autotp_context.mesh)
    generation.sync_weights()
    if dist.get_rank() == 0:
        assert {type(weight) for weight in received.values()} == {torch.Tensor}
        torch.testing.assert_close(received, dict(seeded(make).merge_and_unload().state_dict()))


@pytest.mark.parametrize("setting", ["tp", "stage 3"])
def test_vllm_gets_whole_merged_weights(ranks, setting):
    world, options = SETTINGS[setting]
    ranks(world, weights_for_vllm, options)
