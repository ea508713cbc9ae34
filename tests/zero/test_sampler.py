"""``autotp.sampler`` gives each epoch the order that ``set_epoch`` would."""

import itertools
import pickle

import torch
import torch.distributed as dist
from scripts import mlp, parallel, step
from torch.utils.data import DataLoader, DistributedSampler

import autotp


def epochs():
    model, rows = parallel(mlp, {}), range(40)
    optimizer, stock = torch.optim.SGD(model.parameters()), DistributedSampler(rows)
    sampler = autotp.sampler(model, rows)
    loader = DataLoader(rows, batch_size=4, sampler=sampler)

    def check(epoch, batches=None, trains=False):
        stock.set_epoch(epoch)
        seen = torch.cat(list(itertools.islice(loader, batches))).tolist()
        assert seen == list(stock)[: len(seen)], epoch
        if trains:
            step(model, optimizer)

    if dist.get_rank() == 0:
        check(0, batches=1)  # a look at the data
    check(0)
    check(1, batches=5)  # all of them, though the loop does not ask for one more
    check(2, batches=2, trains=True)
    check(3)
    sampler.set_epoch(9)
    check(9)
    assert len(list(pickle.loads(pickle.dumps(sampler)))) == 20


def test_it_shuffles_anew_without_set_epoch(ranks):
    ranks(2, epochs)
