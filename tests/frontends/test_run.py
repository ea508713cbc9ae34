"""What ``autotp run`` takes over, how it starts, and what it refuses."""

import json
import subprocess
import sys

import programs
import pytest
import torch
from scripts import llama

from autotp.cli.running import from_slurm

OWN_LOOP = "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()\nopen('trained', 'w')"


@pytest.mark.parametrize(("text", "event"), [(OWN_LOOP, "trains"), ("import sys; sys.exit(0)", "has ended")])
def test_a_program_without_a_trainer_is_stopped(tmp_path, text, event):
    printed = programs.run(programs.script(tmp_path, text), tmp_path, {"tp": 2}, fails=True)
    assert f"{event} without a model" in printed and "autotp.compile(model, tp=2)" in printed
    assert not (tmp_path / "trained").exists()


SUBCLASS = """
import accelerate, json, sys, torch
class Own(accelerate.Accelerator):
    def __init__(self, name):
        super().__init__()
        self.name = name
    def prepare_model(self, model, **options):
        return super().prepare_model(model, **options).eval()
accelerator = Own("mine")
model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4)))
assert (accelerator.name, model.training, accelerator.num_processes) == ("mine", False, 1)
accelerator.print("given:", json.dumps(sys.argv[1:]))
"""


def test_the_command_starts_ranks_and_passes_arguments_as_they_are(tmp_path):
    arguments = ["--tp", "7", "a b; touch made", "$$ ${local_rank} $(touch made)", "--", "-m", "--log"]
    command = [sys.executable, "-m", "autotp", "run", "--tp", "2", *programs.script(tmp_path, SUBCLASS), *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=280)
    assert ended.returncode == 0 and "took over Own on 2 ranks, tp=2" in ended.stdout, ended.stderr
    assert ended.stdout.count(f"given: {json.dumps(arguments)}") == 1 and not (tmp_path / "made").exists()


def test_slurms_tasks_become_ranks():
    step = {"STEP_NUM_TASKS": 16, "STEP_NUM_NODES": 2, "STEP_NODELIST": "gpu-a[03-07,9],other", "STEP_ID": 0}
    task = {"JOB_ID": 1234, "PROCID": 11, "LOCALID": 3, "NODEID": 1}
    environment = {f"SLURM_{name}": str(value) for name, value in (step | task).items()}
    assert list(from_slurm(environment).values()) == ["11", "16", "3", "8", "1", "gpu-a03", "21234"]
    assert from_slurm(environment | {"RANK": "0"}) == from_slurm({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) == {}


LOADING = """
import accelerate, torch
from transformers import AutoModelForCausalLM
def private():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * 1024
AutoModelForCausalLM.from_pretrained("small", dtype=torch.float32)  # for the imports
for dtype in (torch.bfloat16, torch.float32):
    before = private()
    model = AutoModelForCausalLM.from_pretrained("large", dtype=dtype, device_map="auto")
    total = sum(parameter.detach().view(-1)[::512].double().sum() for parameter in model.parameters())
    assert private() - before < 0.3 * model.get_memory_footprint(), (dtype, private() - before)
    assert model.dtype == dtype and total == torch.load("total.pt")
accelerate.Accelerator().prepare(torch.nn.Linear(2, 2))
"""


def test_from_pretrained_keeps_the_weights_out_of_private_memory(tmp_path):
    llama().bfloat16().save_pretrained(tmp_path / "small")
    model = llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=6).bfloat16()
    model.save_pretrained(tmp_path / "large")
    torch.save(sum(each.detach().view(-1)[::512].double().sum() for each in model.parameters()), tmp_path / "total.pt")
    assert "took over" in programs.run(programs.script(tmp_path, LOADING), tmp_path, {"zero": 3})


OTHER_LIGHTNINGS = """
import lightning, pytorch_lightning, torch, autotp
def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
class Module(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
    def training_step(self, x):
        return self.net(x + torch.randn_like(x)).sum()
    def on_train_batch_end(self, *_):
        self.trainer.is_global_zero and mlp()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
module, loader = Module(), torch.utils.data.DataLoader(torch.arange(16.0).view(4, 4), 2, shuffle=True)
pytorch_lightning.Trainer(max_epochs=2, devices=1, strategy="ddp", logger=False).fit(module, loader)
fabric = lightning.Fabric()
fabric.launch()
assert autotp.topology(module).tp == autotp.topology(fabric.setup(mlp())).tp == 2
"""


@pytest.mark.slow
def test_fabric_and_the_package_pytorch_lightning_are_taken_over(tmp_path):
    assert programs.run(programs.script(tmp_path, OTHER_LIGHTNINGS), tmp_path, {"tp": 2}).count("took over") == 2
