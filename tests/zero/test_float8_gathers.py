"""At stage 3, weights with tensorwise scales travel as float8, and no number changes."""

import math

import pytest
import torch
import torch.distributed as dist
from float8_models import BFLOAT16, Blocks, precision, tokens, with_torchao
from hypothesis import given, settings
from hypothesis import strategies as st
from testbed import compare
from torch import nn

import autotp
from autotp.core.errors import UsageError
from autotp.core.mesh import local_device
from autotp.passes.float8.scaling import PRECISE, scale_for, to_float8
from autotp.runtime.context import require_context

pytest.importorskip("torchao")
BF16 = torch.bfloat16
KEPT = autotp.Zero(3, param_persistence_threshold=math.inf)


def compiled(plain, recipe="tensorwise", tp=1, **options):
    options = {"dtype": precision(recipe, BF16), "zero": 3, "example_inputs": own_batch(0)} | options
    return compare.compiled_copy(plain, tp, **options)


def own_batch(step, dp_rank=None):
    seed = 10 * step + (dist.get_rank() if dp_rank is None else dp_rank)
    return tokens(seed=seed, dtype=BF16, device=local_device())


def gathered_bytes(function):
    events = compare.profiled(function, "gloo:all_to_all")
    return sum(math.prod(event.shapes()[0]) for event in events if event.dtypes()[0] == "unsigned char")


def same_as_kept_weights(model, kept, step):
    """Bit for bit, beside a model whose weights are never rounded on their way."""
    batch = own_batch(step, autotp.topology(model).dp_rank)
    assert compare.step(model, batch).equal(compare.step(kept, batch))
    for (name, ours), theirs in zip(model.named_parameters(), kept.parameters(), strict=True):
        assert not ours.requires_grad or autotp.get_full_grad(ours).equal(autotp.get_full_grad(theirs)), name
    for each in (model, kept):
        torch.optim.SGD(each.parameters(), lr=1e-4).step()


def equals_torchao_in_half_the_bytes():
    plain = Blocks()
    model, reference = compiled(plain), with_torchao(plain, "tensorwise").to(BF16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    sent = []
    model.depth = 1  # a block that first runs in a later step travels as float8 too
    compare.step(model, own_batch(0))
    model.depth = None
    for step in range(3):
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            theirs.detach().copy_(autotp.get_full_param(ours))
        reference.zero_grad()
        losses = compare.accumulate(lambda x: compare.loss_of(reference, x), [own_batch(step, 0), own_batch(step, 1)])
        assert compare.step(model, own_batch(step)).equal(losses[dist.get_rank()])
        compare.assert_same_gradients(model, reference, BFLOAT16)
        sent.append(gathered_bytes(lambda: compare.step(model, own_batch(0))))
        optimizer.step()
    unrounded = compiled(plain, recipe=None)
    compare.step(unrounded, own_batch(0))
    share = sent[-1] / gathered_bytes(lambda: compare.step(unrounded, own_batch(0)))
    assert 0.5 <= share < 0.52, share  # biases keep their 16 bits


def test_stage_3_equals_torchao_and_gathers_half_the_bytes(ranks):
    ranks(2, equals_torchao_in_half_the_bytes)


class Peeking(nn.Module):
    """Code outside the blocks may read a block's weight for something other than a product."""

    peeks = False

    def __init__(self):
        super().__init__()
        self.inner = Blocks()

    def forward(self, x):
        return self.inner(x * self.inner.blocks[1].up.weight[0] if self.peeks else x)


def other_uses():
    plain = Peeking()
    model, kept = compiled(plain), compiled(plain, zero=KEPT)
    for step in range(2):
        same_as_kept_weights(model, kept, step)
    model.peeks = kept.peeks = True
    with torch.no_grad():
        assert model(*own_batch(0)).equal(kept(*own_batch(0)))
    for step in range(2):
        same_as_kept_weights(model, kept, step)
    for each in (model, kept):  # this one is compiled with the block
        each.inner.blocks[0].down.register_forward_hook(lambda layer, args, output: output * layer.weight[:, 0])
    torch.compiler.reset()
    for step in range(2):
        same_as_kept_weights(model, kept, step)


@pytest.mark.slow
def test_a_later_use_of_another_kind_gets_all_bits(ranks):
    ranks(2, other_uses)


def lone_peek():
    model = compiled(Peeking())
    for step in range(3):
        compare.step(model, own_batch(step))
    model.peeks = dist.get_rank() == 1
    with pytest.raises(UsageError, match="same modules in the same order"):
        compare.step(model, own_batch(0))


@pytest.mark.slow
def test_ranks_that_disagree_all_raise(ranks):
    ranks(2, lone_peek)


def unchanged_by_rounding(tp, frozen, zero):
    plain = Blocks(hidden=80).to(local_device())
    for block in plain.blocks:
        block.up.requires_grad_(not frozen)
    model, kept = compiled(plain, tp=tp, zero=zero), compiled(plain, tp=tp, zero=KEPT)
    for step in range(3):
        same_as_kept_weights(model, kept, step)
        for each in (model, kept):  # a new largest magnitude, in one rank's shard
            with torch.no_grad():
                each.blocks[0].up.weight[0, 0] = 9.0 + step
    weights = require_context(model).coordinator._weights.values()
    assert sum(weight.scale is not None for weight in weights) == 6
    if local_device().type == "cuda":
        batch = own_batch(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(*batch).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.parametrize(("world", "tp", "frozen", "bucket"), [(3, 1, True, 1), (4, 2, False, None)])
def test_uneven_shards_pieces_frozen_weights_and_writes(ranks, world, tp, frozen, bucket):
    ranks(world, unchanged_by_rounding, tp, frozen, autotp.Zero(3, allgather_bucket_size=bucket))


@pytest.mark.gpu
def test_on_a_gpu(ranks):
    ranks(2, unchanged_by_rounding, 1, False, 3)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 2**16), st.floats(-25, 25), st.floats(0, 8))
def test_a_rounded_weight_gives_the_same_scale_and_bytes_again(seed, size, spread):
    values, exponents = torch.randn(2, 500, generator=torch.Generator().manual_seed(seed))
    weight = (values * (size + spread * exponents).exp2()).bfloat16()

    def cast(x):
        scale = scale_for(x.abs().amax(0, keepdim=True), PRECISE, power_of_two=False)
        return to_float8(x, scale, PRECISE), scale

    rounded, scale = cast(weight)
    again, same_scale = cast(rounded.bfloat16().div_(scale))
    assert same_scale.equal(scale) and again.float().equal(rounded.float())


def torchaos_own_gather(zero):
    plain = Blocks()
    model = with_torchao(plain, "tensorwise", enable_fsdp_float8_all_gather=True)
    reference = with_torchao(plain, "tensorwise")
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-4) for each in (model, reference)]
    autotp.compile(model, zero=zero, inductor=False, example_inputs=tokens())
    for step in range(2):
        compare.assert_same_step(model, reference, tokens(seed=step))
        for optimizer in optimizers:
            optimizer.step()
    compare.assert_same_weights(model, reference)
    assert compare.parameter_share(model, reference) == 0.5


@pytest.mark.slow
def test_torchaos_own_float8_gather(ranks):
    ranks(2, torchaos_own_gather, 3)
