"""Imports run one way: the runtime uses the passes and the kernels, and they use neither it nor each other."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("folder", ["passes", "triton_kernels"])
def test_nothing_is_imported_from_above(folder):
    paths = list((Path(__file__).parents[1] / folder).glob("*.py"))
    assert paths
    for path, node in [(each, node) for each in paths for node in ast.walk(ast.parse(each.read_text()))]:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            packages = {name.split(".")[0] for name in names} & {"autotp", "passes", "triton_kernels", "transformers"}
            assert getattr(node, "level", 0) < 2 and not packages, f"{path.name}, line {node.lineno}"


def test_optional_packages_are_not_needed():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['accelerate', 'deepspeed', 'peft', 'triton', 'trl']))"
    assert subprocess.run([sys.executable, "-c", f"{hidden}; import autotp.cli"]).returncode == 0
