"""A value that forward reads into Python is the first tp rank's, so that all take the same branch."""

import copy
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
from testbed import compare, models
from torch import nn

import autotp
from autotp.core.mesh import local_device

IS_ABOVE_ONE = {
    "item": lambda x: x.item() > 1,
    "float": lambda x: float(x) > 1,
    "int": lambda x: int(2 - x) == 0,
    "bool": lambda x: bool(x - 1),
    "is_nonzero": lambda x: torch.is_nonzero(x - 1),
    "tolist": lambda x: x[None].tolist()[0] > 1,
    "numpy": lambda x: x.cpu().numpy() > 1,
    "asarray": lambda x: numpy.asarray(x.cpu()) > 1,
    "ceil": lambda x: x.ceil().item() > 1,
    "on the host": lambda x: x.to("cpu") > 1,
    "equal": lambda x: not torch.equal(x, torch.ones_like(x)),
    "allclose": lambda x: not x.allclose(torch.ones_like(x), 0, 0),
}


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last_bit, self.read = models.Mlp(), 0.0, "item"

    def forward(self, x):
        score = x.abs().max() + self.last_bit  # 1, on the threshold
        return self.body(x * 2 if IS_ABOVE_ONE[self.read](score) else x)


def branches(compiled):
    reference, x = Branching().to(local_device()), torch.linspace(-1, 1, 48, device=local_device()).view(3, 16)
    make = autotp.compile if compiled else autotp.shard
    model = make(copy.deepcopy(reference), 2, inductor=False, example_inputs=(x,))
    assert compare.parameter_share(model, reference) < 0.6
    warnings.filterwarnings("ignore", "autotp: graph break")
    for read in IS_ABOVE_ONE:
        for rounds_up in range(2):  # the rank whose kernel does
            model.read = reference.read = read
            model.last_bit, reference.last_bit = (2**-23 * (rank == rounds_up) for rank in (dist.get_rank(), 0))
            compare.assert_same_step(model, reference, (x,))


@pytest.mark.parametrize("compiled", [False, True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_branch_on_the_last_bit_is_the_first_ranks(ranks, compiled):
    ranks(2, branches, compiled)
