"""Compare a parallel model with plain PyTorch, and count what a step really does."""

import collections
import copy
import ctypes
import dataclasses
import gc
import itertools
import math
import re
import sys
import time

import torch
import torch.distributed as dist

import autotp
from autotp.core.layout import own_shard
from autotp.runtime.parameters.whole_tensor import WholeTensor

from . import zoo

TASKS = {"bert": "masked-lm", "t5": "seq2seq", "vit": "image-classification", "whisper": "speech-seq2seq"}
TOLERANCE = 1e-4
CHECK = ("gloo:all_gather", ["unsigned char"])


def build(name, task=None, attention=None, **sizes):
    model, batch = zoo.build(name, task or TASKS.get(name, "causal-lm"), **sizes)
    if attention:
        model.set_attn_implementation(attention)
    return model, batch


def compiled_copy(model, tp=None, **options):
    return autotp.compile(copy.deepcopy(model), tp or dist.get_world_size(), **{"inductor": False} | options)


def loss_of(model, batch):
    output = model(**batch) if isinstance(batch, dict) else model(*batch)
    if isinstance(output, tuple):
        output = output[0]
    loss = getattr(output, "loss", output)
    return loss if loss.ndim == 0 else (loss * torch.arange(loss.numel()).cos().view(loss.shape).to(loss)).sum()


def step(model, batch):
    model.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    return loss.detach()


class Means(torch.overrides.TorchFunctionMode):
    """Notes the autograd node of each mean cross-entropy of plain PyTorch, with its number of labels."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_loss = function in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
        if is_loss and kwargs["reduction"] == "mean" and result.requires_grad:
            self.found.append((result.grad_fn, (args[1] != kwargs["ignore_index"]).sum().item()))
        return result


def accumulate(loss_of_batch, batches, factor=1):
    """The reference under dp: one process takes the ranks' batches, and every label weighs the same."""
    losses, means = [], []
    for batch in batches:
        with Means() as mode:
            losses.append(loss_of_batch(batch))
        means.append(mode.found)
    for parts in zip(*means, strict=True):
        total = sum(count for _, count in parts)
        for node, count in parts:
            share = count * len(parts) / max(total, 1)
            node.register_prehook(lambda grads, share=share: (grads[0] * share, *grads[1:]))
    for loss in losses:
        (loss * factor / len(losses)).backward()
    return [loss.detach() for loss in losses]


def assert_close(actual, expected, what="", tolerance=TOLERANCE, floor=1e-30):
    """Within ``tolerance`` of the tensor's largest value, so that small gradients are held to the same standard."""
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, expected {expected.shape}"
    error = (actual.double() - expected.double()).abs().max().item() / max(expected.abs().max().item(), floor)
    assert error <= tolerance, f"{what}: relative error {error:.2e}"
    return error


def assert_same_gradients(model, reference, tolerance=TOLERANCE):
    expected = {name: p.grad for name, p in reference.named_parameters()}
    assert [name for name, _ in model.named_parameters()] == list(expected)
    # A key bias has no gradient in theory, and only rounding in practice.
    floor = 1e-3 * max(grad.abs().max().item() for grad in expected.values() if grad is not None)
    errors = [0.0]
    for name, parameter in model.named_parameters():
        actual = autotp.get_full_grad(parameter)
        if expected[name] is None:
            assert actual is None or not actual.any(), f"{name} should have no gradient"
        else:
            assert actual is not None, f"{name} has no gradient"
            errors.append(assert_close(actual, expected[name], name, tolerance, floor))
    return max(errors)


def assert_same_weights(model, reference, tolerance=TOLERANCE):
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert_close(autotp.get_full_param(actual), expected.detach(), name, tolerance)


def assert_same_step(model, reference, batch, tolerance=TOLERANCE):
    error = assert_close(step(model, batch), step(reference, batch), "loss", tolerance)
    return max(error, assert_same_gradients(model, reference, tolerance))


def assert_same_on_all_ranks(tensor, what="", group=None):
    tensor = tensor.memory.local if isinstance(tensor, WholeTensor) else tensor  # what this rank holds
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(copies, tensor.detach().contiguous(), group)
    assert all(other.equal(copies[0]) for other in copies), f"{what} differs between ranks"


@dataclasses.dataclass
class Work:
    multiplications: int
    collectives: collections.Counter
    gathered: list  # the shape that went into each all-gather
    largest: int  # elements of the largest tensor that an op read


def multiplications_in(event):
    name, shapes = event.name().removeprefix("aten::"), event.shapes()
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = shapes[1:3] if "add" in name else shapes[:2]
        return math.prod(left) * right[-1]
    if name in ("_grouped_mm", "transformers::grouped_mm_fallback"):
        return math.prod(shapes[0]) * shapes[1][-1]
    if name in ("convolution", "convolution_backward"):
        backward = name.endswith("backward")
        x, weight = shapes[backward : backward + 2]
        positions = math.prod(x[2:]) // math.prod(event.concrete_inputs()[3 + backward])
        return (1 + backward) * x[0] * positions * math.prod(weight)
    if name.startswith("_scaled_dot_product") and "math" not in name:
        backward = name.endswith("backward")
        query, key = shapes[backward : backward + 2]
        return (5 if backward else 2) * math.prod(query) * key[-2]
    return 0


