"""Lightning's ``Trainer`` and ``Fabric``, against the same scripts in one process."""

import os
import warnings
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from marks import slow
from scripts import SETTINGS, mlp, seeded
from testbed.ranks import as_under_torchrun
from torch.utils.data import DataLoader

import autotp

ROWS = torch.linspace(-1, 1, 96).view(24, 4)


def settings(options):
    if options is None:
        return {"accelerator": "cpu", "devices": 1}, 1
    strategy, world = autotp.strategy(inductor=False, **options), dist.get_world_size()
    chosen = {"accelerator": "cpu", "devices": world, "strategy": strategy, "plugins": [TorchElasticEnvironment()]}
    return chosen, world // options.get("tp", options.get("cp", 1))


class Holder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = seeded(mlp)
        self.seen = []

    def training_step(self, x):
        self.seen += self.all_gather(x[:, 0]).flatten().tolist()
        return self.model(x).square().mean()

    def validation_step(self, x):
        self.log("loss", self.model(x).square().mean(), sync_dist=True)
        self.log("rows", float(len(x)), sync_dist=True, reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)


def with_trainer(path, options=None, resume=None):
    """An epoch is three steps of two micro-batches of four rows. It saves after the first, or resumes from there."""
    chosen, dp = settings(options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        **chosen, **quiet, max_epochs=2 if resume else 1, accumulate_grad_batches=2, gradient_clip_val=0.1
    )
    model = Holder()
    trainer.fit(
        model, DataLoader(ROWS, 4 // dp, sampler=in_order(options)), DataLoader(ROWS[:8], 4 // dp), ckpt_path=resume
    )
    trainer.save_checkpoint(path)
    torch.testing.assert_close(sorted(model.seen), ROWS[:, 0].tolist())
    return dict(trainer.callback_metrics)


def in_order(options):
    """Lightning would shuffle a distributed training set."""
    if options is None:
        return None
    tp = options.get("tp", options.get("cp", 1))
    return torch.utils.data.DistributedSampler(ROWS, dist.get_world_size() // tp, dist.get_rank() // tp, shuffle=False)


def with_fabric(path, options=None, resume=None):
    chosen, dp = settings(options)
    fabric = lightning.Fabric(**chosen)
    fabric.launch()
    model = seeded(mlp)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.2, momentum=0.9))
    state = {"state_dict": model, "optimizer_states": optimizer}
    if resume:
        fabric.load(resume, state)
    losses, seen = [], []
    for number, x in enumerate(fabric.setup_dataloaders(DataLoader(ROWS, 4 // dp))):
        with fabric.no_backward_sync(model, enabled=number % 2 == 0):
            loss = model(x).square().mean()
            fabric.backward(loss / 2)
        if number % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(fabric.all_reduce(loss.detach()))
        seen += fabric.all_gather(x[:, 0]).flatten().tolist()
    fabric.save(path, state)
    torch.testing.assert_close(sorted(seen), ROWS[:, 0].tolist())
    return losses


def on_ranks(script, *args):
    warnings.filterwarnings("ignore", module="lightning")
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "GROUP_RANK": "0"}  # the pool has made the group
    with as_under_torchrun(), mock.patch.dict(os.environ, launcher):
        return script(*args)


def saved(path):
    checkpoint = torch.load(path, weights_only=True)
    optimizers = checkpoint["optimizer_states"]
    return dict(checkpoint["state_dict"]), (optimizers[0] if isinstance(optimizers, list) else optimizers)["state"]


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("script", [with_trainer, with_fabric])
@pytest.mark.parametrize(("first", "second"), [("tp", "stage 3"), slow("both", "tp"), slow("cp", "tp")])
def test_a_script_follows_one_process_and_resumes_on_another_topology(ranks, tmp_path, script, first, second):
    plain = ours = None
    for number, (world, options) in enumerate([SETTINGS[first], SETTINGS[second]]):
        expected = script(tmp_path / f"plain-{number}", None, plain)
        got = ranks(world, on_ranks, script, tmp_path / f"ours-{number}", options, ours)[-1]
        plain, ours = tmp_path / f"plain-{number}", tmp_path / f"ours-{number}"
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(saved(ours), saved(plain))
