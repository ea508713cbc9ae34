"""The simulated GPU behaves as a real one. Where there is a real one, these tests check that claim."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from marks import simulation_only
from testbed import compare
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.gpu
aten = torch.ops.aten


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def test_devices_do_not_mix():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())
    assert (x * torch.tensor(3.0))[torch.tensor([1])].tolist() == [3]


def test_tensors_can_be_copied_and_saved():
    x, file = torch.arange(3, device="cuda"), io.BytesIO()
    torch.save(x, file)
    for each in (copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))):
        assert each.device == x.device and each.equal(x) and each.data_ptr() != x.data_ptr()


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(on_device)
    assert torch.rand(4, device="cuda").equal(first) and not first.equal(second)
    assert torch.get_rng_state().equal(on_host)


def test_memory_is_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.empty(1000, dtype=torch.uint8, device="cuda")
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 1024)


WAITING = {
    "item": lambda x: x.sum().item(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.ones(2).cuda(),
    "mask": lambda x: x[x > 0],
    "list of indices": lambda x: x[[0, 1]],
    "nonzero": torch.nonzero,
    "repeats": lambda x: x.repeat_interleave(x.long()),
}


@pytest.mark.parametrize("name", WAITING)
def test_sync_debug_mode_sees_a_wait(name):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        x[x > 5] = 0
        x.to("cpu", non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            WAITING[name](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attention_with_gradients(query, key, value, **options):
    operands = [x.detach().requires_grad_() for x in (query, key, value)]
    output = F.scaled_dot_product_attention(*operands, **options)
    return output, *torch.autograd.grad(output, operands, output.detach().cos())


@pytest.mark.parametrize(
    ("kernel", "key_heads", "is_masked"),
    [("FLASH", 2, False), ("CUDNN", 2, False), ("CUDNN", 4, True), ("EFFICIENT", 4, False), ("EFFICIENT", 4, True)],
)
def test_attention_has_the_cpus_values_and_the_layouts_that_torch_traces(kernel, key_heads, is_masked):
    operands = [half(2, 13, heads, 16).transpose(1, 2) for heads in (4, key_heads, key_heads)]
    mask = torch.ones(13, 13, dtype=torch.bool, device="cuda").tril() if is_masked else None
    options = {"is_causal": not is_masked, "enable_gqa": True}
    expected = attention_with_gradients(*(x.cpu().double() for x in operands), is_causal=True, enable_gqa=True)
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        found = attention_with_gradients(*operands, attn_mask=mask, **options)
        with FakeTensorMode() as mode:
            fakes = [x if x is None else mode.from_tensor(x) for x in (*operands, mask)]
            traced = attention_with_gradients(*fakes[:3], attn_mask=fakes[3], **options)
    assert kernel in found[0].grad_fn.name().upper()
    assert [x.stride() for x in found] == [x.stride() for x in traced]
    for ours, theirs in zip(found, expected, strict=True):
        compare.assert_close(ours.cpu(), theirs, tolerance=0.03)


def test_norms_keep_float32_statistics():
    x, weight = half(3, 16).requires_grad_(), half(16).requires_grad_()
    assert aten.native_layer_norm(x, [16], weight, None, 1e-5)[1].dtype == torch.float32
    wide = [each.detach().cpu().double().requires_grad_() for each in (x, weight)]
    for norm in (F.layer_norm, F.rms_norm):
        grads = [torch.autograd.grad(norm(a, [16], b, eps=1e-5).sin().sum(), (a, b)) for a, b in ((x, weight), wide)]
        for ours, theirs in zip(*grads, strict=True):
            compare.assert_close(ours.cpu(), theirs, tolerance=0.05)


def efficient_backward(change_output=lambda x: x, change_statistics=lambda x: x):
    x = half(2, 4, 8, 16)
    output, statistics, *state = aten._scaled_dot_product_efficient_attention(x, x, x, None, True)
    saved = change_output(output), change_statistics(statistics), *state
    aten._scaled_dot_product_efficient_attention_backward(x, x, x, x, None, *saved, 0.0, [True] * 3 + [False])


def flash_backward_of_some_heads():
    x = half(2, 4, 8, 16)
    output, statistics, _, _, _, _, *state, _ = aten._scaled_dot_product_flash_attention(x, x, x)
    some = [each[:, :2] for each in (x, x, x, x, output, statistics)]
    aten._scaled_dot_product_flash_attention_backward(*some, None, None, 8, 8, 0.0, False, *state)


def cudnn_backward_in_two_layouts():
    x = half(3, 5, 7, 8)
    output, statistics, _, _, _, _, *state, _ = aten._scaled_dot_product_cudnn_attention(x, x, x, None, True)
    for each in (output, output.transpose(1, 2).contiguous().transpose(1, 2)):
        rest = None, None, None, 7, 7, 0.0, False
        aten._scaled_dot_product_cudnn_attention_backward(x, x, x, x, each, statistics, *state, *rest)


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


QUERY, ONE_KEY = (1, 2, 8, 16), (1, 2, 1, 16)
BROKEN_CONTRACTS = {
    "assumes the output's row stride": lambda: efficient_backward(change_output=torch.Tensor.contiguous),
    "LSE is not correctly aligned": lambda: efficient_backward(change_statistics=lambda x: x[..., :8]),
    "attn_bias is not correctly aligned": lambda: aten._scaled_dot_product_efficient_attention(
        *[half(1, 2, 7, 16)] * 3, half(1, 2, 7, 7), False
    ),
    "no grouped heads": lambda: aten._scaled_dot_product_efficient_attention(
        half(*QUERY), *[half(1, 1, 8, 16)] * 2, None, False
    ),
    "log-sum-exp as contiguous": flash_backward_of_some_heads,
    "multiple of 8": lambda: aten._scaled_dot_product_flash_attention(*[half(*QUERY)[..., :12]] * 3),
    "does not take torch.float32": lambda: aten._scaled_dot_product_flash_attention(*[half(*QUERY).float()] * 3),
    "key length of 1": lambda: aten._scaled_dot_product_cudnn_attention(
        half(*QUERY), *[half(*ONE_KEY)] * 2, None, True
    ),
    "cached graph": cudnn_backward_in_two_layouts,
    "each group must start": lambda: aten._grouped_mm(half(8, 16), half(16, 8), ends(3, 16)),
    "offsets must ascend": lambda: aten._grouped_mm(half(8, 16), half(2, 16, 8), ends(4, 9)),
    "data_ptr to be aligned": lambda: aten._grouped_mm(half(8, 24)[:, 1:17], half(2, 16, 8), ends(4, 8)),
    "out_dtype must be": lambda: torch.mm(half(2, 2), half(2, 2), torch.float16),
    "not implemented for integers": lambda: ends(1, 2)[None] @ ends(1, 2)[:, None],
}


@simulation_only
@pytest.mark.parametrize("message", BROKEN_CONTRACTS)
def test_a_stand_in_asserts_its_kernels_contract(message):
    with pytest.raises(RuntimeError, match=message):
        BROKEN_CONTRACTS[message]()


@simulation_only
def test_rows_behind_the_last_group_have_no_values():
    result = aten._grouped_mm(half(8, 16), half(2, 16, 8), ends(2, 5))
    assert result.isnan().any(1).tolist() == [False] * 5 + [True] * 3
