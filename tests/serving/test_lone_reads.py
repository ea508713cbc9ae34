"""What one rank does by itself between steps, while the others do something else."""

import copy
import gc
import io
import os
import time
import weakref
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from scripts import IDS, X, gradients, in_settings, llama, mlp, parallel, require_right, seeded, step, weights
from testbed import compare

import autotp
from autotp.serving import desk

OPTIMIZERS = {
    "torch's": torch.optim.AdamW,
    "autotp's": autotp.AdamW,
    "with owners": torch.optim.Adafactor,
    "ZenFlow": lambda parameters, lr: autotp.ZenFlow(parameters, lr, topk_ratio=0.5, update_interval=2),
}


def check_saving(options, name, path, saver):
    """Each step is saved, since a rank that is late or early would show in some step."""

    def action(model):
        optimizer, losses = OPTIMIZERS[name](model.parameters(), lr=0.1), []
        for number in range(3):
            losses.append(step(model, optimizer))
            if dist.get_rank() == saver:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path / str(number))
            elif number == 1:
                dist.barrier()
            if dist.get_rank() == saver and number == 1:
                dist.barrier()
        dist.barrier()
        files = [torch.load(path / str(number)) for number in range(3)]
        dist.barrier()
        model.load_state_dict(files[0]["model"])
        optimizer.load_state_dict(copy.deepcopy(files[0]["optimizer"]))
        torch.testing.assert_close([step(model, optimizer) for _ in range(2)], losses[1:])
        return losses, [(each["model"], each["optimizer"]["state"]) for each in files]

    require_right(action, mlp, options)


@in_settings("tp", "stage 3", slow=("both", "offload", "stage 1", "stage 0"))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_rank_saves_model_and_optimizer(ranks, world, options, name, tmp_path):
    ranks(world, check_saving, options, name, tmp_path, len(name) % 2)


def on_first(function):
    """Every rank gets what rank 0 found."""
    found = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    return found[0]


def best_so_far(model):
    """Rank 0 alone keeps snapshots and a moving average, which later steps must not change."""
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
    average = [p.detach().clone() for p in model.parameters()] if dist.get_rank() == 0 else None
    for _ in range(3):
        step(model, optimizer)
        if dist.get_rank() == 0:
            kept += [copy.deepcopy(model.state_dict()), {key: x.cpu() * 2 for key, x in model.state_dict().items()}]
            for each, p in zip(average, model.parameters(), strict=True):
                each.mul_(0.5).add_(p.detach(), alpha=0.5)
    return on_first(lambda: (kept, average))


def average_of_all_ranks(model):
    """It stays in shards. It is swapped in for a save by rank 0, and the others at once swap it out again."""
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), [p.detach().clone() for p in model.parameters()]
    found = []
    for _ in range(2):
        step(model, optimizer)
        with torch.no_grad():
            torch._foreach_lerp_(average, list(model.parameters()), 0.5)
        backup = [p.detach().clone() for p in model.parameters()]
        for p, each in zip(model.parameters(), average, strict=True):
            p.data.copy_(each)
        if dist.get_rank() == 0:
            time.sleep(0.1)
            found.append([p.tolist() for p in model.parameters()])
        for p, each in zip(model.parameters(), backup, strict=True):
            p.data.copy_(each)
    assert not hasattr(average[0], "memory") or average[0].memory.local.shape == compare.shards(model)[0].shape
    return on_first(lambda: (found, average)), weights(model)


def one_helper_on_all_ranks_and_on_one(model):
    def norms():
        return [p.norm().item() for p in model.parameters()] + [autotp.get_full_param(model[0].weight)]

    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        step(model, optimizer)
        found += [norms(), on_first(norms), norms()]
    return found


