"""Compare a model that is cut into stages with plain PyTorch."""

import copy

import torch
import transformers

import autotp
from autotp.core.layout import own_shard
from autotp.core.mesh import local_device

from . import compare, zoo

VOCABULARY = 96


def build(name, layers=4, dropout=0.0, **changes):
    task = compare.TASKS.get(name, "causal-lm")
    config = zoo.config(name, task, 2, 2, VOCABULARY, dropout)
    depth = (
        {"num_layers": layers // 2, "num_decoder_layers": layers // 2}
        if name == "t5"
        else {"num_hidden_layers": layers}
    )
    for key, value in (depth | {"tie_word_embeddings": True} | changes).items():
        setattr(config, key, value)
    torch.manual_seed(0)
    model = getattr(transformers, zoo.AUTO_CLASSES[task]).from_config(config, dtype=torch.float32).train()
    zoo.vary_constants(model)
    return model.to(local_device())


def batch_of(seed, rows=5, length=12):
    """Its rows have very different numbers of labels."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)).long()
    batch = {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(local_device()) for name, tensor in batch.items()}


def cut(reference, compiled=False, **options):
    make = autotp.compile if compiled else autotp.shard
    return make(copy.deepcopy(reference), **{"pp": 2, "inductor": False} | options)


def assert_same_training(model, reference, steps=2, tolerance=compare.TOLERANCE):
    """Each dp rank takes its own batch."""
    where = autotp.topology(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.5) for each in (model, reference)]
    for step in range(steps):
        batches = [batch_of(10 * step + dp_rank) for dp_rank in range(where.dp)]
        losses = compare.accumulate(lambda batch: reference(**batch).loss, batches, factor=0.5)
        loss = model(**batches[where.dp_rank]).loss
        (loss / 2).backward()
        compare.assert_close(loss, losses[where.dp_rank], "loss", tolerance)
        compare.assert_same_gradients(model, reference, tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    compare.assert_same_weights(model, reference, tolerance)


def accumulate(reference, batches):
    """The reference for micro-batches: each one's loss weighs as the number of labels of its first mean."""
    reference.zero_grad()
    losses, counts = [], []
    for batch in batches:
        with compare.Means() as mode:
            losses.append(compare.loss_of(reference, batch))
        counts.append(mode.found[0][1] if mode.found else 1)
    loss = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss.detach()


def survey(reference, batch, compiled=True):
    """At pp=2, with a micro-batch for each row: the error, and this rank's share of the blocks' weights."""
    model = cut(reference, compiled)
    rows = [{name: x[row : row + 1] for name, x in batch.items()} for row in range(len(batch["labels"]))]
    error = compare.assert_close(compare.step(model, batch), accumulate(reference, rows), "loss")
    error = max(error, compare.assert_same_gradients(model, reference))
    blocks = [name for name, _ in reference.named_parameters() if any(map(str.isdigit, name.split(".")))]
    held, total = (sum(own_shard(each.get_parameter(name)).numel() for name in blocks) for each in (model, reference))
    return {"error": error, "blocks": held / total}
