"""Mixtures of experts, and generate()."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from testbed import compare
from testbed.compare import assert_same_step, build, compiled_copy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autotp
from autotp.runtime.generation import kv_cache, replaying
from autotp.runtime.tensors import on_pieces
from autotp.zero.transport import Gather


def allow_uncompiled_experts():
    """In transformers 5.17, the backward of float32 experts cannot be traced."""
    if not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        warnings.filterwarnings("ignore", r"autotp: graph break in \w+Experts")


def experts(name, auxiliary, style=None, compiled=True, **sizes):
    reference, batch = build(name, **sizes)
    allow_uncompiled_experts()
    reference.config.output_router_logits, reference.router_aux_loss_coef = auxiliary, 1.0
    plan = autotp.plan(reference, dist.get_world_size())
    if style:
        plan["*.experts.*"] = style
    assert plan.share < 1.25 / plan.tp
    model = (
        compiled_copy(reference, plan=plan) if compiled else autotp.shard(copy.deepcopy(reference), plan.tp, plan=plan)
    )
    assert_same_step(model, reference, batch)
    compare.assert_same_on_all_ranks(model.model.layers[0].mlp.gate.weight.grad)
    return compare.measure(lambda: compare.step(model, batch)).collectives


@pytest.mark.parametrize(
    ("name", "auxiliary"),
    [
        ("mixtral", True),
        pytest.param("mixtral", False, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", True, marks=pytest.mark.slow),
    ],
)
def test_router_gradients(ranks, name, auxiliary):
    assert ranks(2, experts, name, auxiliary)[0]["all_reduce"] <= 2 * 7 + 2


@pytest.mark.parametrize("compiled", [True, False])
def test_whole_experts(ranks, compiled):
    ranks(2, experts, "mixtral", not compiled, "expert", compiled)


def test_expert_widths_that_the_kernel_could_not_take(ranks):
    ranks(3, experts, "mixtral", True, None, False, heads=6, kv_heads=3)


def routed_apart():
    """Each rank's one token reaches two of the four experts, so some have no tokens."""
    reference, _ = build("mixtral")
    allow_uncompiled_experts()
    model, ids = compiled_copy(reference, 1, zero=3), torch.tensor([[5, 5], [77, 77]])
    compare.step(model, dict.fromkeys(("input_ids", "labels"), ids[dist.get_rank()][None]))
    compare.step(reference, dict.fromkeys(("input_ids", "labels"), ids))
    compare.assert_same_gradients(model, reference)


@pytest.mark.slow
def test_experts_under_stage_3(ranks):
    ranks(2, routed_apart)


def generating(name):
    reference, batch = build(name)
    model, ids = compiled_copy(reference.eval()), batch["input_ids"][:, :5]
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "use_cache": True, "attention_mask": torch.ones_like(ids)}
    assert model.generate(ids, **options).equal(reference.generate(ids, **options))
    assert (
        1 <= model.model.layers[1]._autotp.region.compilations <= 4
    )  # fixed and free lengths, with and without a mask
    with mock.patch.object(on_pieces, "run", side_effect=on_pieces.run) as op_by_op:
        assert model.generate(ids, **options).equal(reference.generate(ids, **options))
    assert not any("mm" in str(call.args[0].op) for call in op_by_op.call_args_list), "the prompt ran uncompiled"
    torch.manual_seed(dist.get_rank())
    compare.assert_same_on_all_ranks(model.generate(ids, do_sample=True, **options))
    options |= {"num_beams": 2, "return_dict_in_generate": True, "attention_mask": torch.ones_like(ids[:1])}
    ours = model.generate(ids[:1], **options)
    assert ours.sequences.equal(reference.generate(ids[:1], **options).sequences)
    cache = next(value for key, value in ours.items() if key in ("cache", "past_key_values"))
    assert cache.layers[0].keys.piece.shape[1] == 2


@pytest.mark.parametrize("name", ["llama", pytest.param("mistral", marks=pytest.mark.slow)])
def test_generate(ranks, name):
    ranks(2, generating, name)


def test_a_sliding_window_takes_the_update_that_a_compiled_block_noted():
    ours, theirs = (transformers.cache_utils.DynamicSlidingWindowLayer(sliding_window=3) for _ in range(2))
    first, *later = torch.randn(5, 2, 1, 2, 1, 4)  # the keys and the values of each token
    ours.update(*first)
    theirs.update(*first)
    for states in later:
        noted = kv_cache.LayerCache((ours.keys, ours.values), kv_cache.grows(ours))
        torch.testing.assert_close(noted.update(*states), theirs.update(*states))
        kv_cache.store(ours, *noted.updates[0])
    assert ours.get_seq_length() == theirs.get_seq_length() == 5


