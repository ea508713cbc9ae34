"""What autotp changes in other libraries, and what it says when their private parts have moved."""

import importlib
import pkgutil
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
import transformers
from stored import ROOT

from autotp.core import transformers_internals
from autotp.core.patches import PATCHES
from autotp.passes import torch_internals

TARGETS = {target for patch in PATCHES for target in patch.targets}


def test_the_manual_has_the_list():
    rows = [f"| {', '.join(f'`{name}`' for name in patch.targets)} | {patch.when} | {patch.why} |" for patch in PATCHES]
    section = (ROOT / "docs" / "interface.md").read_text().split("## What autotp changes in other libraries")[1]
    table = [line for line in section.split("\n## ")[0].splitlines() if line.startswith("| `")]
    assert table == rows, "the table should be:\n" + "\n".join(rows)


def is_ours(value):
    """A hook may be wrapped, so that Dynamo does not trace it."""
    functions = (value, value.__dict__.get("__wrapped__")) if isinstance(value, types.FunctionType) else (value,)
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(code is not None and code.co_filename.startswith(str(ROOT / "autotp")) for code in codes)


def ours_in_libraries():
    """The functions of autotp that libraries hold after a step in float16, in modules, classes and hook tables."""
    import autotp

    model = autotp.compile(torch.nn.Linear(2, 2), dtype=torch.float16, inductor=False)
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "transformers", "accelerate", "peft", "trl"):
            for key, value in list(vars(module).items()):
                members = vars(value) if type(value) is type or type(value).__name__ == "ABCMeta" else {}
                found |= {f"{name}.{key}.{inner}": each for inner, each in members.items() if is_ours(each)}
                if type(value).__name__ == "function" and is_ours(value):
                    found[f"{name}.{key}"] = value
                if key.endswith("_hooks") and isinstance(value, dict) and any(map(is_ours, value.values())):
                    found[f"{name}.{key}"] = None
    listed = [pkgutil.resolve_name(target) for target in TARGETS if not target.startswith(("trl", "peft"))]
    return {name: any(value is each for each in listed) for name, value in found.items()}


def test_the_list_has_all_that_is_changed():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        found = pool.submit(ours_in_libraries).result()
    hooks = {
        "torch.optim.optimizer._global_optimizer_pre_hooks": "register_optimizer_step_pre_hook",
        "torch.optim.optimizer._global_optimizer_post_hooks": "register_optimizer_step_post_hook",
        "torch.nn.modules.module._global_module_registration_hooks": "register_module_module_registration_hook",
        "torch.nn.modules.module._global_parameter_registration_hooks": "register_module_parameter_registration_hook",
    }
    assert {name for name, is_listed in found.items() if not is_listed} == hooks.keys()
    assert {f"{table.rpartition('.')[0]}.{function}" for table, function in hooks.items()} <= TARGETS
    assert found["torch.autograd.backward"] and found["torch.optim.Optimizer.add_param_group"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("torch._C", "_current_graph_task_id"),
        ("torch", "_foreach_copy_"),
        ("torch._inductor.compile_fx", "compile_fx_inner"),
        ("torch.nn.attention.flex_attention", "_validate_device"),
    ],
)
def test_a_missing_part_of_torch_fails_at_import(monkeypatch, owner, name):
    monkeypatch.delattr(importlib.import_module(owner), name)
    others = {key: module for key, module in sys.modules.items() if not key.startswith(torch_internals.__name__)}
    with (
        mock.patch.dict(sys.modules, others, clear=True),
        pytest.raises(ImportError, match=f"supports torch 2.11 to .*{name}"),
    ):
        importlib.import_module(torch_internals.__name__)


def test_a_missing_part_of_transformers_names_the_versions(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "_keys_to_ignore_on_save")
    with pytest.raises(ImportError, match=r"supports transformers 5.17 to .*_keys_to_ignore_on_save"):
        transformers_internals.require_supported_models.__wrapped__()
