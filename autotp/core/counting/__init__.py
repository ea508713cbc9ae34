"""Have other libraries count the ranks that take one batch as one process, since they hold the same results.

That concerns accelerate's state and free functions, torchmetrics and sentence-transformers. All of them go by the
process as a whole, so there is one setting for it.
"""

from __future__ import annotations

import functools

from autotp.core import patches
from autotp.core.imports import after_import

from . import accelerate_state
from .over_dp import OVER_DP, groups, with_collectives_over_dp


def count_groups_as_processes(tp: int, cp: int, pp: int, is_for_front_end: bool = True) -> None:
    """A front end has dealt the batches, so its groups stand when the script compiles a further model."""
    if groups.is_fixed and not is_for_front_end:
        return
    groups.tp, groups.cp, groups.pp, groups.is_fixed = tp, cp, pp, is_for_front_end
    if tp * cp * pp > 1:
        _watch_imports()


@functools.cache
def _watch_imports() -> None:
    after_import("accelerate", _for_accelerate)
    after_import("transformers.training_args", accelerate_state.keep_ranks_in_training_arguments)
    after_import(
        "torchmetrics", lambda: patches.wrap("torchmetrics.utilities.distributed.torch", with_collectives_over_dp)
    )
    after_import("sentence_transformers", _for_sentence_transformers)


def _for_accelerate() -> None:
    patches.wrap("accelerate.utils.operations.torch", with_collectives_over_dp)
    accelerate_state.count_groups()


def _for_sentence_transformers() -> None:
    patches.wrap("sentence_transformers.util.distributed.torch", with_collectives_over_dp)
    patches.wrap("sentence_transformers.util.distributed.dist", lambda _: OVER_DP)
