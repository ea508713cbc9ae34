"""autotp's optimizers on every kernel, against torch and against the formulas in float64."""

import contextlib
import copy
import functools
import io
import mmap
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from testbed import compare, models
from torch import nn

import autotp
from autotp.core import native
from autotp.optim import cpu, gpu, kernels

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
KERNELS = [*cpu.available_paths(), "triton", "no compiler", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def using(kernel):
    """Yields the device. Without a GPU, Triton's kernels run in its interpreter."""
    if kernel == "triton":
        if torch.cuda.is_available():
            pytest.skip("the kernels are compiled for the GPU")
        pytest.importorskip("triton")
        with mock.patch.object(kernels, "cpu", gpu):
            yield "cpu"
    elif kernel == "no compiler":
        with (
            mock.patch.object(native, "library", lambda: None),
            pytest.warns(match="without a C.. compiler"),
        ):
            yield "cpu"
    else:
        with mock.patch.dict(os.environ, {} if kernel == "cuda" else {"AUTOTP_CPU_PATH": kernel}):
            yield "cuda" if kernel == "cuda" else "cpu"


def formula(name, w, m, v, g, step, lr, betas, weight_decay, eps=0.0, bias_correction=False):
    g = g + weight_decay * w if name == "Adam" else g
    w = w if name == "Adam" else w * (1 - lr * weight_decay)
    if name == "Lion":
        return w - lr * (betas[0] * m + (1 - betas[0]) * g).sign(), betas[1] * m + (1 - betas[1]) * g, v
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    first, second = (1 - beta**step if bias_correction else 1 for beta in betas)
    return w - lr / first * m / ((v / second).sqrt() + eps), m, v


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=30)
@given(
    st.sampled_from(["Adam", "AdamW", "Lion"]),
    st.lists(st.sampled_from([0, 1, 7, 17, 1024, 1025, 4099]), min_size=1, max_size=3),
    st.sampled_from(FLOATS),
    st.sampled_from([(0.9, 0.999), (0.0, 0.5), (0.95, 0.98)]),
    st.tuples(st.sampled_from([0.0, 0.1]), st.sampled_from([None, 0.5]), st.sampled_from([1.0, 64.0]), st.booleans()),
    st.integers(0, 1),
)
def test_steps_follow_the_formula(kernel, name, sizes, dtype, betas, choices, offset):
    decay, limit, scale, corrected = choices
    options = {"lr": 1e-3, "betas": betas, "weight_decay": decay}
    options |= {} if name == "Lion" else {"eps": 1e-6, "bias_correction": corrected}
    torch.manual_seed(0)
    with using(kernel) as device:
        parameters = [nn.Parameter((torch.rand(size + offset) - 0.5).to(device, dtype)[offset:]) for size in sizes]
        optimizer = getattr(autotp, name)(parameters, max_grad_norm=limit, **options)
        exact = [(p.detach().double(), 0.0, 0.0) for p in parameters]
        for step in range(1, 7):
            for parameter in parameters:
                parameter.grad = (torch.randn(len(parameter)) * scale).to(device, dtype)
            grads = [p.grad.double() / scale for p in parameters]
            clip = min(1, limit / (torch.cat(grads).norm().item() + 1e-6)) if limit else 1
            exact = [formula(name, *old, g * clip, step, **options) for old, g in zip(exact, grads, strict=True)]
            optimizer.step(grad_scale=scale)
    for parameter, (w, m, _) in zip(parameters, exact, strict=True):
        state = optimizer.state[parameter]
        master = state.get("master", parameter)
        torch.testing.assert_close((master.double(), state["exp_avg"].double()), (w, m), rtol=0, atol=1e-6)
        assert state["step"] == 6 and parameter.equal(master.to(dtype))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_many_steps_equal_torch(kernel, name):
    """With groups, a schedule, clipping, a closure, a transposed weight and one that sometimes has no gradient."""
    torch.manual_seed(0)
    with using(kernel) as device:
        start = [
            torch.rand(shape, device=device).sub(0.5).t()
            for shape in [(3, 5), (40,), (9 if kernel == "triton" else 70001,)]
        ]
        results = []
        for library in (autotp, torch.optim):
            a, b, c = parameters = [nn.Parameter(x.clone()) for x in start]
            groups = [{"params": [a, b], "weight_decay": 0.1}, {"params": [c], "lr": 3e-3}]
            optimizer = getattr(library, name)(groups, eps=1e-4, **{"max_grad_norm": 0.5} if library is autotp else {})
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
            for step in range(40):

                def closure(step=step, parameters=parameters, optimizer=optimizer, library=library):
                    optimizer.zero_grad()
                    loss = sum((p * (step % 7)).sin().mean() for p in parameters[step % 3 == 0 :])
                    loss.backward()
                    if library is not autotp:
                        torch.nn.utils.clip_grad_norm_(parameters, 0.5)
                    return loss

                assert optimizer.step(closure).ndim == 0
                schedule.step()
            results.append((parameters, [int(optimizer.state[p]["step"]) for p in parameters]))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_16_bit_value_is_read_and_written_exactly(kernel, dtype):
    values = torch.arange(2**16).to(torch.int16).view(dtype)
    values = values[
        values.isfinite() & ((values.float().abs() > 1e-37) | (values == 0))
    ]  # GPUs flush float32's tiniest
    with using(kernel) as device:
        parameter = nn.Parameter(values.to(device, copy=True))
        optimizer = autotp.Lion([parameter], lr=0.5, betas=(0.0, 0.0), weight_decay=0.75)
        parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        assert parameter.cpu().equal((values.float() * 0.625).to(dtype))
        parameter.data.copy_(values)  # the master follows a parameter that was written
        optimizer.param_groups[0]["lr"], parameter.grad = 0.0, values.to(device)
        optimizer.step()
    assert parameter.cpu().equal(values) and optimizer.state[parameter]["exp_avg"].cpu().equal(values.float())


