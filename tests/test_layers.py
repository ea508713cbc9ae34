"""What import-linter cannot see: the top folder, imports inside functions, and the private names of libraries."""

import ast
import re
import subprocess
import sys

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
    "choosing.Undecided",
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


def test_the_top_folder_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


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
