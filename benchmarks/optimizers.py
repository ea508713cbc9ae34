"""An AdamW step under autotp, torch and DeepSpeed, beside a loop that only touches the same memory.

python benchmarks/optimizers.py [--device cpu] [--parameters 100e6]
"""

import argparse
import importlib.util
import os
import sys
import time

import harness
import tables
import torch

import autotp

TENSORS = 24


def make(size, device, dtype=torch.float32):
    parameters = [torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype).uniform_()) for _ in range(TENSORS)]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 0.01)
    return parameters


def touch(size, device):
    """Reads four arrays and writes three, as the plain step does."""
    if device == "cuda":  # a copy of as many bytes
        source, target = (torch.empty(int(3.5 * size * TENSORS), device=device) for _ in range(2))
        return lambda: target.copy_(source)
    from torch.utils.cpp_extension import load_inline

    loop = """void touch(at::Tensor w, at::Tensor g, at::Tensor m, at::Tensor v) {
      float *__restrict a = w.data_ptr<float>(), *__restrict b = g.data_ptr<float>();
      float *__restrict c = m.data_ptr<float>(), *__restrict d = v.data_ptr<float>();
      const int64_t n = w.numel();
      _Pragma("omp parallel for simd") for (int64_t i = 0; i < n; ++i) a[i] += b[i], c[i] += b[i], d[i] += b[i];
    }"""
    flags = ["-O3", "-march=native", "-fopenmp"]
    library = load_inline("touch", loop, functions="touch", extra_cflags=flags, extra_ldflags=["-fopenmp"])
    arrays = [[torch.ones(size, device=device) for _ in range(4)] for _ in range(TENSORS)]
    return lambda: [library.touch(*each) for each in arrays]


def sequences(cls, size, device):
    """A peer's plain step, clipped step, and step from a bfloat16 gradient to a bfloat16 weight."""
    masters, halves = make(size, device), make(size, device, torch.bfloat16)
    optimizer, grads = cls(masters), [p.grad for p in masters]

    def clipped():
        torch.nn.utils.clip_grad_norm_(masters, 1e9, foreach=True)
        optimizer.step()

    @torch.no_grad()
    def mixed():
        torch._foreach_copy_(grads, [p.grad for p in halves])
        clipped()
        torch._foreach_copy_(halves, masters)

    return optimizer.step, clipped, mixed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--parameters", type=float, default=100e6)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for ninja
    device, size = arguments.device, int(arguments.parameters) // TENSORS // 64 * 64
    weights = make(size, device)
    contenders = {
        "autotp": (
            autotp.AdamW(weights).step,
            autotp.AdamW(weights, max_grad_norm=1e9).step,
            autotp.AdamW(make(size, device, torch.bfloat16), max_grad_norm=1e9).step,
        ),
        "torch, fused": sequences(lambda p: torch.optim.AdamW(p, fused=True), size, device),
        "a loop that only touches the memory": (touch(size, device),),
    }
    if device == "cpu" and importlib.util.find_spec("deepspeed"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        contenders["DeepSpeedCPUAdam"] = sequences(lambda p: DeepSpeedCPUAdam(p, weight_decay=0.01), size, device)
    times = {(name, k): [] for k in range(3) for name, steps in contenders.items() if k < len(steps)}
    for _ in range(2 + arguments.rounds):
        for (name, k), samples in times.items():
            start = time.perf_counter()
            contenders[name][k]()
            if device == "cuda":
                torch.cuda.synchronize()
            samples.append(time.perf_counter() - start)
    columns = list(tables.OPTIMIZER_STEPS)
    figures = {f"{name}, {columns[k]}": {"ms": [1000 * x for x in each[2:]]} for (name, k), each in times.items()}
    harness.keep("optimizers", figures, device)


if __name__ == "__main__":
    main()
