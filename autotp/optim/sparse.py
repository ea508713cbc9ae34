"""Refuse an optimizer that cannot take the gradient of an embedding with ``sparse=True`` as it arrives.

The gradient stays sparse where autograd fills ``grad`` for the whole weight. It is made dense to be reduced or cut.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of


def require_sparse_gradients(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """SparseAdam moves only the rows that were looked up, which a dense gradient does not tell."""
    if not isinstance(optimizer, SparseAdam):
        return
    for parameter in parameters:
        layout = layout_of(parameter)
        if layout and parameter.grad is not None and not parameter.grad.is_sparse:
            raise UsageError(
                f"SparseAdam needs a sparse gradient, and that of {layout.name} is dense, as every gradient is under "
                "dp, cp, dtype= or offload=, or if the plan splits its weight. Use SGD or Adagrad, which give the same "
                "result for both, or pass sparse=False and use Adam"
            )
