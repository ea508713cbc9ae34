"""Install each part of the simulation when the library that it changes is imported."""

import atexit
import importlib
import importlib.abc
import os
import sys

from . import take_faults

# torch asks only once whether there is a GPU, so the C++ library must be loaded first.
BEFORE = {"torch": ["native"]}
AFTER = {
    "torch": ["runtime", "process_groups", "attention", "products", "precision"],
    "torch._inductor.compile_fx": ["inductor"],
    "triton.runtime.interpreter": ["triton_launches"],
    "autotp.optim.gpu": ["large_updates"],
}


def install():
    sys.meta_path.insert(0, _Watcher())
    atexit.register(_fail_on_faults)


def _fail_on_faults():
    if faults := take_faults():
        print(f"The simulated GPU saw: {faults[0]}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exit handler cannot change the status otherwise


def _import_parts(names):
    for name in names:
        importlib.import_module(f"{__package__}.{name}")


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in AFTER:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_with_parts(module):
            _import_parts(BEFORE.get(name, ()))
            execute(module)
            _import_parts(AFTER[name])

        spec.loader.exec_module = execute_with_parts
        return spec