@pytest.mark.parametrize("kernel", KERNELS)
def test_16_bit_moments_decay_on_average_where_rounding_to_nearest_would_stick(kernel):
    with using(kernel) as device:
        parameter = nn.Parameter(torch.zeros(4096, device=device))
        optimizer = autotp.AdamW([parameter], moment_dtype=torch.bfloat16)
        for step in range(41):
            parameter.grad = torch.full_like(parameter, float(step == 0))
            optimizer.step()
    second = optimizer.state[parameter]["exp_avg_sq"]
    assert second.dtype == torch.bfloat16 and second.double().mean().item() == pytest.approx(1e-3 * 0.999**40, rel=1e-3)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_skips_the_step(kernel, poison):
    with using(kernel) as device:
        parameters = [nn.Parameter(torch.ones(size, device=device, dtype=torch.float16)) for size in (5, 3000)]
        optimizer = autotp.AdamW(parameters, max_grad_norm=1.0)
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        parameters[1].grad[-1] = poison
        optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert all(
        (p == 1).all() and optimizer.state[p]["step"] == 0 and not optimizer.state[p]["exp_avg"].any()
        for p in parameters
    )


def test_state_survives_saving_and_comes_from_torch():
    def stepped(optimizer, parameter):
        parameter.grad = parameter.detach().sin()
        optimizer.step()
        return parameter

    for first, dtype in ((autotp.AdamW, torch.bfloat16), (torch.optim.AdamW, torch.float32)):
        parameter, file = nn.Parameter(torch.randn(33).to(dtype)), io.BytesIO()
        optimizer = first([parameter])
        twin = copy.deepcopy(stepped(optimizer, parameter))
        torch.save(optimizer.state_dict(), file)
        resumed = autotp.AdamW([twin], lr=7.0)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(stepped(resumed, twin), stepped(optimizer, parameter), rtol=0, atol=1e-6)
        torch.testing.assert_close(resumed.state[twin], optimizer.state[parameter], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("tensor", "damage", "message"),
    [
        (torch.ones(8)[::2], None, "gaps"),
        (torch.ones(4, dtype=torch.float64), None, "float64"),
        (torch.ones(4), torch.ones(3), r"\(3,\)"),
        (torch.ones(4), torch.ones(4, dtype=torch.int32), "int32"),
        (torch.ones(4), torch.ones(8)[::2], "strides"),
    ],
)
def test_a_wrong_tensor_is_a_python_error(tensor, damage, message):
    parameter = nn.Parameter(tensor)
    parameter.grad, optimizer = torch.ones_like(tensor), autotp.AdamW([parameter])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
        optimizer.state[parameter]["exp_avg"] = damage
        optimizer.step()


def test_offsets_past_two_to_the_31():
    """Untouched pages cost nothing, so only the two ends of the gradient are real memory."""
    size = 2**31 + 8
    grad = torch.frombuffer(mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), dtype=torch.bfloat16)
    grad[0], grad[-1] = 3, 4
    assert kernels.norm([grad], grad.device) == 5


def test_the_kernels_compile_for_gpus_with_vector_accesses():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run(
        [sys.executable, script],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 and result.stdout.count("ok") == 9, result.stderr[-2000:]


@pytest.mark.gpu
def test_a_gpu_step_never_waits_for_the_device():
    parameter = nn.Parameter(torch.ones(5000, device="cuda"))
    parameter.grad, optimizer = torch.ones_like(parameter), autotp.AdamW([parameter], max_grad_norm=1.0)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[parameter]["step"] == 2


def parallel(tp, stage, dtype):
    """The same model under torch's clipping and AdamW. Ours also writes the compute copy, which must not go stale."""
    reference, batch = models.LanguageModel(models.BmmBlock), models.tokens()
    ours, theirs = (autotp.shard(copy.deepcopy(reference), tp, zero=stage, dtype=dtype) for _ in range(2))
    make = functools.partial(autotp.AdamW, max_grad_norm=0.01), torch.optim.AdamW
    optimizers = [cls(model.parameters(), lr=0.01) for cls, model in zip(make, (ours, theirs), strict=True)]
    for step in range(3):
        losses = [compare.step(model, batch) for model in (ours, theirs)]
        assert losses[0] == losses[1]
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.01)
        for optimizer in optimizers:
            optimizer.step()
        compare.assert_close(optimizers[0].grad_norm, norm, tolerance=1e-6)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)
        if step == 1:
            autotp.set_full_param(ours.table, reference.table)
        theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("tp", "stage", "dtype"), [(2, 0, torch.bfloat16), (1, 2, torch.bfloat16), (1, 1, None), (1, 3, None)]
)
def test_on_a_parallel_model(ranks, tp, stage, dtype):
    ranks(2, parallel, tp, stage, dtype)
