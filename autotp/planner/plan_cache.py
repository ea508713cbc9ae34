"""Keep the plans that took long to derive, beside Inductor's compiled graphs, for the next start of the same job."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import secrets
import site
import sys
import sysconfig
import time
import types
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.rules.table import USER_RULES

from .example_inputs import Inputs
from .planning import derive_plan
from .plans import Plan

_WORTH_KEEPING = 0.25  # seconds
_PACKAGE = Path(__file__).parents[1]
_DEPTH = 4  # to which a module's settings are described


def cached_plan(model: nn.Module, tp: int, example_inputs: Inputs | None, is_trusted: bool = True) -> Plan:
    """``derive_plan``, unless the same code has planned the same model before and the cache ``is_trusted``."""
    folder = internals.cache_folder()
    if tp == 1 or folder is None:
        return derive_plan(model, tp, example_inputs, count_collectives=False)
    path = Path(folder, "autotp", f"plan-{_key(model, tp, example_inputs)}")
    if is_trusted and (plan := _read(path, model, tp)):
        return plan
    start = time.monotonic()
    plan = derive_plan(model, tp, example_inputs, count_collectives=False)
    with contextlib.suppress(OSError):  # a job must not fail for its cache
        path.unlink(missing_ok=True)
        if time.monotonic() - start > _WORTH_KEEPING:
            _write(path, plan)
    return plan


def _write(path: Path, plan: Plan) -> None:
    """A checksum, and the plan with what the key cannot cover: the code that forward may have called."""
    text = json.dumps({"files": _users_files(), "libraries": _libraries(), "plan": plan.to_json()}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    draft.write_bytes(hashlib.sha256(text).hexdigest().encode() + b"\n" + text)
    draft.replace(path)


def _read(path: Path, model: nn.Module, tp: int) -> Plan | None:
    """``None`` for a plan that is missing, damaged or stale."""
    with contextlib.suppress(OSError, UsageError):
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum != hashlib.sha256(text).hexdigest().encode():
            return None
        entry = json.loads(text)
        is_edited = any(_file_digest(file) != digest for file, digest in entry["files"].items())
        is_upgraded = any(entry["libraries"].get(name, version) != version for name, version in _libraries().items())
        if not (is_edited or is_upgraded):
            plan = Plan.from_json(entry["plan"])
            plan.require_fit(model, tp)
            return plan
    return None


def _users_files() -> dict[str, str]:
    """The imported sources that no installer has put in place, with their digests."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), str(_PACKAGE))
    files = {str(vars(module).get("__file__")) for module in _imported().values()}
    return {file: _file_digest(file) for file in files if file.endswith(".py") and not file.startswith(installed)}


def _libraries() -> dict[str, str]:
    packages = {name: module for name, module in _imported().items() if "." not in name}
    return {
        name: str(vars(package)["__version__"]) for name, package in packages.items() if "__version__" in vars(package)
    }


def _imported() -> dict[str, types.ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if isinstance(module, types.ModuleType)}


def _file_digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if os.path.exists(file) else ""


def _key(model: nn.Module, tp: int, example_inputs: Inputs | None) -> str:
    """A digest of all that a trace depends on: the code, the settings, the shapes and the device."""
    parts: list[Any] = [tp, torch.__version__, torch.cuda.is_available(), torch.cuda.is_initialized(), _own_code()]
    parts.append([(str(op), _describe(getattr(builder, "rule", builder))) for op, builder in USER_RULES.items()])
    parts.append(internals.pytree.tree_map(_describe, example_inputs))
    described: dict[int, str] = {}  # by id, since each block holds the same config
    for path, module in model.named_modules(remove_duplicate=False):
        classes = [(cls.__qualname__, _source_digest(cls.__module__)) for cls in type(module).__mro__]
        members = vars(module) | {"its class's forward": type(module).forward}
        described |= {id(value): _describe(value) for value in members.values() if id(value) not in described}
        parts.append((path, classes, [(name, described[id(value)]) for name, value in members.items()]))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _describe(value: Any, depth: int = _DEPTH) -> str:
    """Without addresses, which change from one start to the next. Modules are described by themselves."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} {value.dtype} {value.device.type}"
    if isinstance(value, (bool, int, float, str, torch.dtype)) or value is None:
        return repr(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    name = f"{named.__qualname__} {_source_digest(getattr(named, '__module__', None))}"
    if depth == 0 or isinstance(value, (nn.Module, type, types.ModuleType)):
        return name
    return f"{name} {[_describe(member, depth - 1) for member in _members(value)]}"


def _members(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return [value.__code__.co_firstlineno, value.__defaults__, *(value.__closure__ or ()), *_globals_of(value)]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # it has no value yet
            return [value.cell_contents]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [member for key in sorted(items, key=str) for member in (str(key), items[key])]


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The functions and constants that it names. A script can replace them without any file changing."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [each for each in named if isinstance(each, (types.FunctionType, bool, int, float, str))]


@functools.cache
def _source_digest(module_name: str | None) -> str:
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if file is None or not file.endswith(".py") or not os.path.exists(file):
        return str(os.getpid()) if module_name == "__main__" else str(module_name)  # a notebook's code can change
    return _file_digest(file)


@functools.cache
def _own_code() -> str:
    sources = sorted([*_PACKAGE.glob("planner/**/*.py"), *(_PACKAGE / "passes").glob("**/*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