def profiled(function, pattern):
    """The profiler's raw events with such names. Its own tree of all events takes long to build."""
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        function()
        time.sleep(0.05)  # gloo's threads end their events after a wait returns, in memory that stopping frees
    matches = re.compile(pattern).match
    return sorted((x for x in profile.kineto_results.events() if matches(x.name())), key=lambda x: x.start_ns())


def measure(function):
    """What this rank does in ``function``, as the profiler sees it."""
    events = profiled(
        function, r"gloo:|nccl:|.*(mm|mm_fallback|convolution|_scaled_dot_product)|aten::(sum|exp|where|amax)$"
    )
    calls = [  # bytes are gathered only to check that the ranks agree
        ("check" if (event.name(), event.dtypes()) == CHECK else event.name().split(":")[1], event.shapes())
        for event in events
        if event.name().startswith(("gloo:", "nccl:"))
    ]
    products = [event for event in events if multiplications_in(event)]
    # An op on a split tensor shows at whole shapes, with the op on pieces inside it.
    innermost = [a for a, b in itertools.zip_longest(products, products[1:]) if not b or b.start_ns() >= a.end_ns()]
    real = [event for event in events if event.name()[6:] in ("mm", "sum", "exp", "where", "amax")]
    return Work(
        sum(map(multiplications_in, innermost)),
        collections.Counter(kind for kind, _ in calls),
        [tuple(shapes[0]) for kind, shapes in calls if "gather" in kind],
        max((math.prod(s) for event in real for s in event.shapes() if s and isinstance(s[0], int)), default=0),
    )


def bytes_sent(function, model):
    """What a ring would send for this rank's collectives on floating-point tensors. The others carry only flags."""
    widths, topology = {"float": 4, "c10::BFloat16": 2, "unsigned char": 1}, autotp.topology(model)
    assert max(topology.tp, topology.dp) == 2, "between two ranks, every kind of collective sends its input once"
    return sum(
        math.prod(event.shapes()[0]) * widths[event.dtypes()[0]]
        for event in profiled(function, "gloo:")
        if event.name() == "gloo:all_to_all" or (event.dtypes() == ["float"] and event.shapes()[0])
    )


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


def allocated_bytes():
    """What glibc's malloc has handed out, on any thread. torch's profiler misses what gloo's threads free."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    counters = read().counters
    return counters[4] + counters[7]  # mapped, and on the heap


def trim_heap():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def peak_bytes(function):
    """The most that ``function`` adds, sampled whenever a bucket has been started or finished."""
    samples = [allocated_bytes()]

    def sample(frame, event, _):
        if (
            event == "return"
            and frame.f_code.co_name in ("__init__", "finish")
            and "transport" in frame.f_code.co_filename
        ):
            samples.append(allocated_bytes())

    sys.setprofile(sample)
    try:
        function()
    finally:
        sys.setprofile(None)
    return max(samples) - samples[0]


def shards(model):
    """What this rank holds of each parameter, and not a copy of it."""
    return list(map(own_shard, model.parameters()))


def parameter_share(model, reference):
    return sum(p.numel() for p in shards(model)) / sum(p.numel() for p in reference.parameters())


def all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def survey(reference, batch, compiled=True, **options):
    """Check one step against plain PyTorch, and return this rank's shares."""
    if compiled:
        model = compiled_copy(reference, **options)
    else:
        model = autotp.shard(copy.deepcopy(reference), dist.get_world_size(), **options)
    error = assert_same_step(model, reference, batch)
    work = measure(lambda: step(model, batch))
    pieces = {p.numel() for p in shards(model) if p.ndim > 1}
    suspects = [shape for shape in work.gathered if math.prod(shape) in pieces]
    if any(all_ranks(suspects)):  # an activation of that size would grow with the batch
        longer = torch.utils._pytree.tree_map(lambda x: torch.cat([x, x[:1]]), batch)
        step(model, longer)  # compiles again, which the profiler must not see
        suspects = set(suspects).intersection(measure(lambda: step(model, longer)).gathered)
    return {
        "error": error,
        "parameters": parameter_share(model, reference),
        "work": work.multiplications / measure(lambda: step(reference, batch)).multiplications,
        "collectives": dict(work.collectives),
        "weights_gathered": len(suspects),
    }


def survey_zoo(name, task=None, attention=None, inductor=False, **sizes):
    return survey(*build(name, task, attention, **sizes), inductor=inductor)


def assert_equal_shards(actual, expected):
    """What this rank holds of two nests of tensors is the same, bit for bit."""
    held = torch.utils._pytree.tree_map_only(WholeTensor, lambda x: x.memory.local, (actual, expected))
    torch.testing.assert_close(*held, rtol=0, atol=0)
