"""Several ranks on CUDA tensors and NCCL, against one plain process. One GPU is enough: the ranks then share it.

With ``--rehearse`` they run on a CPU too.
"""

import contextlib
import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from testbed import compare
from testbed.ranks import as_under_torchrun
from torch.nn.attention import SDPBackend, sdpa_kernel

import autotp
from autotp.core.mesh import local_device

pytestmark = pytest.mark.gpu(rehearses=True)
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}


def build(name="llama", dtype=torch.float32, **sizes):
    torch.backends.cudnn.allow_tf32 = False
    model, batch = compare.build(name, **sizes)
    batch = {key: x.to(local_device(), dtype if x.is_floating_point() else x.dtype) for key, x in batch.items()}
    return model.to(local_device(), dtype), batch


def tokens(seed, rows=4, length=16):
    ids = torch.randint(3, 256, (rows, length), generator=torch.Generator().manual_seed(seed)).to(local_device())
    return {"input_ids": ids, "labels": ids}


def assert_near(model, reference, ours, theirs, tolerance):
    """By norm, since 16-bit kernels round single elements differently."""
    expected = {name: theirs(p).float() for name, p in reference.named_parameters() if theirs(p) is not None}
    floor, parameters = 1e-2 * max(x.norm() for x in expected.values()), dict(model.named_parameters())
    for name, x in expected.items():
        error = (ours(parameters[name]).to(x) - x).norm() / max(x.norm(), floor)
        assert error < tolerance, f"{name}: relative error {error:.1e}"


def same_gradients(reference, batch, dtype, compiled=True, **options):
    tp = dist.get_world_size() // options.get("cp", options.get("ep", 1))
    options |= {"plan": options["plan"](reference)} if "plan" in options else {}
    model = (autotp.compile if compiled else autotp.shard)(copy.deepcopy(reference), tp, **options)
    for each in (model, reference):
        each(**batch).loss.backward()
    assert_near(model, reference, autotp.get_full_grad, lambda p: p.grad, TOLERANCES[dtype])
    assert compare.parameter_share(model, reference) < 0.8


def architecture(name, dtype, **options):
    same_gradients(*build(name, dtype), dtype, **options)


CP, EP = {"cp": 2, "zero": 3}, {"ep": 2, "zero": 3}
ARCHITECTURES = {
    "llama": ("llama", torch.bfloat16, {}),
    "llama in float32": ("llama", torch.float32, {"inductor": False}),
    "llama in float16": ("llama", torch.float16, {"inductor": False}),
    "llama uncompiled": ("llama", torch.bfloat16, {"compiled": False}),
    "llama sequence-parallel": ("llama", torch.bfloat16, {"sequence_parallel": True}),
    "llama in chunks": ("llama", torch.bfloat16, {"chunks": 2}),
    "llama sequence-parallel in chunks": ("llama", torch.bfloat16, {"sequence_parallel": True, "chunks": 2}),
    "mixtral": ("mixtral", torch.float32, {"inductor": False}),
    "mixtral in bfloat16": ("mixtral", torch.bfloat16, {}),
    "llama under cp": ("llama", torch.bfloat16, CP),
    "llama under cp, uncompiled": ("llama", torch.float32, CP | {"compiled": False}),
    "gemma2 under cp": ("gemma2", torch.bfloat16, CP | {"inductor": False}),
    "mixtral under ep": ("mixtral", torch.bfloat16, EP),
    "mixtral under ep in float32": ("mixtral", torch.float32, EP | {"inductor": False}),
    "mixtral under cp and ep": ("mixtral", torch.bfloat16, CP | EP | {"inductor": False}),
    "llama recomputed": ("llama", torch.bfloat16, {"recompute": 0.5}),
    "gemma2": ("gemma2", torch.bfloat16, {"inductor": False}),
    "bert": ("bert", torch.float32, {"inductor": False}),
    "t5": ("t5", torch.float32, {"inductor": False}),
    "vit": ("vit", torch.float32, {"inductor": False}),
    "whisper": ("whisper", torch.bfloat16, {"inductor": False}),
}


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_gradients(ranks, case):
    name, dtype, options = ARCHITECTURES[case]
    ranks(2, architecture, name, dtype, **options)


def test_whole_experts_within_tp(ranks):
    ranks(4, architecture, "mixtral", torch.bfloat16, **EP)


def gathered_keys(dtype, is_padded):
    """One key head cannot be traded, so a stripe of queries attends to blocks of all keys."""
    batch = tokens(0, 2, 131)
    if is_padded:
        batch["attention_mask"] = (torch.arange(131, device=local_device()) < 120).expand(2, -1)
    same_gradients(build(dtype=dtype, kv_heads=1)[0], batch, dtype, inductor=False, **CP)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cp_with_gathered_keys(ranks, dtype, is_padded):
    ranks(2, gathered_keys, dtype, is_padded)


def test_one_key_head_under_tp_and_cp(ranks):
    ranks(4, gathered_keys, torch.bfloat16, False)


