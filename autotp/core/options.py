"""What a user can ask for: ``Options``, and the long forms of its ``zero``, ``dtype`` and ``offload``."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch

from .errors import UsageError

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FLOAT8_RECIPES = ("tensorwise", "rowwise")
MICRO_BATCHES_A_RANK = 4  # of a pipeline, by default
SCHEDULES = ("1f1b", "interleaved", "zero-bubble")


@dataclass(frozen=True)
class Zero:
    """What to shard over dp, and how to move it. Names and meanings are DeepSpeed's; sizes count elements."""

    stage: int = 0
    reduce_bucket_size: float | None = None  # None: a block at a time
    allgather_bucket_size: float | None = None  # None: a block at a time
    prefetch_bucket_size: float | None = None  # None: the next block
    param_persistence_threshold: float = 0
    model_persistence_threshold: float = float("inf")
    max_live_parameters: float = float("inf")
    max_reuse_distance: float = 0
    overlap_comm: bool = True
    ignore_unused_parameters: bool = True
    group_size: int | None = None  # the dp ranks that share one copy of what is sharded. None: all

    def __post_init__(self) -> None:
        if type(self.stage) is not int or not 0 <= self.stage <= 3:
            raise UsageError(f"zero must be 0, 1, 2 or 3, not {self.stage!r}")
        if self.group_size is not None:
            require_count("group_size", self.group_size)
        for field in fields(self):
            value = getattr(self, field.name)
            if not (value is None and field.default is None) and not (isinstance(value, (int, float)) and value >= 0):
                raise UsageError(f"{field.name} must be a number of at least 0, not {value!r}")


