"""What import-linter cannot see: the top folder, imports inside functions, and the private names of libraries."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from stored import ROOT

PACKAGE = ROOT / "autotp"
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for folder in ("autotp", "passes", "triton_kernels")
    for path in (ROOT / folder).rglob("*.py")
    if path == path.resolve()
}
# A plain torch model needs none of these.
OPTIONAL = (
    "wandb",
    "torch.utils.tensorboard",
    "sentence_transformers",
    "torchmetrics",
    "accelerate",
    "transformers",
    "huggingface_hub",
    "triton",
    "autotp.triton_kernels",
    "accelerator",
)
OPTIONAL += (
    "bitsandbytes",
    "peft",
    "torchao",
    "for_scripts",
    "for_fabric",
    "accelerators.for_scripts",
)


def nodes(*kinds):
    for path, tree in SOURCES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]


def test_a_folder_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 6
    assert max(Counter(Path(path).parent for path in SOURCES).values()) <= 20


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes(ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Thread"]  # a module's own state for each thread


def test_the_note_names_each_of_the_few_tensor_subclasses():
    found = {"Tensor", "Parameter"}
    for _ in range(4):
        for _, node in nodes(ast.ClassDef):
            if any(ast.unparse(base).rpartition(".")[2] in found for base in node.bases):
                found.add(node.name)
    note = ast.get_docstring(SOURCES["autotp/runtime/tensors/__init__.py"])
    assert set(re.findall(r"^- ``(\w+)``", note, re.MULTILINE)) == found - {"Tensor", "Parameter"}
    assert len(found) - 2 <= 10


def test_frames_only_name_lines_in_messages():
    for path, node in nodes(ast.Import, ast.ImportFrom):
        assert not any(name.startswith(("unittest", "gc.get_referrers")) for name in imported_by(node)), path
    looks = {"f_code", "f_globals", "f_locals", "f_back", "get_referrers", "getsource"}
    naming_a_stuck_call = {"autotp/core/ranks/waits.py", "passes/torch_internals/distributed.py"}
    found = {path for path, node in nodes(ast.Attribute) if node.attr in looks}
    assert found <= {"autotp/core/places.py", *naming_a_stuck_call}


def test_an_import_inside_a_function_is_for_an_optional_dependency():
    for path, function in nodes(ast.FunctionDef):
        for node in ast.walk(function):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert all(name.startswith(OPTIONAL) for name in imported_by(node)), f"{path}:{node.lineno}"


def our_own_names():
    names = {node.name for _, node in nodes(ast.FunctionDef, ast.ClassDef)}
    names |= {node.id for _, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    for path, node in nodes(ast.Attribute):
        if isinstance(node.ctx, ast.Store) and "_internals" not in path:
            names.add(node.attr)
    return names | {"_replace", "_exit", "_getframe", "_current_frames"}  # documented in the standard library


def test_the_private_names_of_a_library_are_used_in_one_place():
    ours, found = our_own_names(), []
    for path, node in nodes(ast.Attribute):
        is_op = ast.unparse(node.value).endswith(("aten", "ops"))  # an op's name is part of the graphs that torch gives
        if re.match(r"_(?!_|autotp)", node.attr) and node.attr not in ours and not is_op:
            found.append((path, node.lineno, node.attr))
    for path, node in nodes(ast.Import, ast.ImportFrom):
        found += [(path, node.lineno, name) for name in imported_by(node) if re.search(r"\._[a-zA-Z]", name)]
    assert any("_internals" in path for path, *_ in found)
    assert [each for each in found if "_internals" not in each[0]] == []


def test_optional_packages_are_not_needed():
    optional = ["accelerate", "bitsandbytes", "deepspeed", "lightning", "peft", "torchao", "triton", "trl"]
    hidden = f"import sys; sys.modules.update(dict.fromkeys({optional}))"
    assert subprocess.run([sys.executable, "-c", f"{hidden}; import autotp.cli"]).returncode == 0
