import pytest
import torch
import transformers.integrations.moe  # noqa: F401  It registers the ops
from testbed.ranks import HAS_REAL_GPU

compiles_float32_experts = pytest.mark.skipif(
    not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"),
    reason="in this transformers, the backward of float32 experts reads values and cannot be compiled",
)


def slow(*values, id=None):
    """A case of ``parametrize`` that CI leaves out. Its kind should keep a quick case."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


simulation_only = pytest.mark.skipif(HAS_REAL_GPU, reason="a real GPU would not report this")