def finishing_apart(stage, fits):
    reference, batch = build("llama")
    model, ids = autotp.shard(copy.deepcopy(reference), zero=stage), batch["input_ids"][:1, :4] + dist.get_rank()
    options = {"max_new_tokens": 20 if dist.get_rank() else 2, "eos_token_id": None, "use_cache": True}
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    spare = 2**40 if fits or dist.get_rank() else 0  # one rank that is short decides for all
    for _ in range(3):
        with (
            mock.patch("autotp.runtime.generation.generating._spare_bytes", return_value=spare),
            mock.patch.object(Gather, "finish", autospec=True, side_effect=Gather.finish) as gathers,
        ):
            ours = model.eval().generate(ids, synced_gpus=False, **options)
        assert ours.equal(reference.eval().generate(ids, **options))
        gathered = [weight for call in gathers.call_args_list for weight in call.args[0].weights]
        assert len(gathered) == len(set(gathered)) if fits else len(gathered) > 10 * len(set(gathered))
        assert stage < 3 or all(weight.copy is None for weight in gathered)
        assert_same_step(model.train(), reference.train(), batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("stage", "fits"), [(3, True), (3, False), (2, True)])
def test_ranks_finish_at_different_times_and_gather_once_if_the_weights_fit(ranks, stage, fits):
    ranks(2, finishing_apart, stage, fits)


def static_cache(name, inductor, **sizes):
    reference, batch = build(name, **sizes)
    model = autotp.compile(copy.deepcopy(reference.eval()), dist.get_world_size(), inductor=inductor)
    ids = batch["input_ids"][:, :5]
    mask = torch.ones_like(ids).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(0))
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "cache_implementation": "static", "attention_mask": mask}
    options |= {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    theirs = reference.generate(ids, **options)
    for _ in range(2):
        with mock.patch.object(on_pieces, "run", side_effect=on_pieces.run) as op_by_op:
            ours = model.generate(ids, **options)
        torch.testing.assert_close(ours.logits, theirs.logits)
    cache, whole_cache = (kv_cache.find_cache(each.values()) for each in (ours, theirs))
    assert cache.layers[0].keys.piece.numel() < whole_cache.layers[0].keys.numel()
    torch.testing.assert_close(
        cache.layers[1].values.tolist(), whole_cache.layers[1].values.tolist(), atol=1e-5, rtol=1e-4
    )
    if kv_cache.is_static(cache.layers[0]):
        assert not any("mm" in str(call.args[0].op) for call in op_by_op.call_args_list), "a block ran uncompiled"
    options["num_beams"] = 2
    assert model.generate(ids, **options).sequences.equal(reference.generate(ids, **options).sequences)


@pytest.mark.parametrize(
    ("name", "inductor", "world", "sizes"),
    [
        pytest.param("llama", False, 2, {}, marks=pytest.mark.slow),
        pytest.param("llama", True, 2, {}, marks=pytest.mark.slow),
        pytest.param("llama", False, 3, {"heads": 8, "kv_heads": 4}, marks=pytest.mark.slow),
        pytest.param("mistral", False, 2, {}, marks=pytest.mark.slow),
    ],
)
def test_a_static_cache_is_split_and_compiled(ranks, name, inductor, world, sizes):
    ranks(world, static_cache, name, inductor, **sizes)


class Tape(TorchDispatchMode):
    """Stands for a CUDA graph: it repeats ops on the same tensors without Python, and recording changes none."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(each is not torch.Tensor for each in types):
            return NotImplemented
        assert op is not torch.ops.aten._local_scalar_dense.default, "a value was read while recording"
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor):
            self.overwritten.append((args[0], args[0].clone()))
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.detach.default:  # it runs no kernel, and comes here for split tensors too
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def record(self, function):
        with self:
            result = function()
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        return result, self.replay

    def replay(self):
        self.replays += 1
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if op.namespace == "_c10d_functional":
                    new = torch.ops._c10d_functional.wait_tensor(new)
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def replayed(**settings):
    reference, batch = build("llama")
    model, ids, tape = compiled_copy(reference.eval(), **settings), batch["input_ids"][:, :5], Tape()
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "cache_implementation": "static", "use_cache": True}
    options |= {"return_dict_in_generate": True, "output_logits": True, "attention_mask": torch.ones_like(ids)}
    as_on_a_gpu = transformers.CompileConfig()
    as_on_a_gpu._compile_all_devices = True
    stand_ins = {"can_record": lambda _: True, "record": tape.record, "_warning_of_waits": contextlib.nullcontext}
    with mock.patch.multiple(replaying, **stand_ins):
        ours = model.generate(ids, compile_config=as_on_a_gpu, **options)
    torch.testing.assert_close(ours.logits, reference.generate(ids, **options).logits)
    assert tape.replays == 9 - 3


@pytest.mark.parametrize("settings", [{"tp": 2}, {"tp": 1, "zero": 3}])
def test_a_token_is_replayed_without_python(ranks, settings):
    ranks(2, replayed, **settings)
