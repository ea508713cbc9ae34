"""Train with one of trl's trainers, in one plain process or on ranks. ``options`` are autotp's, or ``None``."""

import contextlib
import copy
import pathlib
import warnings
from unittest import mock

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
from packaging.version import Version
from scripts import llama, seeded
from testbed.ranks import as_under_torchrun
from tokenizers import Tokenizer, models, pre_tokenizers
from trl.generation import vllm_generation

import autotp
from autotp.core.layout import layout_of

TRL = Version(trl.__version__)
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
    has_adapter = changes.pop("has_adapter", False)
    if has_adapter:
        model = with_trained_adapter(model)
    if has_adapter and options is not None:  # the trainer gets a model that is already split
        model, options = autotp.compile(model, inductor=False, **options), {}
    if name == "DPO":
        parts["ref_model"] = None if has_adapter or "peft_config" in changes else other_llama()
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
    if changes.pop("two_teachers", False):  # most micro-batches of a rank have no row for the second
        parts["teacher_model"] = {"a": other_llama(), "b": other_llama(hidden_size=16)}
        rows["teacher_id"] = ["b" if n % 7 == 1 else "a" for n in range(24)]
    if "peft_config" in changes:
        parts["peft_config"] = changes.pop("peft_config")
    settings = {"per_device_train_batch_size": 4 // dp, "per_device_eval_batch_size": 4 // dp, "num_train_epochs": 1}
    settings |= {"gradient_accumulation_steps": 2, "learning_rate": 0.1, "optim": "sgd", "logging_steps": 1}
    settings |= {"eval_strategy": "epoch", "save_strategy": "no", "bf16": False, "use_cpu": True, "disable_tqdm": True}
    cls = getattr(trl, f"{name}Trainer")
    if options is not None:
        cls = autotp.trainer(cls, **options if has_adapter else options | {"inductor": False})
    data = datasets.Dataset.from_dict(rows)
    args = getattr(trl, f"{name}Config")(str(folder), **settings | changes)
    trainer = cls(
        model, args=args, train_dataset=data, eval_dataset=data.select(range(4)), processing_class=tokenizer(), **parts
    )
    if "max_completion_length" in changes and "use_vllm" not in changes:
        with_fixed_draws(trainer.model)
    return trainer


def run(name, folder, dp=1, options=None, compiled=False, **changes):
    seen = []
    trainer = make(name, folder, dp, options, seen, **changes)
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    others += getattr(trainer, "reward_funcs", [])[1:]
    for model in filter(None, [trainer.model, *others] if options is not None else []):
        model._autotp.context.compiled = compiled
        is_split = layout_of(model.get_submodule("model").get_parameter(_matrix_of(model))).is_split
        assert is_split or not options.keys() & {"tp", "zero"}
    trainer.train()
    history = [{key: each[key] for key in METRICS if key in each} for each in trainer.state.log_history]
    return history, {name: value.clone() for name, value in trainer.model.state_dict().items()}, seen


def _matrix_of(model):
    return next(name for name, _ in model.get_submodule("model").named_parameters() if "up_proj" in name)


def on_ranks(*args, **kwargs):
    warnings.filterwarnings("ignore", "autotp: graph break")
    with as_under_torchrun():
        return run(*args, **kwargs)


def require_same_run(ours, theirs):
    assert len(ours[0]) > 1
    for our_metrics, their_metrics in zip(ours[0], theirs[0], strict=True):
        assert our_metrics == pytest.approx(their_metrics, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-5, check_device=False)


def needs_trl(version):
    return pytest.mark.skipif(TRL.release < Version(version).release, reason=f"it came with trl {version}")


def with_trained_adapter(model):
    """Only the last row of one matrix is not zero, so only one rank's shard shows that the adapter was trained."""
    model = seeded(lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"])))
    with torch.no_grad():
        model.get_submodule("model.model.layers.0.mlp.up_proj").lora_B["default"].weight[-1] = 1
    return model


class Server:
    """Stands for trl's client of a vLLM server. It keeps what each sync gave it, and its completions are fixed."""

    def __init__(self, serves_adapters):
        self.serves_adapters = serves_adapters
        self.syncs = []

    def __getattr__(self, name):
        return mock.Mock()

    def get_server_info(self):
        adapters = {"max_lora_rank": 8, "max_loras": 2} if self.serves_adapters else None
        return {"lora_config": adapters, "parallel_config": {"data_parallel_size": 1}}

    def update_named_params(self, metadata, weights):
        self.syncs.append({name: weight.clone() for name, weight in weights})
        assert [(name, list(weight.shape)) for name, weight in self.syncs[-1].items()] == [
            (name, shape) for name, _, shape in metadata
        ]

    def load_lora_adapter(self, name, folder):
        self.syncs.append(safetensors.torch.load_file(pathlib.Path(folder, "adapter_model.safetensors")))

    def generate(self, prompts, n, **_):
        completions = [[prompt[0], 9 + draw, 5] for prompt in prompts for draw in range(n)]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": [[[0.0]] * 3] * len(completions)}


@contextlib.contextmanager
def vllm_server(serves_adapters=False):
    server = Server(serves_adapters)
    with mock.patch.multiple(
        vllm_generation, VLLMClient=lambda **_: server, is_vllm_available=lambda min_version=None: not min_version
    ):
        yield server


VLLM = {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_correction": False, "beta": 0.0}


def run_with_vllm(folder, dp=1, options=None, serves_adapters=False, **changes):
    """As ``run``, with the server's syncs in place of the prompts."""
    with vllm_server(serves_adapters) as server, as_under_torchrun() if options else contextlib.nullcontext():
        return *run("GRPO", folder, dp, options, **VLLM | changes)[:2], server.syncs
