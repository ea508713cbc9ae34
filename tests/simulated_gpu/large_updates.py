"""Give the optimizer's Triton kernels larger blocks for a real model, since the interpreter pays for each block."""

import functools
import sys
from unittest import mock

gpu = sys.modules["autotp.optim.gpu"]  # its package is still being imported

_LARGE = 2**22  # elements in one call
_BLOCK = 2**17


def _with_large_blocks(launch, size_of):
    @functools.wraps(launch)
    def launch_in_fewer_blocks(items, *args):
        if sum(map(size_of, items)) < _LARGE:
            return launch(items, *args)
        with mock.patch.multiple(gpu._kernels(), BLOCK=_BLOCK, NORM_BLOCK=_BLOCK):
            return launch(items, *args)

    return launch_in_fewer_blocks


gpu.apply = _with_large_blocks(gpu.apply, lambda update: update.master.numel())
gpu.sum_of_squares = _with_large_blocks(gpu.sum_of_squares, lambda tensor: tensor.numel())
