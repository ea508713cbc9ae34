"""Builds the C++ kernels. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

openmp = ["-fopenmp"] if sys.platform == "linux" else []
kernels = Extension(
    "autotp._kernels",
    sorted(glob("autotp/csrc/*.cpp")),
    depends=glob("autotp/csrc/*.h"),
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-g0",
        "-fno-math-errno",
        "-Wno-maybe-uninitialized",
        "-Wno-psabi",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        *openmp,
    ],
    extra_link_args=openmp,
    py_limited_api=True,
    optional=True,  # without a compiler, the package installs and uses torch's kernels
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
