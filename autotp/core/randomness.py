"""Keep a group's ranks drawing the same numbers outside forward, where a script makes its noise and its masks."""

from __future__ import annotations

import random

import numpy
import torch
import torch.distributed as dist

from .mesh import Mesh


def take_first_ranks_random_state(mesh: Mesh) -> None:
    """Of torch, Python and NumPy. Every rank that takes the same batch must call this. The first does not wait."""
    hosts = mesh.same_batch.host_group
    if mesh.same_batch.size == 1 or hosts is None:
        return
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    version, python_words, _ = random.getstate()
    name, numpy_words, position, *_ = numpy.random.get_state()
    words = numpy.concatenate([python_words, numpy_words, [position]]).astype(numpy.uint32)
    states = [torch.from_numpy(words.view(numpy.uint8)), *(generator.get_state() for generator in generators)]
    message = torch.cat(states)
    work = dist.broadcast(message, group=hosts, group_src=0, async_op=True)
    if mesh.same_batch.rank == 0 or work is None:
        return
    work.wait()
    first_words, *first_states = (part.clone() for part in message.split([len(state) for state in states]))
    for generator, state in zip(generators, first_states, strict=True):
        generator.set_state(state)
    if not first_words.equal(states[0]):
        words, count = first_words.numpy().view(numpy.uint32), len(python_words)
        random.setstate((version, tuple(words[:count].tolist()), None))
        numpy.random.set_state((name, words[count:-1], int(words[-1])))  # type: ignore[arg-type]
