"""Make each trainer that a program builds autotp's, and have ``from_pretrained`` share a host's memory."""

from __future__ import annotations

import functools
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from autotp.core import patches
from autotp.core.counting import count_groups_as_processes
from autotp.core.errors import UsageError
from autotp.core.imports import after_import
from autotp.core.mesh import sizes_in
from autotp.core.options import Options
from autotp.frontends.strategies import choosing
from autotp.frontends.strategies.launched import for_launched_ranks
from autotp.frontends.trainer import trainers
from autotp.huggingface.sharing import load_shared

_SMALL = 0.25  # of a GPU's memory. A model up to that size goes where ``device_map`` asks


def take_over(options: dict[str, Any]) -> None:
    settings = Options(**options)
    if settings.tp != "auto":
        count_groups_as_processes(int(settings.tp), settings.cp, settings.pp)
    if not torch.cuda.device_count():
        after_import("accelerate", lambda: patches.wrap("accelerate.PartialState.__init__", _on_cpus))
    after_import("transformers.trainer", functools.partial(_take_over_trainers, options))
    after_import("accelerate", functools.partial(_take_over_accelerators, options))
    choosing.before_construction.append(functools.partial(_give_our_strategy, options))
    choosing.watch_constructors()
    target = "transformers.modeling_utils.PreTrainedModel.from_pretrained"
    after_import("transformers.modeling_utils", lambda: patches.wrap(target, _sharing_memory))


def _announce(cls: type, options: dict[str, Any]) -> None:
    if os.environ["RANK"] == "0":
        shown = "".join(f", {name}={value}" for name, value in options.items() if name != "example_inputs")
        print(f"autotp: took over {cls.__name__} on {os.environ['WORLD_SIZE']} ranks{shown}", flush=True)


def _take_over_trainers(options: dict[str, Any]) -> None:
    @functools.cache
    def parallel(cls: type) -> type:
        return trainers.trainer(cls, **options)

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(cls, trainers.Parallel):
            _announce(cls, options)
            cls = parallel(cls)
        return object.__new__(cls)

    patches.wrap("transformers.trainer.Trainer.__new__", lambda _: staticmethod(new))


def _take_over_accelerators(options: dict[str, Any]) -> None:
    from ..accelerators.for_scripts import ScriptAccelerator, with_options  # accelerate is optional

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not (issubclass(cls, ScriptAccelerator) or trainers.is_making_accelerator.get()):
            _announce(cls, options)
            cls = with_options(Options(**options), cls)
        return object.__new__(cls)

    patches.wrap("accelerate.Accelerator.__new__", lambda _: staticmethod(new))


def _on_cpus(stock: Callable[..., None]) -> Callable[..., None]:
    """Without a GPU, accelerate joins the other ranks only if it is told to use the CPU."""

    @functools.wraps(stock)
    def init(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        stock(state, True, **kwargs)

    return init


def _give_our_strategy(options: dict[str, Any], kind: str, made: Any, keywords: dict[str, Any]) -> None:
    if ours := for_launched_ranks(kind, Options(**options), keywords.get("strategy", "auto")):
        _announce(type(made), options)
        ranks, devices = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
        keywords.update(strategy=ours, devices=devices, num_nodes=ranks // devices)
        if kind.endswith("Trainer") and ranks == math.prod(sizes_in(ours.options).values()):
            keywords["use_distributed_sampler"] = False  # it would give another order than one process has


def _sharing_memory(stock: Any) -> Any:
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        if name is None or args or kwargs.get("quantization_config") is not None:
            return stock.__func__(cls, name, *args, **kwargs)
        wants_gpu = kwargs.pop("device_map", None) not in (None, "cpu") and torch.cuda.is_available()
        model: Any = load_shared(cls, name, kwargs, _folder_of_job()) or stock.__func__(cls, name, **kwargs)
        if wants_gpu:
            gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            if model.get_memory_footprint() < _SMALL * torch.cuda.get_device_properties(gpu).total_memory:
                model.to(gpu)
        return model

    return classmethod(functools.wraps(stock.__func__)(from_pretrained))


def _folder_of_job() -> Path:
    """For small notes between the ranks of this host. Only this user can write there."""
    folder = Path(tempfile.gettempdir(), f"autotp-{os.getuid()}-{os.environ['MASTER_PORT']}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UsageError(f"{folder} is another user's. Set TMPDIR to a folder of your own")
    return folder
