"""Compare a model under cp or ep with plain PyTorch, and measure what a rank holds."""

import copy
import math

import torch

import autotp
from autotp.planner.experts import expert_weights

from . import compare


def kept_bytes(model, batch):
    """What autograd keeps of a forward for backward, without the weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    kept = {}

    def note(tensor):
        held = tensor
        while hasattr(held, "_memory"):  # a split or a striped tensor
            held = held._piece if held._memory.whole is None else held._memory.whole
        if held.untyped_storage().data_ptr() not in weights:
            kept[held.untyped_storage().data_ptr()] = held.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = compare.loss_of(model, batch)
    loss.backward()
    return sum(storage.nbytes() for storage in kept.values())


def assert_same_step_over_dp(model, reference, batches, tolerance=compare.TOLERANCE):
    """Each dp rank takes its own batch, and one process takes the mean over all."""
    reference.zero_grad()
    losses = []
    for batch in batches:
        loss = compare.loss_of(reference, batch)
        (loss / len(batches)).backward()
        losses.append(loss.detach())
    dp_rank = autotp.topology(model).dp_rank
    error = compare.assert_close(compare.step(model, batches[dp_rank]), losses[dp_rank], "loss", tolerance)
    return max(error, compare.assert_same_gradients(model, reference, tolerance))


def survey_stripes(reference, batch):
    """At cp=2: the error, and the share of cp=1's activations that this rank keeps."""
    model, alone = (compare.compiled_copy(reference, 1, cp=cp) for cp in (2, 1))
    error = compare.assert_same_step(model, reference, batch)
    return {"error": error, "activations": kept_bytes(model, batch) / kept_bytes(alone, batch)}


def survey_experts(reference, batch):
    """At ep=2, with a batch for each rank: the error, this rank's share of the experts, and the gathers of weights."""
    names = expert_weights(reference)
    if not names:
        return {}
    model = autotp.compile(copy.deepcopy(reference), ep=2, inductor=False)
    batches = [batch, {name: value[:1, :-1].flip(1).contiguous() for name, value in batch.items()}]
    error = assert_same_step_over_dp(model, reference, batches)
    work = compare.measure(lambda: compare.step(model, batches[autotp.topology(model).dp_rank]))
    held, total = (sum(each.get_parameter(name).numel() for name in names) for each in (model, reference))
    smallest = min(model.get_parameter(name).numel() for name in names)
    return {
        "error": error,
        "experts": held / total,
        "weights_gathered": sum(math.prod(shape) >= smallest for shape in work.gathered),
    }
