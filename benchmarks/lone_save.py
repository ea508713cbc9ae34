"""Time a save by rank 0 alone, beside saves that all ranks make, for a model of 1 GB at stage 3.

python benchmarks/lone_save.py [--layers 20] [--rounds 5]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import harness
import torch
import torch.distributed as dist

import autotp


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.model_arguments(parser)
    parser.set_defaults(layers=20, vocab=8192, rounds=5)
    arguments = parser.parse_args()
    device = harness.start(2)
    model = autotp.shard(harness.llama(arguments, torch.float32).to(device), zero=3)
    is_first = dist.get_rank() == 0
    names = [tempfile.mkdtemp() if is_first else None]
    dist.broadcast_object_list(names)
    folder = Path(names[0])

    def gather_and_save():
        with autotp.whole(model):
            state = {name: autotp.get_full_param(parameter).cpu() for name, parameter in model.named_parameters()}
        if is_first:
            torch.save(state, folder / "file")

    contenders = {
        "All ranks: autotp.save": lambda: autotp.save(folder / "checkpoint", model),
        "All ranks: gather under whole, then torch.save": gather_and_save,
        "Rank 0 alone: torch.save(model.state_dict())": lambda: (
            is_first and torch.save(model.state_dict(), folder / "file")
        ),
        "Rank 0 alone: save_pretrained": lambda: is_first and model.save_pretrained(folder / "folder"),
    }
    times = harness.race(contenders, arguments.rounds, device)
    harness.keep("lone_save", {name: {"ms": ms} for name, ms in times.items()}, device)
    if is_first:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
