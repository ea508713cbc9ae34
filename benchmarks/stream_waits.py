"""Remove each of autotp's waits for a stream in turn, and report which test notices, on the simulated GPU.

tests/simulated_gpu/run python benchmarks/stream_waits.py [WORD ...]

The waits are found in the source, so a new one joins by itself. The tests are those of tests/api/test_streams.py. With
words, only the waits whose names hold one are removed, and no results are kept.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import threading
import types
from pathlib import Path

import harness
import torch
from testbed.ranks import Ranks, simulated_gpu

import autotp

sys.path.append(str(Path(__file__).parents[1] / "tests" / "api"))
from test_streams import CASES

PACKAGE = Path(autotp.__file__).parent
WAITING_CALL = re.compile(r"wait|wait_stream|wait_event|synchronize|record_stream|finish_downloads")
WAIT_OP = re.compile(r"_wait|_collectives\.wait_tensor(\.default)?")
NOT_FOR_A_STREAM = {
    "core/ranks/agreement.py": "gloo, on CPU tensors",
    "core/ranks/meeting.py": "the store",
    "optim/zenflow.py": "ZenFlow's threads",
    "optim/state.py": "ZenFlow's threads",
    "serving/desk.py": "gloo, on CPU tensors, and the store",
    "zero/lockstep.py Lockstep._start_exchange": "gloo, on CPU tensors",
    "passes/redistribute.py Group._swap": "gloo, on CPU tensors",
    "cli/measuring.py": "it only starts and stops a clock",
}


@dataclasses.dataclass(frozen=True)
class Wait:
    path: str  # within the package
    function: str  # the outermost, with its class
    position: tuple[int, int, int, int]  # the line and column at which it starts, and those at which it ends
    text: str

    def __str__(self):
        return f"{self.path}:{self.position[0]} {self.text}"

    @property
    def module(self):
        return importlib.import_module("autotp." + self.path.removesuffix(".py").replace("/", "."))


def position_of(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def is_wait_op(node):
    return isinstance(node, ast.Name | ast.Attribute) and WAIT_OP.fullmatch(ast.unparse(node))


def waits_in(node):
    """Calls that only wait, and the wait op wherever it is called or put into a graph.

    A call that returns what it waited for cannot be left out. The wait inside it can.
    """
    for inner in ast.walk(node):
        if isinstance(inner, ast.Call):
            yield from filter(is_wait_op, [inner.func, *inner.args])
        call = inner.value if isinstance(inner, ast.Expr) else inner.body if isinstance(inner, ast.Lambda) else None
        if isinstance(call, ast.Call) and WAITING_CALL.fullmatch(getattr(call.func, "attr", "")):
            yield call


def functions_in(tree, prefix=""):
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield from functions_in(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node


def all_waits():
    for file in sorted([*PACKAGE.rglob("*.py"), *(PACKAGE / "passes").rglob("*.py")]):
        path = file.relative_to(PACKAGE).as_posix()
        for name, function in functions_in(ast.parse(file.read_text())):
            if not f"{path} {name}".startswith(tuple(NOT_FOR_A_STREAM)):
                yield from (Wait(path, name, position_of(node), ast.unparse(node)) for node in waits_in(function))


class Remover(ast.NodeTransformer):
    """``start().wait()`` becomes ``start()``, and the wait op becomes an op that passes its operand on."""

    def __init__(self, wait):
        self.wait = wait

    def visit(self, node):
        if not isinstance(node, ast.expr) or position_of(node) != self.wait.position:
            return self.generic_visit(node)
        if isinstance(node, ast.Call):
            return node.func.value
        return ast.parse("__import__('torch').ops.aten.alias.default", mode="eval").body


def code_named(code, name):
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from [inner] if inner.co_qualname == name else code_named(inner, name)


@contextlib.contextmanager
def removed(wait):
    """The function that holds the wait runs other code meanwhile."""
    function = inspect.unwrap(functools.reduce(getattr, wait.function.split("."), wait.module))
    file = wait.module.__file__
    tree = ast.fix_missing_locations(Remover(wait).visit(ast.parse(Path(file).read_text())))
    before = function.__code__
    (function.__code__,) = code_named(compile(tree, file, "exec"), wait.function)
    try:
        yield
    finally:
        function.__code__ = before


def run_case(name, wait=None):
    _, function, options = CASES[name]
    torch.compiler.reset()
    with removed(wait) if wait else contextlib.nullcontext():
        function(**options)


def waits_reached_by(name, waits):
    """Run a case as it is. Backward has a thread of its own, which tracing would not follow."""
    lines, reached = {(wait.module.__file__, wait.position[0]): wait for wait in waits}, set()
    files = {file for file, _ in lines}

    def trace(frame, event, argument):
        reached.add(lines.get((frame.f_code.co_filename, frame.f_lineno)))
        return trace if frame.f_code.co_filename in files else None

    with torch.autograd.set_multithreading_enabled(False):
        sys.settrace(trace)
        threading.settrace(trace)  # a read by another rank is answered from a new thread
        try:
            run_case(name)
        finally:
            sys.settrace(None)
            threading.settrace(None)
    return reached - {None}


def first_failure(ranks, wait, names):
    for name in names:
        try:
            ranks(CASES[name][0], run_case, name, wait)
        except AssertionError as error:
            ranks.close()
            fault = re.search(r"(?:simulated GPU(?: saw)?): ([a-z -]+):", str(error))
            return {"test": name, "by": fault[1] if fault else str(error).strip().splitlines()[-1][:100]}
    return {"test": None, "by": f"none of the {len(names)} that reach it"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words
    if not simulated_gpu.is_active():
        parser.error("start this through tests/simulated_gpu/run")
    waits = [wait for wait in dict.fromkeys(all_waits()) if not words or any(word in str(wait) for word in words)]
    ranks, figures = Ranks(timeout=120), {}
    reached = {name: set().union(*ranks(case[0], waits_reached_by, name, waits)) for name, case in CASES.items()}
    for wait in waits:
        figures[str(wait)] = first_failure(ranks, wait, [name for name in CASES if wait in reached[name]])
        print(wait, *figures[str(wait)].values(), sep=" | ", flush=True)
    ranks.close()
    if not words:
        harness.keep("stream_waits-simulated", figures)
    sys.exit(not all(each["test"] for each in figures.values()))


if __name__ == "__main__":
    main()
