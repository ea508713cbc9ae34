"""Look at the graphs that a rank runs, and at the collectives that they launch."""

import collections
import contextlib
from unittest import mock

import torch
from testbed import compare

from autotp.passes.overlap import chunked
from autotp.runtime.regions import graph_compiler

COPIES = {"constant_pad_nd", "index", "index_select", "cat", "clone", "copy"}


@contextlib.contextmanager
def recorded():
    """The graphs that are compiled meanwhile, after autotp's passes. Each has its ``stage``."""
    made, generate = [], graph_compiler._Compiler._generate

    def record(self, module, inputs, stage, **options):
        compiled = generate(self, module, inputs, stage, **options)
        module.graph.stage = stage
        made.append(module.graph)
        return compiled

    with mock.patch.object(graph_compiler._Compiler, "_generate", record):
        yield made


def name_of(node):
    return getattr(node.target, "_opname", "")


def ops(graph):
    return [name_of(node) for node in graph.nodes]


def copies_beside_collectives(graph):
    """The copies that only views and waits separate from what the chunked collectives send or receive."""

    def reached(node, neighbours):
        if getattr(node.target, "is_view", False) or name_of(node) == "wait_tensor" or "getitem" in node.name:
            return [found for other in neighbours(node) for found in reached(other, neighbours)]
        return [node]

    beside = []
    for node in (node for node in graph.nodes if node.target in chunked.COLLECTIVES):
        if isinstance(sent := node.args[0], torch.fx.Node):
            beside += reached(sent, lambda each: each.all_input_nodes[:1])
        received = [user for user in node.users if name_of(user) == "wait_tensor" or user.args[1] == 0]
        beside += [found for user in received for found in reached(user, lambda each: each.users)]
    return [node for node in beside if name_of(node) in COPIES]


def launched(function):
    """How many chunks the chunked ops gather and scatter, and how many all-reduces there are."""
    kinds = {"all_gather_into_tensor_out": "all_gather", "reduce_scatter_tensor_out": "reduce_scatter"}
    kinds = {f"_c10d_functional::{op}": kind for op, kind in kinds.items()} | {"c10d::allreduce_": "all_reduce"}
    events = compare.profiled(function, f"({'|'.join(kinds)})$")
    return collections.Counter(kinds[event.name()] for event in events)