@dataclass(frozen=True)
class Precision:
    """The compute type, the type in which gradients travel, float16's loss scaling, and products in float8."""

    dtype: torch.dtype | None = None  # None: each parameter's own
    reduce_dtype: torch.dtype | None = None  # None: the gradients' own
    loss_scale: float | None = None  # None: dynamic
    initial_scale: float = 2.0**16
    min_scale: float = 1.0
    growth_interval: int = 1000  # good steps before the scale doubles
    hysteresis: int = 2  # overflows before the scale halves
    consecutive_hysteresis: bool = False  # whether a good step resets that count
    skip_nonfinite: bool = True
    max_skipped_steps: int = 16  # in a row, with no scale left to lower, before the run stops
    float8: str | None = None  # "tensorwise" or "rowwise": how the operands of large products are scaled
    float8_min_width: int = 1024  # a weight with a shorter side is multiplied in ``dtype``

    def __post_init__(self) -> None:
        for name in ("dtype", "reduce_dtype"):
            if getattr(self, name) not in (None, *_FLOATS):
                raise UsageError(f"{name} must be torch.bfloat16, float16 or float32, not {getattr(self, name)!r}")
        for name in ("loss_scale", "initial_scale", "min_scale", "growth_interval", "hysteresis", "max_skipped_steps"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < float("inf"):
                raise UsageError(f"{name} must be positive, not {getattr(self, name)!r}")
        if self.float8 not in (None, *_FLOAT8_RECIPES):
            raise UsageError(f'float8 must be "tensorwise" or "rowwise", not {self.float8!r}')
        if self.float8 and self.dtype not in (torch.bfloat16, torch.float32):
            raise UsageError(f"float8 needs the compute type torch.bfloat16 or float32, not {self.dtype!r}")
        require_count("float8_min_width", self.float8_min_width)

    @property
    def is_mixed(self) -> bool:
        return self.dtype in (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Offload:
    """What lives off the device, and where: ``"cpu"`` or ``"nvme"``."""

    optimizer: str = "cpu"  # masters, their gradients and optimizer state
    parameters: str | None = None  # at stage 3, the shards that are gathered
    nvme_path: str | os.PathLike[str] | None = None  # an existing folder
    pin_memory: bool = True
    sub_group_size: int = 2**22  # the most elements in a bucket
    buffer_count: int = 4  # buckets under way

    def __post_init__(self) -> None:
        for where in (self.optimizer, "cpu" if self.parameters is None else self.parameters):
            if where not in ("cpu", "nvme"):
                raise UsageError(f'offload must be to "cpu" or "nvme", not {where!r}')
            if where == "nvme" and self.nvme_path is None:
                raise UsageError("offload to nvme needs nvme_path, a folder for its files")
        for name in ("sub_group_size", "buffer_count"):
            require_count(name, getattr(self, name))


@dataclass(frozen=True)
class Options:
    """Args:
    tp: How many ranks share each layer. ``tp * cp * pp`` must divide the world size; the quotient is dp.
        ``"auto"`` takes the one that the cost model expects to be fastest, among those that fit.
    cp: How many tp groups share each sequence. They take the same batch, and each computes a part of its tokens.
    ep: How many ranks divide the experts between them. It must divide ``dp * cp``.
    pp: Over how many ranks the layers are divided, as stages of a pipeline. They take the same batch.
    micro_batches: Under pp, into how many parts each call's rows are cut. By default ``4 * pp``, or one for each row.
    schedule: The pipeline's order of work: ``"1f1b"``, ``"interleaved"`` or ``"zero-bubble"``. By default, the one
        that is expected to be fastest with the other options.
    zero: What to shard over dp: 1 optimizer state, 2 also gradients, 3 also weights. Or a :class:`Zero`.
    dtype: The compute type; parameters become float32 masters. Or a :class:`Precision`.
    offload: ``"cpu"`` keeps masters and optimizer state in host memory. Or an :class:`Offload`.
    plan: A :class:`Plan`, or the path of a saved one, in place of the derived plan.
    example_inputs: Arguments for one forward, as a tuple or a dict. Needed only if none can be derived.
    inductor: Whether to generate fused kernels. By default, wherever Inductor can run.
    exact_rng: Draw the same dropout masks at every tp, at the cost of each rank drawing whole masks.
    sequence_parallel: In training, run what lies between split products on a slice of the tokens.
    chunks: Into how many parts to cut a product, so that one part's collective runs behind the next part.
        1 leaves products whole. By default, long products on a GPU are halved.
    async_tp: With ``sequence_parallel``, use torch's fused products and collectives, which need symmetric memory.
    lazy_logits: Return logits uncomputed even without a loss, so that the script's own loss or log-probabilities
        are taken without them. Their first use is then a collective, which every tp rank must make.
    recompute: Have backward compute a block's activations again: ``"all"``, or the share of their memory to keep.
    compact_tokens: Leave out padding, and compute once what rows begin with alike. By default this is on where
        autotp knows the loss: in ``autotp train``, and in the trainers of transformers and TRL.
    """

    # Every entry point builds one of these, and a new option is a new field. The docstring is shown in their help.
    tp: int | Literal["auto"] = 1
    _: KW_ONLY
    cp: int = 1
    ep: int = 1
    pp: int = 1
    micro_batches: int | None = None
    schedule: str | None = None
    zero: int | Zero = 0
    dtype: torch.dtype | Precision | None = None
    offload: str | Offload | None = None
    plan: Any = None
    example_inputs: Any = None
    inductor: bool | None = None
    exact_rng: bool = False
    sequence_parallel: bool = False
    chunks: int | None = None
    async_tp: bool | None = None
    lazy_logits: bool = False
    recompute: float | Literal["all"] | None = None
    compact_tokens: bool | None = None

    def __post_init__(self) -> None:
        if self.tp != "auto":
            require_count("tp", self.tp)
        require_count("cp", self.cp)
        require_count("ep", self.ep)
        require_count("pp", self.pp)
        for name in ("chunks", "micro_batches"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.schedule not in (None, *SCHEDULES):
            raise UsageError(f"schedule must be one of {', '.join(SCHEDULES)}, not {self.schedule!r}")
        if not isinstance(self.compact_tokens, bool | None):
            raise UsageError(f"compact_tokens must be True, False or None, not {self.compact_tokens!r}")
        is_share = type(self.recompute) in (int, float) and 0 <= self.recompute <= 1  # type: ignore[operator]
        if not (is_share or self.recompute in (None, "all")):
            raise UsageError(f'recompute must be "all", or a share to keep from 0 to 1, not {self.recompute!r}')
        stage, _, offload = self.zero_settings.stage, self.precision, self.offload_settings  # each checks itself
        if offload and offload.parameters and stage < 3:
            raise UsageError(f"parameters can be offloaded only at ZeRO stage 3, not {stage}")

    @cached_property
    def zero_settings(self) -> Zero:
        return self.zero if isinstance(self.zero, Zero) else Zero(self.zero)

    @cached_property
    def precision(self) -> Precision:
        return self.dtype if isinstance(self.dtype, Precision) else Precision(self.dtype)

    @cached_property
    def offload_settings(self) -> Offload | None:
        if self.offload is None or isinstance(self.offload, Offload):
            return self.offload
        return Offload(self.offload)

    @property
    def kept_share(self) -> float:
        """How much of a block's activation memory is kept for backward."""
        if self.recompute is None:
            return 1.0
        return 0.0 if self.recompute == "all" else float(self.recompute)

    def shared_by_ranks(self) -> dict[str, object]:
        """The values that must be the same on every rank, by name."""
        values = {name: getattr(self, name) for name in OPTION_NAMES if name not in _MAY_DIFFER}
        del values["zero"]
        offload = self.offload_settings
        values["offload"] = offload and (offload.optimizer, offload.parameters)  # folders and buffers are a host's own
        return values | vars(self.zero_settings) | vars(self.precision)


OPTION_NAMES = tuple(field.name for field in fields(Options))
_MAY_DIFFER = ("plan", "example_inputs", "inductor")  # the ranks compare the plans that they end up with


def require_count(name: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {count!r}")
