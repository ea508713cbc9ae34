"""Have the released commit, 1494aa4, write each rank's ``optimizer.state_dict()``, which later versions must load.

    mkdir /tmp/released /tmp/out && git archive 1494aa4 | tar -x -C /tmp/released
    (cd /tmp/released && python setup.py build_ext --inplace)
    PYTHONPATH=/tmp/released torchrun --nproc-per-node 2 tests/data/make_rank_states.py /tmp/out
    tar -cJf tests/data/rank-states-1494aa4.tar.xz -C /tmp/out .

The result is a promise, and is never made again.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import autotp

SETTINGS = {"tp": {"tp": 2}, "zero": {"zero": 3}}
OPTIMIZERS = {"torch": torch.optim.AdamW, "autotp": autotp.AdamW, "owners": torch.optim.Adafactor}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4))


def train(model, optimizer):
    for _ in range(2):
        model(torch.linspace(-1, 1, 12).view(3, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder):
    for setting, options in SETTINGS.items():
        for name, cls in OPTIMIZERS.items():
            model = autotp.shard(build(), **options)
            optimizer = cls(model.parameters(), lr=0.05)
            train(model, optimizer)
            with autotp.whole(model):
                whole = optimizer.state_dict()["state"]
            path = f"{folder}/{setting} {name} {dist.get_rank()}.pt"
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "whole state": whole}, path)
            train(model, optimizer)
            torch.save(torch.load(path) | {"later": dict(model.state_dict())}, path)


if __name__ == "__main__":
    main(sys.argv[1])
