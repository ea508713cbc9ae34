"""Each way in which autotp runs work beside the computation, against one device.

On the simulated GPU a missing wait is an error, and benchmarks/stream_waits.py removes each to see that a case here
fails. So nothing reads a value before the end, which would wait in the place of the code under test.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from testbed import compare, models
from torch import nn

import autotp
from autotp import Offload, Zero
from autotp.core.readback import Readback
from autotp.zero.offload.host import Host

pytestmark = pytest.mark.gpu
SMALL_BUCKETS = {"param_persistence_threshold": 0, "reduce_bucket_size": 300, "allgather_bucket_size": 300}
STAGE_3 = Zero(3, max_reuse_distance=0, **SMALL_BUCKETS)
WEIGHTS_OFFLOADED = Offload("cpu", parameters="cpu", sub_group_size=100, buffer_count=1)


class Pair:
    """A model and its twin on one device. Each dp rank has its own rows, and the twin has all."""

    def __init__(self, make=autotp.shard, **options):
        blocks = (nn.Sequential(nn.LayerNorm(16), models.Mlp(hidden=8 * n)) for n in range(1, 5))
        self.reference = models.Routed(blocks).cuda()
        example = torch.ones(3, 4, 16, device="cuda"), (0, 1, 2, 3)
        self.model = make(copy.deepcopy(self.reference), example_inputs=example, **options)
        topology = autotp.topology(self.model)
        rows = torch.randn(topology.dp, 3, 4, 16, device="cuda")
        self.both = [(self.model, rows[topology.dp_rank]), (self.reference, rows)]
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each, _ in self.both]

    def backward(self, *route):
        for each, rows in self.both:
            each(rows, *route).backward()

    @torch.no_grad()
    def evaluate(self):
        return [each(rows) for each, rows in self.both]

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3):
        for _ in range(steps):
            self.backward()
            self.backward()
            self.update()

    def assert_same(self, tolerance=compare.TOLERANCE):
        for ours, theirs in zip(self.model.parameters(), self.reference.parameters(), strict=True):
            compare.assert_close(autotp.get_full_param(ours).to(theirs), theirs.detach(), tolerance=tolerance)


def training(**options):
    pair = Pair(**options)
    pair.train()
    pair.assert_same()


def evaluation_before_the_step(tolerance=compare.TOLERANCE, **options):
    """Its uploads read the host's copies of the weights, which autotp's optimizers write if they have 16 bits."""
    pair, settings = Pair(**options), {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.0}
    pair.optimizers = [
        autotp.AdamW(pair.model.parameters(), **settings),
        torch.optim.AdamW(pair.reference.parameters(), **settings),
    ]
    for _ in range(3):
        pair.backward()
        pair.evaluate()
        pair.update()
    pair.assert_same(tolerance)


def read_by_one_rank():
    """The other rank copies its shard on a stream of its own."""
    pair = Pair(zero=STAGE_3)
    for _ in range(3):
        pair.train(1)
        if dist.get_rank() == 0:
            ours, theirs = (each.blocks[1][1].up.weight.detach().cpu() for each, _ in pair.both)
            compare.assert_close(ours, theirs)
        dist.barrier()


def writes_between_forwards(write, **options):
    pair = Pair(**options)
    for _ in range(3):
        pair.evaluate()
        for each, _ in pair.both:
            write(each.blocks[1][1].up.weight)
    pair.train(1)
    pair.assert_same()


@torch.no_grad()
def halve(weight):
    weight.mul_(0.5)


def set_to_ones(weight):
    autotp.set_full_param(weight, torch.ones(16, 16))


def changed_order():
    """The ranks take part in the gathers and reductions that they have learnt, and discard the results."""
    pair = Pair(zero=STAGE_3)
    for route in [(0, 1, 2)] * 3 + [(0, 3, 2)] * 3 + [(0, 3)]:
        pair.backward(route)
        pair.update()
    pair.assert_same()


def backward_that_fails(**options):
    """A reduction is still under way when the next backward begins."""
    pair = Pair(**options)

    def fail(grad):
        raise ZeroDivisionError

    rows = pair.both[0][1].clone().requires_grad_()
    rows.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        pair.model(rows, (0, 1, 2, 3)).backward()
    pair.optimizers[0].zero_grad()
    pair.train(1)
    pair.assert_same()


def ranks_that_disagree():
    pair = Pair(zero=STAGE_3, offload="cpu")
    pair.train(2)
    with pytest.raises(autotp.UsageError, match="same modules in the same order"):
        pair.model(pair.both[0][1], cut=1 if dist.get_rank() else None).backward()
    pair.train(1)
    pair.assert_same()


def penalty_on_a_weight():
    """Its gradient does not come through forward."""
    pair = Pair(zero=STAGE_3, offload="cpu")
    for _ in range(2):
        for each, rows in pair.both:
            with autotp.whole(each):
                penalty = each.blocks[0][1].up.weight.square().sum()
            (each(rows) + penalty.cuda() / 10).backward()
        pair.update()
    pair.assert_same()


def compiled(**options):
    training(make=autotp.compile, tp=2, inductor=False, **options)


def fused_collectives():
    with symmetric_memory._test_mode():
        compiled(sequence_parallel=True, async_tp=True)


def architecture(name, **options):
    reference, batch = compare.build(name)
    reference, batch = reference.cuda(), {key: x.cuda() for key, x in batch.items()}
    compare.assert_same_step(autotp.shard(copy.deepcopy(reference), **options), reference, batch, 1e-3)


def copies_of_a_host():
    """Nothing but ``synchronize`` waits for this upload."""
    host = Host(Offload("cpu"), torch.device("cuda", torch.cuda.current_device()), [8], [])
    source, target = host.zeros([8], torch.float32, "cpu"), torch.ones(8, device="cuda")
    with host.uploading():
        target.copy_(source, non_blocking=True)
    host.synchronize()
    source.fill_(2)
    assert not target.any()


def value_read_later():
    assert Readback(torch.arange(3, device="cuda") * 2).read() == [0, 2, 4]


CASES = {
    "tp": (2, architecture, {"name": "mixtral", "tp": 2}),
    "stage 1": (2, training, {"zero": Zero(1, **SMALL_BUCKETS)}),
    "stage 3": (2, training, {"zero": STAGE_3}),
    "groups": (4, training, {"zero": Zero(3, group_size=2, **SMALL_BUCKETS)}),
    "offload": (2, training, {"zero": Zero(2, **SMALL_BUCKETS), "offload": "cpu"}),
    "offloaded shards": (2, evaluation_before_the_step, {"zero": STAGE_3, "offload": WEIGHTS_OFFLOADED}),
    "offloaded pieces": (2, evaluation_before_the_step, {"tp": 2, "zero": STAGE_3, "offload": WEIGHTS_OFFLOADED}),
    "offloaded bfloat16 shards": (
        2,
        evaluation_before_the_step,
        {"zero": STAGE_3, "offload": WEIGHTS_OFFLOADED, "dtype": torch.bfloat16, "tolerance": 0.05},
    ),
    "read by one rank": (2, read_by_one_rank, {}),
    "set while offloaded": (2, writes_between_forwards, {"write": set_to_ones, "zero": 2, "offload": "cpu"}),
    "written while offloaded": (2, writes_between_forwards, {"write": halve, "zero": 2, "offload": "cpu"}),
    "written with shards offloaded": (
        2,
        writes_between_forwards,
        {"write": halve, "zero": STAGE_3, "offload": WEIGHTS_OFFLOADED},
    ),
    "changed order": (2, changed_order, {}),
    "failed backward": (2, backward_that_fails, {"zero": Zero(2, **SMALL_BUCKETS), "offload": "cpu"}),
    "failed backward at stage 3": (2, backward_that_fails, {"zero": STAGE_3, "offload": WEIGHTS_OFFLOADED}),
    "failed backward under tp": (2, backward_that_fails, {"tp": 2, "offload": "cpu"}),
    "disagreement": (2, ranks_that_disagree, {}),
    "penalty": (2, penalty_on_a_weight, {}),
    "host": (2, copies_of_a_host, {}),
    "readback": (2, value_read_later, {}),
    "sequence-parallel": (2, architecture, {"name": "llama", "tp": 2, "sequence_parallel": True}),
    "cp": (2, architecture, {"name": "llama", "cp": 2, "zero": 3}),
    "ep": (2, architecture, {"name": "mixtral", "ep": 2, "zero": 3}),
    "chunks": (2, compiled, {"sequence_parallel": True, "chunks": 2}),
    "async tp": (2, fused_collectives, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_no_work_overtakes_another(ranks, case):
    world, function, options = CASES[case]
    ranks(world, function, **options)
