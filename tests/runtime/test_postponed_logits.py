"""Logits that outlive their forward: several backwards, late reads, and what is refused."""

import pytest
import torch
import torch.distributed as dist
from logit_uses import VOCABULARY, Doubled, head_work, inside, log_probabilities, mean_loss, outside, pair, small_chunks
from testbed import compare
from torch.utils.checkpoint import checkpoint

import autotp


@small_chunks()
def over_time():
    model, reference, (ids,) = pair(2)

    def twice(model):
        loss = inside(model, ids, mean_loss)
        (3 * loss).backward(retain_graph=True)
        loss.backward()

    def two_forwards(model):
        (inside(model, ids, mean_loss) + 2 * inside(model, ids.flip(0), mean_loss)).backward()

    def checkpointed_head(model):
        hidden = model.table(ids)
        parts = zip(hidden.chunk(3), ids.chunk(3), strict=True)
        sum(
            checkpoint(lambda x, y: mean_loss(model.head(x), y), *part, use_reentrant=False) for part in parts
        ).backward()

    def nothing_counted(model):
        loss = inside(model, ids, lambda z, y: mean_loss(z, torch.full_like(y, -100)))
        assert loss.isnan()
        (loss + inside(model, ids, mean_loss)).backward()

    def frozen_head(model):
        model.head.weight.requires_grad_(False)
        inside(model, ids, mean_loss).backward()
        model.head.weight.requires_grad_(True)

    for script in (twice, two_forwards, checkpointed_head, nothing_counted, frozen_head):
        for each in (model, reference):
            each.zero_grad()
            script(each)
        compare.assert_same_gradients(model, reference)

    def by_hand(model):
        loss, logits = model(ids, mean_loss)
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        return logits

    def by_an_optimizer(model):
        inside(model, ids, mean_loss).backward()
        logits = model(ids)
        torch.optim.AdamW(model.head.parameters(), lr=0.5, fused=True).step()
        return logits

    def without_gradients(model):
        with torch.no_grad():
            logits = model(ids)
            model.head.weight.data *= 2
        assert not log_probabilities(logits, ids).requires_grad
        return logits

    for script in (by_hand, by_an_optimizer, without_gradients):
        compare.assert_close(script(model), script(reference), f"logits read after {script.__name__}")
    with torch.no_grad():
        assert max(head_work(lambda: outside(model, ids, log_probabilities))[1]) == 4
    with torch.inference_mode():
        assert type(model(ids)) is torch.Tensor


def test_several_backwards_and_late_reads(ranks):
    ranks(2, over_time)


@small_chunks()
def read_on_one_rank():
    model, reference, batches = pair(2, lazy_logits=False)
    with small_chunks():
        with pytest.warns(autotp.SlowPathWarning, match="lazy_logits=True"):
            trained = model(batches[0])
        with torch.no_grad():
            evaluated = model(batches[0])
    for logits in (trained, evaluated) if dist.get_rank() == 0 else ():
        compare.assert_close(logits, reference(batches[0]))


def test_logits_without_a_loss_are_whole_unless_asked_to_wait(ranks):
    ranks(2, read_on_one_rank)


def refusals():
    model, _, (ids,) = pair(2)
    for label in (VOCABULARY, -1):
        for use in (mean_loss, log_probabilities):
            with pytest.raises(IndexError):
                use(model(ids), ids.where(ids != ids[1, 1], label))
    _, logits = model(ids, mean_loss)
    with pytest.raises(autotp.UsageError, match="before computing the loss"):
        logits.retain_grad()
    logits = model(ids)
    logits.mul_(2)
    with pytest.raises(autotp.UsageError, match="changed in place"):
        Doubled.apply(logits)
    logits, expected = model(ids), mean_loss(model(ids), ids)
    with torch.no_grad():
        model.head.weight.mul_(2)
    torch.testing.assert_close(mean_loss(logits, ids), expected)
    logits = model(ids)
    autotp.set_local_param(model.head.weight, autotp.get_local_param(model.head.weight) * 2)
    with pytest.raises(autotp.UsageError, match="Read them earlier"):
        mean_loss(logits, ids)


def test_refusals_reach_every_rank(ranks):
    ranks(2, refusals)
