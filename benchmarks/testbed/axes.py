"""Compare a model under cp, ep, or tp with cp, with plain PyTorch, and measure what a rank holds."""

import copy
import functools
import math

import torch

import autotp
from autotp.core.layout import own_shard
from autotp.planner.experts import expert_weights
from autotp.zero.label_counts import MOST_MEANS

from . import compare

LABEL_COUNTS = (3 * (1 + MOST_MEANS),)  # the shape of what dp ranks gather in backward


def kept_bytes(model, batch):
    """What autograd keeps of a forward for backward, without the weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in compare.shards(model)}
    kept = {}

    def note(tensor):
        held = tensor
        while hasattr(held, "made_as"):  # a split or a striped tensor
            held = held._local if held.memory.whole is None else held.memory.whole
        if held.untyped_storage().data_ptr() not in weights:
            kept[held.untyped_storage().data_ptr()] = held.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = compare.loss_of(model, batch)
    loss.backward()
    return sum(storage.nbytes() for storage in kept.values())


def assert_same_step_over_dp(model, reference, batches, tolerance=compare.TOLERANCE):
    """Each dp rank takes its own batch, and one process accumulates all."""
    reference.zero_grad()
    losses = compare.accumulate(functools.partial(compare.loss_of, reference), batches)
    dp_rank = autotp.topology(model).dp_rank
    error = compare.assert_close(compare.step(model, batches[dp_rank]), losses[dp_rank], "loss", tolerance)
    return max(error, compare.assert_same_gradients(model, reference, tolerance))


def _parallel_copy(reference, compiled, **options):
    make = functools.partial(autotp.compile, inductor=False) if compiled else autotp.shard
    return make(copy.deepcopy(reference), **options)


def survey_stripes(reference, batch, compiled=True):
    """At cp=2: the error, and the share of cp=1's activations that this rank keeps."""
    model, alone = (_parallel_copy(reference, compiled, cp=cp) for cp in (2, 1))
    error = compare.assert_same_step(model, reference, batch)
    return {"error": error, "activations": kept_bytes(model, batch) / kept_bytes(alone, batch)}


def survey_both_axes(reference, batch, compiled=True):
    """At tp=2 and cp=2: the larger error of a padded batch and of one without a mask, which takes other paths."""
    model = _parallel_copy(reference, compiled, tp=2, cp=2)
    unmasked = {key: value for key, value in batch.items() if not key.endswith("attention_mask")}
    error = max(compare.assert_same_step(model, reference, each) for each in (batch, unmasked))
    return {"error": error, "parameters": compare.parameter_share(model, reference)}


def survey_experts(reference, batch, compiled=True):
    """At ep=2, with a batch for each rank: the error, this rank's share of the experts, and the gathers of weights."""
    names = expert_weights(reference)
    if not names:
        return {}
    model = _parallel_copy(reference, compiled, ep=2)
    batches = [batch, {name: value[:1, :-1].flip(1).contiguous() for name, value in batch.items()}]
    error = assert_same_step_over_dp(model, reference, batches)
    work = compare.measure(lambda: compare.step(model, batches[autotp.topology(model).dp_rank]))
    held, total = (sum(own_shard(each.get_parameter(name)).numel() for name in names) for each in (model, reference))
    smallest = min(own_shard(model.get_parameter(name)).numel() for name in names)
    return {
        "error": error,
        "experts": held / total,
        "weights_gathered": sum(math.prod(shape) >= smallest for shape in work.gathered if shape != LABEL_COUNTS),
    }
