"""Compile the device's C++ library on first use. Nothing here imports torch."""

import fcntl
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
FLAGS = ["-std=c++20", "-O1", "-w", "-fPIC", "-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO", "-DAT_PER_OPERATOR_HEADERS"]


def _torch_folder():
    return Path(importlib.metadata.distribution("torch").locate_file("torch"))


def _compiler():
    return shlex.split(os.environ.get("CXX", "c++"))


def obstacle():
    """Why the device cannot be simulated here, or ``None``."""
    if sys.platform != "linux":
        return "it needs Linux"
    if any((_torch_folder() / "lib" / f"libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        return "it needs torch's CPU build"
    return None if shutil.which(_compiler()[0]) else "it needs a C++ compiler"


def library():
    """The library for these sources and this torch. Of several processes that ask at once, one builds it."""
    if reason := obstacle():
        raise RuntimeError(f"No GPU can be simulated here: {reason}")
    torch = _torch_folder()
    inputs = [str(torch), importlib.metadata.version("torch"), *FLAGS, *map(Path.read_text, sorted(SOURCES.iterdir()))]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotp")
    built = cache / f"simulated-gpu-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            print("Building the simulated GPU, which takes under a minute", file=sys.stderr)
            partial = built.with_suffix(".partial")
            linking = ["-shared", f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
            source = [f"-I{torch / 'include'}", SOURCES / "library.cpp"]
            subprocess.run([*_compiler(), *FLAGS, *source, *linking, "-o", partial], check=True)
            partial.rename(built)
    return built