def gradients_before_each_step(model):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(4):
        model(X).square().mean().backward()
        if dist.get_rank() == 0:
            time.sleep(0.05)
            found.append([(p.grad.norm() / p.norm()).item() for p in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return on_first(lambda: found)


def behind(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step(model, optimizer)
    model(X).sum().backward()
    time.sleep(0.3 * dist.get_rank())
    optimizer.step()
    return on_first(lambda: model[0].weight.tolist())


def hooks_of_one_rank(model):
    seen, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    if dist.get_rank() == 0:
        model[0].weight.register_hook(lambda grad: seen.append(grad.norm().item()))
        model[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.tolist()))
        model.register_forward_hook(lambda module, *_: seen.append(module[0].weight.std().item()))
    for _ in range(2):
        for x in (X, X.flip(1)):
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return on_first(lambda: sorted(torch.tensor(each).sum().item() for each in seen)), weights(model)


@in_settings("tp", "stage 3", slow=("both", "offload", "stage 1", "stage 0"))
@pytest.mark.parametrize(
    "action",
    [
        best_so_far,
        average_of_all_ranks,
        one_helper_on_all_ranks_and_on_one,
        gradients_before_each_step,
        behind,
        hooks_of_one_rank,
    ],
)
def test_scripts_for_ddp(ranks, world, options, action):
    ranks(world, require_right, action, mlp, options)


def check_folders(options, path):
    def with_adapters():
        return peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    model, adapted, reference = parallel(llama, options), parallel(with_adapters, options), seeded(llama)
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="4"):
        for rank in range(2):
            if dist.get_rank() == rank:
                model.save_pretrained(path / f"by {rank}")
            dist.barrier()
    if dist.get_rank() == 0:
        model.save_pretrained(path / "given", state_dict=model.state_dict())
        model.save_pretrained(path / "moved", state_dict={key: x.cpu() + 0 for key, x in model.state_dict().items()})
        safetensors.torch.save_file(model.state_dict(), path / "file")
        adapted.save_pretrained(path / "adapter")
    model.save_pretrained(path / "by all")
    for name in ("by 0", "by 1", "given", "moved", "by all"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(path / name)
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(safetensors.torch.load_file(path / "file"), dict(reference.state_dict()), rtol=0, atol=0)
    loaded = peft.PeftModel.from_pretrained(seeded(llama), path / "adapter")
    torch.testing.assert_close(loaded(IDS).logits, seeded(with_adapters)(IDS).logits)


@in_settings("tp", "stage 3")
def test_one_rank_writes_a_folder(ranks, world, options, tmp_path):
    ranks(world, check_folders, options, tmp_path)


def check_ahead():
    model = parallel(mlp, {"tp": 2})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step(model, optimizer)
    model(X).sum().backward()
    if dist.get_rank() == 1:
        optimizer.zero_grad()
    dist.barrier()
    if dist.get_rank() == 0:
        for read in (torch.Tensor.norm, torch.Tensor.tolist):
            with pytest.raises(autotp.UsageError, match=r"0\.weight at .*test_lone_reads.*rank 1 has changed"):
                read(model[0].weight.grad)
        optimizer.zero_grad()
    dist.barrier()


def test_a_rank_that_is_ahead_refuses(ranks):
    ranks(2, check_ahead)


def check_a_write_by_one(options):
    model, reference = parallel(mlp, options), seeded(mlp)
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.3"):
        if dist.get_rank() == 0:
            with pytest.raises(autotp.UsageError, match=r"(?s)write to 0\.weight at .*data\.zero_.*every rank"):
                model[0].weight.data.zero_()
        dist.barrier()
    for each in (model, reference):
        each[0].weight.data.mul_(2)
    compare.assert_same_step(model, reference, (X,))
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.3"):
        model[0].bias.data.zero_()
        if dist.get_rank() == 0:
            model[2].weight.data.fill_(1)
            with pytest.raises(autotp.UsageError, match=r"(?s)write to 2\.weight at .*data\.fill_"):
                model(X)
        dist.barrier()


@in_settings("tp", slow=("stage 0", "stage 3"))
def test_a_write_by_one_rank_is_refused(ranks, world, options):
    ranks(world, check_a_write_by_one, options)


def check_letting_go(options):
    def train():
        model = parallel(mlp, options) if options is not None else seeded(mlp)
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        return model, optimizer

    model, optimizer = train()
    memory = weakref.ref(compare.shards(model)[0].untyped_storage())
    if dist.get_rank() == 1:
        del model, optimizer
        gc.collect()
    dist.barrier()
    if dist.get_rank() == 0:
        options = None
        expected = [each.state_dict() for each in train()]
        torch.testing.assert_close(model.state_dict(), expected[0])
        torch.testing.assert_close(optimizer.state_dict()["state"], expected[1]["state"])
        del model, optimizer
        gc.collect()
    dist.barrier()
    deadline = time.monotonic() + 10
    while memory() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert memory() is None


@in_settings("tp", "stage 3")
def test_shards_stay_until_every_rank_has_let_go(ranks, world, options):
    ranks(world, check_letting_go, options)


def check_requests(options):
    model, asked = parallel(lambda: llama(num_hidden_layers=4), options), []
    optimizer, stock = torch.optim.SGD(model.parameters(), 0.1), desk.Desk.ask_all

    def train():
        model(IDS, labels=IDS).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norms = [p.grad.detach().pow(2).sum() for p in model.parameters()] if is_logged else None
        expected = [grad.pow(2).sum() for grad in gradients(model)] if is_logged else None
        torch.testing.assert_close(norms, expected)
        optimizer.step()
        optimizer.zero_grad()

    is_logged = False
    train()
    with mock.patch.object(desk.Desk, "ask_all", lambda *args: (asked.append(args[1]), stock(*args))[1]):
        train()
        assert asked == []
        is_logged = True
        train()
        assert len(asked) <= 5, asked


@in_settings("tp", "stage 3")
def test_a_step_asks_nothing_and_a_loop_over_gradients_asks_a_few_times(ranks, world, options):
    ranks(world, check_requests, options)


def check_on_a_gpu(options):
    def action(model):
        optimizer, x, found = autotp.AdamW(model.parameters(), 0.1), X.cuda(), []
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            if dist.get_rank() == 0:
                file = io.BytesIO()
                torch.save([model.state_dict(), optimizer.state_dict()["state"]], file)
                found += [torch.load(io.BytesIO(file.getvalue()), "cpu"), model[0].weight.abs().sum().item()]
            found.append([p.grad.norm().item() for p in model.parameters()])
        return found

    model = autotp.shard(seeded(mlp).cuda(), **options)
    torch.testing.assert_close(action(model), action(seeded(mlp).cuda()), rtol=1e-3, atol=1e-4)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    on_first(lambda: torch.save(model.state_dict(), io.BytesIO()))
    assert torch.cuda.max_memory_allocated() <= held


@pytest.mark.gpu
@in_settings("tp", "stage 3", "offload", "stage 1")
def test_one_rank_reads_on_a_gpu(ranks, world, options):
    ranks(world, check_on_a_gpu, options)
