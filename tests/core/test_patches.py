"""What autotp changes in other libraries, and what it says when their private parts have moved."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import types
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
import transformers
from stored import ROOT
from test_layers import SOURCES, nodes

import autotp
from autotp.core import patches, transformers_internals
from autotp.core.expectations import Has, Takes
from autotp.core.patches import PATCHES
from autotp.passes import torch_internals

TARGETS = {target for patch in PATCHES for target in patch.targets}
LISTED_NAMES = {target.rpartition(".")[2] for target in TARGETS}
CHANGED_IN_PLACE = {
    target.rpartition(".")[2]
    for patch in PATCHES
    for target, expected in patch.targets.items()
    if isinstance(expected, Has) and expected.attributes
}


def test_the_manual_has_the_list():
    rows = [
        f"| {', '.join(f'`{name}`' for name in each.targets)} | {each.when} | {each.why} | {each.if_changed.value} |"
        for each in PATCHES
    ]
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
    listed = [pkgutil.resolve_name(target) for target, seen in patches._seen.items() if seen.is_wrapper]
    listed.append(pkgutil.resolve_name("torch.nn.attention.flex_attention.flex_attention"))  # routed as a kernel
    return {name: any(value is each for each in listed) for name, value in found.items()}


def test_the_list_has_all_that_is_changed():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        found = pool.submit(ours_in_libraries).result()
    hooks = {
        "torch.optim.optimizer._global_optimizer_pre_hooks": "register_optimizer_step_pre_hook",
        "torch.nn.modules.module._global_module_registration_hooks": "register_module_module_registration_hook",
        "torch.nn.modules.module._global_parameter_registration_hooks": "register_module_parameter_registration_hook",
    }
    assert {name for name, is_listed in found.items() if not is_listed} == hooks.keys()
    assert {f"{table.rpartition('.')[0]}.{function}" for table, function in hooks.items()} <= TARGETS
    assert found["torch.autograd.backward"] and found["torch.optim.Optimizer.add_param_group"]


def imported_from_libraries(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        if isinstance(node, ast.ImportFrom) and not node.level and not node.module.startswith("autotp"):
            names |= {alias.asname or alias.name for alias in node.names}
    return names


def test_no_name_of_a_library_is_assigned_to():
    """That would go past the check in ``patches.wrap``."""
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            is_store = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
            is_setattr = isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
            if is_store or is_setattr:
                owner = re.match(r"\w*", ast.unparse(node.value if is_store else node.args[0]))[0]
                assert owner not in imported_from_libraries(tree) - CHANGED_IN_PLACE, f"{path}:{node.lineno}"


def test_what_is_replaced_for_a_while_is_listed():
    names = set()
    for _, function in nodes(ast.FunctionDef):
        if re.search(r"temporarily\((utils|flex_module)", ast.unparse(function)):
            texts = [node.value for node in ast.walk(function) if isinstance(node, ast.Constant)]
            names |= {text for text in texts if isinstance(text, str) and text.isidentifier()}
            names |= {node.arg for node in ast.walk(function) if isinstance(node, ast.keyword) and node.arg}
    assert "_validate_device" in names and names <= LISTED_NAMES


def test_what_is_set_on_a_librarys_object_is_listed():
    stores = [node for _, node in nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    ours = {node.attr for node in stores if ast.unparse(node.value) in ("self", "cls")}
    ours |= {node.id for _, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}  # declared in a class
    private = {node.attr for node in stores if re.match(r"_(?!_|autotp)", node.attr)}
    on_our_own = {"_boxed_call", "_backward_hooks", "_post_accumulate_grad_hooks"}  # functions, and wrapped parameters
    assert private - ours - LISTED_NAMES == on_our_own


def test_a_private_method_that_is_overridden_is_listed():
    trl = pytest.importorskip("trl")
    modules = ["accelerators.for_scripts", "accelerators.for_trainer"]
    modules += ["strategies.for_fabric"] if importlib.util.find_spec("lightning") else []
    for module in modules:
        importlib.import_module(f"autotp.frontends.{module}")
    classes = [autotp.trainer(getattr(trl, f"{name}Trainer")) for name in ("SFT", "DPO", "KTO", "GRPO", "Distillation")]
    for name, module in list(sys.modules.items()):
        classes += filter(inspect.isclass, list(vars(module).values())) if name.startswith("autotp.") else []
    overridden = set()
    for cls in classes:
        ours = [base for base in cls.__mro__ if base.__module__.startswith("autotp")]
        theirs = [base for base in cls.__mro__ if base not in ours]
        methods = {name for base in ours for name, member in vars(base).items() if inspect.isfunction(member)}
        overridden |= {
            name for name in methods if re.fullmatch("_.*[^_]", name) and any(name in vars(b) for b in theirs)
        }
    assert "_load_from_checkpoint" in overridden and overridden <= LISTED_NAMES


def test_a_name_that_is_not_listed_cannot_be_wrapped():
    with pytest.raises(KeyError):
        patches.wrap("torch.nn.Module._apply", lambda stock: stock)


@pytest.mark.parametrize(
    ("expectation", "value", "difference"),
    [
        (Takes("a b", "a b c"), lambda a, b, c=1: None, None),
        (Takes("a b"), lambda b, a: None, "takes (b, a)"),
        (Takes("a b"), lambda a, b, **more: None, "takes (a, b, **)"),
        (Takes("a ..."), lambda a, b: None, None),
        (Takes("a ..."), lambda b, a: None, "takes (b, a)"),
        (Takes("a b"), lambda *args, **kwargs: None, None),
        (Takes("..."), None, "is not a function"),
        (Has("append"), (), "has no append"),
    ],
)
def test_what_an_expectation_notices(expectation, value, difference):
    assert expectation.difference(value) == difference


def test_importing_needs_no_list_of_classes_for_foreach(monkeypatch):
    monkeypatch.delattr(sys.modules["torch.optim.optimizer"], "_foreach_supported_types")
    monkeypatch.setattr(sys.modules["torch.utils._foreach_utils"], "_foreach_supported_types", classes := [])
    import_internals_again().allow_foreach(int)
    assert classes == [int]


def import_internals_again():
    others = {key: module for key, module in sys.modules.items() if not key.startswith(torch_internals.__name__)}
    with mock.patch.dict(sys.modules, others, clear=True), mock.patch.object(autotp.passes, "torch_internals"):
        return importlib.import_module(torch_internals.__name__)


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
    with pytest.raises(ImportError, match=f"supports torch 2.11 to .*{name}"):
        import_internals_again()


def test_a_missing_part_of_transformers_names_the_versions(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "_keys_to_ignore_on_save")
    with pytest.raises(ImportError, match=r"supports transformers 5.17 to .*_keys_to_ignore_on_save"):
        transformers_internals.require_supported_models.__wrapped__()