def on_kernel(kernel):
    """A CPU has only one."""
    backend = getattr(SDPBackend, f"{kernel}_ATTENTION")
    return sdpa_kernel(backend) if torch.cuda.is_available() else contextlib.nullcontext()


def short_rows(kernel):
    """Some of these lengths leave a rank a chunk of one token."""
    for length in range(3, 8):
        with on_kernel(kernel):
            reference = build(dtype=torch.bfloat16, kv_heads=1, heads=1 if kernel == "EFFICIENT" else 8)[0]
            same_gradients(reference, tokens(0, 2, length), torch.bfloat16, compiled=False, **CP)


def with_whole_projections(reference):
    plan = autotp.plan(reference, 2)
    for letter in "qkv":
        plan[f"*.{letter}_proj.*"] = "replicated"
    return plan


def heads_of_a_whole_attention(kernel, **options):
    """Forward attends with all heads, and backward with a view of this rank's."""
    with on_kernel(kernel):
        reference = build(dtype=torch.bfloat16, kv_heads=8)[0]
        same_gradients(reference, tokens(0, 2, 40), torch.bfloat16, plan=with_whole_projections, **options)


KERNELS = ["FLASH", "EFFICIENT", "CUDNN"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_short_rows_under_cp(ranks, kernel):
    ranks(2, short_rows, kernel)


@pytest.mark.parametrize("options", [{"compiled": False}, {"inductor": False}, {}], ids=["eager", "graph", "inductor"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_backward_of_some_heads(ranks, kernel, options):
    ranks(2, heads_of_a_whole_attention, kernel, **options)


def devices_under_offload():
    reference = build()[0]
    model = autotp.compile(copy.deepcopy(reference), zero=3, offload="cpu", inductor=False)
    assert model.device == model.model.device == local_device() and isinstance(model, type(reference))

    def own_loss(each, device):
        ids = tokens(0)["input_ids"].to(device)
        return torch.nn.functional.cross_entropy(each(ids).logits.flatten(0, 1), ids.flatten())

    own_loss(reference, local_device()).backward()
    settings = {"max_new_tokens": 3, "do_sample": False}
    prompt = tokens(0)["input_ids"]
    for device in (model.device, next(model.parameters()).device):
        model.zero_grad()
        own_loss(model, device).backward()
        assert_near(model, reference, autotp.get_full_grad, lambda p: p.grad, TOLERANCES[torch.float32])
        answer = model.generate(prompt.to(device), **settings)
        assert answer.device == device and answer.equal(reference.generate(prompt, **settings).to(device))
    assert copy.deepcopy(model).device == local_device()


class Indexed(torch.nn.Module):
    """Called with a wrong number of experts, it looks up rows past the end."""

    def __init__(self):
        super().__init__()
        self.count, self.weight = 4, torch.nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x, chosen, factors):
        weights = self.weight[torch.arange(4, device=x.device)][chosen]
        return torch.einsum("tk,tkio,ti->to", factors, weights, x)


def wrong_guesses_at_experts():
    model = torch.nn.Sequential(Indexed()).to(local_device())
    with pytest.raises(autotp.UsageError, match="found no experts"):
        autotp.shard(model, ep=2)
    assert torch.ones(2, device=local_device()).sum().item() == 2  # a failed assertion on a GPU would raise here


def padded():
    batch = tokens(0)
    mask = torch.ones_like(batch["input_ids"])
    mask[0, -5:] = 0
    same_gradients(build(dtype=torch.bfloat16)[0], batch | {"attention_mask": mask}, torch.bfloat16)


def many_rows():
    same_gradients(build()[0], tokens(0, 66, 63), torch.float32)


def recomputed():
    model, batch = build()
    model.gradient_checkpointing_enable()
    same_gradients(model, batch, torch.float32)


def under_autocast():
    with torch.autocast(local_device().type, torch.bfloat16):
        same_gradients(*build(), torch.bfloat16, inductor=False)


def dropout(exact_rng=False):
    reference, batch = build("gpt2", torch.bfloat16, dropout=0.2)
    torch.manual_seed(dist.get_rank())
    model = autotp.compile(reference, 2, exact_rng=exact_rng)
    losses = [compare.step(model, batch).item() for _ in range(3)]
    assert compare.all_ranks(losses) == [losses] * 2 and len(set(losses)) == 3


def exact_dropout():
    warnings.filterwarnings("ignore", category=autotp.SlowPathWarning)  # a fused kernel cannot draw a part of a mask
    dropout(exact_rng=True)


def generation():
    reference, batch = build("qwen2")
    model = autotp.compile(copy.deepcopy(reference).eval(), 2, inductor=False)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "use_cache": True}
    ours, theirs = (each.generate(batch["input_ids"][:1], **options) for each in (model, reference.eval()))
    assert ours.equal(theirs)
    replayed = model.generate(batch["input_ids"][:1], cache_implementation="static", **options)
    assert replayed.equal(theirs)


def different_batches():
    model = autotp.compile(build()[0], 2, inductor=False)
    optimizer = autotp.AdamW(model.parameters())
    compare.step(model, tokens(0))
    optimizer.step()
    before = [autotp.get_local_param(parameter).clone() for parameter in model.parameters()]
    with pytest.raises(autotp.UsageError, match="different batches"):
        for _ in range(3):
            compare.step(model, tokens(dist.get_rank()))
            optimizer.step()
    assert all(map(torch.equal, before, map(autotp.get_local_param, model.parameters())))


CASES = [padded, many_rows, recomputed, under_autocast, dropout, exact_dropout, generation, different_batches]


@pytest.mark.parametrize("case", [*CASES, devices_under_offload, wrong_guesses_at_experts])
def test_case(ranks, case):
    ranks(2, case)


@contextlib.contextmanager
def without_waiting():
    """torch raises at any call that would wait for the GPU."""
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if torch.cuda.is_available():
            torch.cuda.set_sync_debug_mode("default")


def training(folder, tp, zero, dtype=None, offload=None, inductor=False, cp=1):
    reference = build()[0]
    options = {"cp": cp, "zero": zero, "dtype": dtype, "offload": offload, "inductor": inductor}
    model = autotp.compile(copy.deepcopy(reference), tp, **options)
    settings, where = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}, autotp.topology(model)
    ours = autotp.AdamW(model.parameters(), max_grad_norm=0.5, **settings)
    theirs = torch.optim.AdamW(reference.parameters(), **settings)
    causal = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=local_device()).tril()  # or transformers reads a value
    for step in range(5):
        batches = [tokens(10 * step + micro) for micro in range(2)]
        for batch in batches:
            reference(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        theirs.step()
        theirs.zero_grad()
        with without_waiting() if step > 2 and not offload else contextlib.nullcontext():
            for batch in batches:
                rows = {key: x.chunk(where.dp)[where.dp_rank] for key, x in batch.items()}
                model(**rows, attention_mask=causal).loss.backward()
            ours.step()
            ours.zero_grad()
    assert_near(model, reference, autotp.get_full_param, torch.Tensor.detach, TOLERANCES[dtype or torch.float32])

    autotp.save(folder / "step", model, ours)
    resumed = autotp.compile(build(seed=3)[0], dist.get_world_size(), inductor=False)
    autotp.load(folder / "step", resumed)
    for saved, loaded in zip(model.parameters(), resumed.parameters(), strict=True):
        assert autotp.get_full_param(saved).cpu().equal(autotp.get_full_param(loaded).cpu())
    model.save_pretrained(folder / "export")


TRAININGS = {
    "tp": (2, {"tp": 2, "zero": 0, "dtype": torch.bfloat16}),
    "tp in float32": (2, {"tp": 2, "zero": 0}),
    "stage 0": (2, {"tp": 1, "zero": 0}),
    "stage 1": (2, {"tp": 1, "zero": 1}),
    "stage 2 in float16": (2, {"tp": 1, "zero": 2, "dtype": torch.float16}),
    "stage 3": (2, {"tp": 1, "zero": 3}),
    "stage 3 with Inductor": (2, {"tp": 1, "zero": 3, "dtype": torch.bfloat16, "inductor": True}),
    "offload": (2, {"tp": 1, "zero": 3, "dtype": torch.bfloat16, "offload": "cpu"}),
    "offload with tp": (2, {"tp": 2, "zero": 0, "offload": "cpu"}),
    "weights offloaded": (2, {"tp": 1, "zero": 3, "offload": autotp.Offload("cpu", parameters="cpu")}),
    "cp": (2, {"tp": 1, "cp": 2, "zero": 3, "dtype": torch.bfloat16}),
    "tp and stage 3": (4, {"tp": 2, "zero": 3, "dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("case", TRAININGS)
def test_training(ranks, tmp_path, case):
    world, options = TRAININGS[case]
    ranks(world, training, tmp_path, **options)


def with_trainer(folder, **options):
    rows = [{key: x[0].cpu() for key, x in tokens(seed, 1).items()} for seed in range(8)]
    with as_under_torchrun():
        os.environ["LOCAL_RANK"] = str(dist.get_rank() % (torch.cuda.device_count() or 2))
        arguments = transformers.TrainingArguments(
            folder, max_steps=6, learning_rate=1e-2, per_device_train_batch_size=2, bf16=torch.cuda.is_available()
        )
        cls = autotp.trainer(transformers.Trainer, inductor=False, **options)
        trainer = cls(build()[0].cpu(), arguments, train_dataset=rows, eval_dataset=rows)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before - 0.1


@pytest.mark.parametrize("options", [{"tp": 2}, {"zero": 3}], ids=["tp", "stage 3"])
def test_trainer(ranks, tmp_path, options):
    ranks(2, with_trainer, tmp_path, **options)
