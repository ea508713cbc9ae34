"""A model of the script's own, which takes a dict. Usage: from_scratch.py WIDTH FOLDER [resume]"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

width, folder, *resume = int(sys.argv[1]), *sys.argv[2:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, state):
        return state | {"hidden": state["hidden"] + self.down(self.up(state["hidden"]).relu())}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, batch):
        return (self.blocks({"hidden": batch["x"]})["hidden"] - batch["y"]).square().mean()


accelerator = Accelerator()
set_seed(0)
model = Net()
loader = DataLoader([{"x": x, "y": x.sin()} for x in torch.randn(8, width)], 4 // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), loader)
if resume:
    accelerator.load_state(f"{folder}/middle")
for epoch in range(len(resume), 2):
    for batch in loader:
        accelerator.backward(loss := model(batch))
        optimizer.step()
        optimizer.zero_grad()
    if epoch == 0:
        accelerator.save_state(f"{folder}/middle")
loss = accelerator.reduce(loss.detach(), "mean").item()
accelerator.save_model(model, f"{folder}/final")
if accelerator.is_main_process:
    Path(folder, "result.json").write_text(json.dumps(loss))
