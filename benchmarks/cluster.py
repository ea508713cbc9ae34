"""What a rank opens and reads in a simulated large job, and whether a save that is killed can lose a checkpoint.

python benchmarks/cluster.py scale
python benchmarks/cluster.py kills [--count 200]
"""

import argparse
import contextlib
import functools
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

import harness
import torch
from testbed import clusters
from torch import nn

import autotp


def scale():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    tensors = {f"layer{number}": torch.randn(1024, 1024) for number in range(8)}
    figures = {}
    for size in (64, 1024):
        with tempfile.TemporaryDirectory() as folder:
            clusters.write_as_ranks(Path(folder), size, tensors)
            files, read = clusters.read_as_rank(Path(folder), size - 1, size, tensors)
        connections = clusters.connections_a_rank(size)
        figures[f"{size:,}"] = {"Host connections": connections, "Files opened to load": files, "KB read": read / 1e3}
    return figures


@functools.cache
def one_model():
    """Forked processes share it, and so all saves are of one run."""
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))


def model_at(step):
    model = one_model()
    for parameter in model.parameters():
        nn.init.constant_(parameter, step)
    return model


def save_for_ever(folder, kind, step, finished):
    in_place = "in place" in kind
    with clusters.like_an_object_store() if "object" in kind else contextlib.nullcontext():
        while True:
            path = folder / ("last" if in_place else f"step-{step}")
            autotp.save(path, model_at(step), extra=step, keep=None if in_place else 1)
            finished.value = step
            step += 1


def kills(count):
    """A process saves without pause, and is killed at a random moment. The last save that returned must then load."""
    torch.set_num_threads(1)
    context, figures = multiprocessing.get_context("fork"), {}
    kinds = [f"{storage}, {way}" for storage in ("file system", "object store") for way in ("keep=1", "in place")]
    for kind in kinds:
        lost, finished = 0, context.RawValue("i", 0)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            autotp.save(folder / ("last" if "in place" in kind else "step-0"), model_at(0), extra=0)
            for _ in range(count // len(kinds)):
                process = context.Process(target=save_for_ever, args=(folder, kind, finished.value + 1, finished))
                process.start()
                time.sleep(random.uniform(0.02, 0.15))
                process.kill()
                process.join()
                model = model_at(-1)
                step = autotp.load(folder, model)
                lost += step < finished.value or not all((weight == step).all() for weight in model.parameters())
            autotp.save(
                folder / ("last" if "in place" in kind else f"step-{10**6}"),
                model_at(0),
                keep=None if "in place" in kind else 1,
            )
            left = len(list(folder.glob("*/data-*"))) - 1
        figures[kind] = {
            "Kills": count // len(kinds),
            "Saves": finished.value,
            "Lost": lost,
            "Left after the next": left,
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scale", "kills"])
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    harness.keep(arguments.what, scale() if arguments.what == "scale" else kills(arguments.count))


if __name__ == "__main__":
    main()
