"""Compile the Triton kernels for three GPUs, with none at hand. A process of its own, away from the interpreter."""

import re

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from autotp.runtime.loss import kernels
from autotp.triton_kernels import loss, optimizer

ADAM = {"GRAD": tl.bfloat16, "FIRST": tl.float32, "SECOND": tl.float32, "COPY": tl.bfloat16, "FOLLOW_COPY": True}
LION = {"GRAD": tl.float16, "FIRST": tl.bfloat16, "SECOND": None, "COPY": None, "FOLLOW_COPY": False}
POINTERS = {"table": "*i64", "rows": "i32", "scale": "*fp32", "sums": "*fp32"}
UPDATE, NORM = (optimizer.BLOCK, optimizer.WARPS), (optimizer.NORM_BLOCK, optimizer.NORM_WARPS)
# With the block and the warps, and the number of tensors that are read and written.
CASES = [
    (optimizer.update, ADAM, UPDATE, 5, 4),
    (optimizer.update, LION, UPDATE, 3, 2),
    (optimizer.squares, {"TYPE": tl.bfloat16}, NORM, 1, 0),
]

TARGETS = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
ODD_ROWS = {"WIDTH": 50257, "STRIDE": 50272}
STATISTICS = {"BLOCK": kernels.STATISTICS_BLOCK, "CAPPED": True} | ODD_ROWS
GRADIENT = {"BLOCK": kernels.GRADIENT_BLOCK, "CAPPED": True, "RANKS": 3, "RANKS_BLOCK": 4} | ODD_ROWS
# With the warps, and the pointers that must be read or written 16 bytes at a time.
LOSS_CASES = [
    (loss.statistics, STATISTICS, kernels.STATISTICS_WARPS, {"logits": "*bf16"}),
    (loss.gradient, GRADIENT, kernels.GRADIENT_WARPS, {"logits": "*bf16"}),
    (loss.gradient, GRADIENT | {"CAPPED": False, "RANKS": 1, "RANKS_BLOCK": 1}, 4, {"logits": "*fp16"}),
    (loss.rescale, {"IN_PLACE": True, "BLOCK": 4096}, 4, {"source": "*bf16", "out": "*bf16", "count": "i64"}),
    (loss.rescale, {"IN_PLACE": False, "BLOCK": 4096}, 4, {"source": "*fp32", "out": "*fp16", "count": "i64"}),
]
LOSS_TYPES = {"targets": "*i64", "inner": "fp32", "outer": "fp32"} | dict.fromkeys(
    ("out", "partials", "grads", "factor"), "*fp32"
)


def build_loss_kernels(target):
    for kernel, constants, warps, aligned in LOSS_CASES:
        types = LOSS_TYPES | aligned | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, "i32") for name in kernel.arg_names}
        hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
        code = triton.compile(ASTSource(kernel, signature, constants, hints), target, {"num_warps": warps}).asm
        if target.backend == "cuda":
            for verb in ("ld",) if kernel is loss.statistics else ("ld", "st"):
                assert re.search(rf"{verb}\.global\S*\.v4\.b32", code["ptx"]), (target, constants, verb)
        else:
            assert re.search(r"(global|buffer)_load_dwordx4", code["amdgcn"]), (target, constants)
        print("built", target.arch, kernel.__name__)


for target in TARGETS:
    build_loss_kernels(target)
    for kernel, constants, (block, warps), read, written in CASES:
        constants = constants | {"ALIGNED": True, "BLOCK": block}
        signature = {
            name: "constexpr" if name in constants else POINTERS.get(name, "fp32") for name in kernel.arg_names
        }
        code = triton.compile(ASTSource(kernel, signature, constants), target, {"num_warps": warps}).asm
        if target.backend == "cuda":
            each = block // (warps * target.warp_size)
            for verb, tensors in (("ld", read), ("st", written)):
                wide = len(re.findall(rf"{verb}\.global\S*\.v[24]\.b32", code["ptx"]))
                assert wide >= tensors * each // 4, (target, constants, verb, wide)
            assert "convert_layout" not in code["ttgir"], "values pass through shared memory"
        else:
            assert re.search(r"(global|buffer)_load_dwordx[24]", code["amdgcn"]), (target, constants)
        print("ok", target.arch, kernel.__name__)
