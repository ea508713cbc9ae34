"""Keep the plans that took long to derive, beside Inductor's compiled graphs, for the next start of the same job."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.rule_table import USER_RULES

from .example_inputs import Inputs
from .planning import derive_plan
from .plans import Plan

_WORTH_KEEPING = 2.0  # seconds


def cached_plan(model: nn.Module, tp: int, example_inputs: Inputs | None) -> Plan:
    """``derive_plan``, unless the same code has planned the same model before."""
    folder = internals.cache_folder()
    if tp == 1 or folder is None:
        return derive_plan(model, tp, example_inputs, count_collectives=False)
    path = Path(folder, "autotp", f"plan-{_key(model, tp, example_inputs)}.json")
    with contextlib.suppress(UsageError):  # it is not there, or damaged
        return Plan.load(path)
    start = time.monotonic()
    plan = derive_plan(model, tp, example_inputs, count_collectives=False)
    if time.monotonic() - start > _WORTH_KEEPING:
        with contextlib.suppress(OSError):  # a job must not fail for its cache
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(plan.to_json(), encoding="utf-8")
            draft.replace(path)
    return plan


def _key(model: nn.Module, tp: int, example_inputs: Inputs | None) -> str:
    """A digest of all that a trace depends on: the code, the settings, the shapes and the device."""
    parts: list[Any] = [tp, torch.__version__, torch.cuda.is_available(), torch.cuda.is_initialized(), _own_code()]
    parts.append([(str(op), _describe(getattr(builder, "rule", builder))) for op, builder in USER_RULES.items()])
    parts.append(internals.pytree.tree_map(_describe, example_inputs))
    for path, module in model.named_modules(remove_duplicate=False):
        classes = [(cls.__qualname__, _source_digest(cls.__module__)) for cls in type(module).__mro__]
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        settings = [(name, _describe(value)) for name, value in vars(module).items()]
        parts.append(
            (path, classes, _describe(type(module).forward), settings, [(name, _describe(x)) for name, x in tensors])
        )
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    for config in configs.values():
        parts.append(sorted((name, _describe(value)) for name, value in getattr(config, "__dict__", {}).items()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _describe(value: Any) -> str:
    """Without addresses, which change from one start to the next."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {value.dtype} {value.device.type}"
    if isinstance(value, (bool, int, float, str, torch.dtype)) or value is None:
        return repr(value)
    if isinstance(value, (list, tuple)):
        return repr([_describe(item) for item in value])
    if type(value) is dict:
        return repr(sorted((str(key), _describe(item)) for key, item in value.items()))
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__qualname__} {_source_digest(getattr(named, '__module__', None))}"


@functools.cache
def _source_digest(module_name: str | None) -> str:
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None or not file.endswith(".py") or not os.path.exists(file):
        return str(os.getpid()) if module_name == "__main__" else str(module_name)  # a notebook's code can change
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


@functools.cache
def _own_code() -> str:
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("planner/**/*.py"), *(package / "passes").glob("**/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
