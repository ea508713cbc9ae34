"""One rank's head and mean cross-entropy, forward and backward: autotp, Liger and torch.compile on one device.

python benchmarks/loss.py [--sweep] [--tokens 8192] [--shrink 1]

Collectives are replaced by local copies. Peak memory is counted above the input and the weight. --sweep times
autotp's tunables instead of the peers, and --shrink divides every size, for a rehearsal on a CPU.
"""

import argparse
import functools
import importlib.util
import itertools
import statistics
import time
from unittest import mock

import torch
import torch.nn.functional as F

from autotp.passes.redistribute import Group
from autotp.runtime.loss import chunks, kernels
from autotp.runtime.loss.ledger import Habits
from autotp.runtime.loss.logits import Logits
from autotp.runtime.loss.product import Product
from autotp.runtime.loss.tokens import Tokens

HEADS = {"llama-3-8b": (4096, 128256, None), "gemma-2-9b": (3584, 256000, 30.0)}  # width, vocabulary, cap
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)


class OneRank(Group):
    def all_gather(self, x):
        return x.expand(self.size, *x.shape).contiguous()

    def all_reduce(self, x):
        return x.clone()


class Case:
    def __init__(self, name, tp, arguments):
        width, size, self.cap = HEADS[name]
        tokens, width = arguments.tokens // arguments.shrink, width // arguments.shrink
        piece = kernels.ceil_div(size // tp // arguments.shrink, 16) * 16
        self.name = f"{name} tp={tp}"
        self.vocabulary = chunks.Vocabulary(piece * tp, 0, piece, OneRank("", 0, tp) if tp > 1 else None)
        self.x = torch.randn(tokens, width, dtype=DTYPE, device=DEVICE, requires_grad=True)
        self.weight = (0.02 * torch.randn(piece, width, dtype=DTYPE, device=DEVICE)).requires_grad_()
        self.labels = torch.randint(piece, (tokens,), device=DEVICE)

    def report(self, label, loss_of):
        def step():
            self.x.grad = self.weight.grad = None
            loss_of(self).backward()

        ms, host_ms = measure(step, rounds=5 if self.vocabulary.group else 2)
        self.x.grad = self.weight.grad = None
        teraflops = 6 * self.x.shape[0] * self.weight.numel() / ms / 1e9
        line = f"{self.name:17} {label:34} {ms:8.2f} ms {teraflops:5.0f} TFLOP/s, host {host_ms:6.2f} ms"
        print(line + (f", peak {peak_bytes(step) / 2**20:6.0f} MiB" if ON_GPU else ""), flush=True)


def capped(logits, cap):
    return logits if cap is None else torch.tanh(logits / cap) * cap


def postponed(case):
    product = Product(case.x, case.weight, None, case.vocabulary, Tokens(len(case.x)), Habits(), as_whole=None)
    return capped(Logits.of(product, case.x.shape[:1]), case.cap).float()


def fused(case):
    return F.cross_entropy(postponed(case), case.labels)


def fused_per_token(case):
    return -postponed(case).log_softmax(-1).gather(-1, case.labels[:, None]).mean()


def liger(case):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(softcap=case.cap)(case.weight, case.x, case.labels)


@torch.compile(backend="inductor" if ON_GPU else "aot_eager")
def whole_logits(x, weight, labels, cap):
    return F.cross_entropy(capped(x @ weight.flatten(0, 1).T, cap).float(), labels)


def compiled(case):
    """One compilation serves every tp, and still knows that the vocabulary is a multiple of 16."""
    weight = case.weight.unflatten(0, (-1, 16))
    torch._dynamo.maybe_mark_dynamic(weight, 0)
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, specialize_float=True):
        return whole_logits(case.x, weight, case.labels, case.cap)


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(step, rounds=5, repeats=3):
    """Milliseconds a step, and the host's share. In a run of steps the host can get ahead, as in training."""
    step()
    totals, hosts = [], []
    for _ in range(rounds):
        start = now()
        for _ in range(repeats):
            step()
        hosts.append(time.perf_counter() - start)
        totals.append(now() - start)
    return (1e3 * statistics.median(times) / repeats for times in (totals, hosts))


def peak_bytes(step):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def compare(arguments):
    """The compiled peer comes last, since it takes the longest to start."""
    contenders = {"autotp": fused, "autotp, log-probabilities": fused_per_token}
    if ON_GPU and importlib.util.find_spec("liger_kernel"):
        contenders["liger"] = liger
    for group in (contenders, {"torch.compile": compiled}):
        for name, tp in itertools.product(HEADS, (4, 8, 1)):
            case = Case(name, tp, arguments)
            for label, loss_of in group.items():
                case.report(label, loss_of)


def sweep(arguments):
    for tp in (4, 8):
        case = Case("llama-3-8b", tp, arguments)
        for mib in (32, 64, 128, 256, 512):
            with mock.patch.object(chunks, "CHUNK_BYTES", mib * 2**20 // arguments.shrink**2):
                case.report(f"CHUNK_BYTES={mib} MiB", fused)
        with mock.patch.object(kernels, "ROW_ALIGNMENT", 64):
            case.report("ROW_ALIGNMENT=64", fused)
    for name in HEADS:
        sweep_kernels(Case(name, 4, arguments))


def sweep_kernels(case):
    """On all tokens at once, so that launching does not show."""
    logits = case.x.detach() @ case.weight.detach().T
    transform = kernels.Transform() if case.cap is None else kernels.Transform(case.cap, 1 / case.cap)
    found, grads = torch.zeros(2, 3, len(logits), device=DEVICE)
    operands, chosen = (logits, case.labels, 0, transform), kernels.kernels_for(logits)
    launches = {
        "STATISTICS": (functools.partial(chosen.statistics, *operands, found), 1),
        "GRADIENT": (functools.partial(chosen.gradient, *operands, found[:1], grads), 2),
    }
    shapes = [(1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8), (8192, 8), (8192, 16)]
    for (kernel, (launch, passes)), (block, warps) in itertools.product(launches.items(), shapes):
        with mock.patch.multiple(kernels, **{f"{kernel}_BLOCK": block, f"{kernel}_WARPS": warps}):
            ms, _ = measure(launch, repeats=10)
        label = f"{kernel}_BLOCK={block}, _WARPS={warps}"
        print(f"{case.name:17} {label:34} {ms:8.3f} ms {passes * logits.nbytes / ms / 1e6:5.0f} GB/s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--shrink", type=int, default=1 if ON_GPU else 128)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "CPU", "torch", torch.__version__, DTYPE, vars(arguments))
    (sweep if arguments.sweep else compare)(arguments)


if __name__ == "__main__":
    main()
