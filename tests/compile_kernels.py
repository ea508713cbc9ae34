"""Compile the Triton kernels for three GPUs, with none at hand. A process of its own, away from the interpreter."""

import re

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from autotp.triton_kernels import optimizer

ADAM = {"GRAD": tl.bfloat16, "FIRST": tl.float32, "SECOND": tl.float32, "COPY": tl.bfloat16, "FOLLOW_COPY": True}
LION = {"GRAD": tl.float16, "FIRST": tl.bfloat16, "SECOND": None, "COPY": None, "FOLLOW_COPY": False}
POINTERS = {"table": "*i64", "rows": "i32", "scale": "*fp32", "sums": "*fp32"}
# With the bytes that each element reads and writes.
CASES = [
    (optimizer.update, ADAM, 16, 14),
    (optimizer.update, LION, 8, 6),
    (optimizer.squares, {"TYPE": tl.bfloat16}, 2, 0),
]

for target in (GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)):
    for kernel, constants, read, written in CASES:
        constants = constants | {"ALIGNED": True, "BLOCK": optimizer.BLOCK}
        signature = {
            name: "constexpr" if name in constants else POINTERS.get(name, "fp32") for name in kernel.arg_names
        }
        code = triton.compile(ASTSource(kernel, signature, constants), target).asm
        if target.backend == "cuda":
            each = optimizer.BLOCK // (4 * target.warp_size)
            for verb, size in (("ld", read), ("st", written)):
                wide = len(re.findall(rf"{verb}\.global\S*\.v4\.b32", code["ptx"]))
                assert wide >= each * size // 16, (target, constants, verb, wide)
        else:
            assert re.search(r"(global|buffer)_load_dwordx4", code["amdgcn"]), (target, constants)
        print("ok", target.arch, kernel.__name__)
