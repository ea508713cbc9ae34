"""transformers folders: loaded by slices, written a tensor at a time, and models that start on the meta device."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import stored
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from testbed import compare, models
from torch import nn

import autotp
from autotp import UsageError
from autotp.checkpoint import tensor_files
from autotp.cli import checkpoints
from autotp.huggingface import finding

Auto = transformers.AutoModelForCausalLM


def assert_same_model(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]


def dirty_the_allocator():
    return len([torch.full((size,), torch.nan) for size in (8, 16, 128, 4096, 2**14, 2**15) for _ in range(20)])


def round_trip(folder, tp, stage):
    reference, read = Auto.from_pretrained(folder), []
    dirty_the_allocator()

    def counted(*arguments, stock=tensor_files.read):
        read.append(stock(*arguments))
        return read[-1].clone()

    with mock.patch.object(tensor_files, "read", counted), mock.patch("autotp.huggingface.finding._PART_ELEMENTS", 256):
        model = autotp.from_pretrained(folder, tp, zero=stage, inductor=False)
    assert sum(x.numel() for x in read) < 0.75 * reference.num_parameters()
    assert_same_model(model, reference)
    assert model.generation_config == reference.generation_config and model.training == reference.training
    model.save_pretrained(folder / "out", max_shard_size="300KB")
    exported, report = Auto.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values()) and exported.config.to_diff_dict() == reference.config.to_diff_dict()
    written = {name: x for file in (folder / "out").glob("*.safetensors") for name, x in load_file(file).items()}
    torch.testing.assert_close(written, load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "world", "tp", "stage"),
    [("gpt2", 2, 1, 3), ("mixtral", 2, 1, 3), ("gpt_neox", 2, 2, 0), ("gemma2", 4, 2, 3)],
)
def test_loading_and_export_equal_transformers(ranks, tmp_path, name, world, tp, stage):
    model = compare.build(name, vocab=101)[0]
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path)
    ranks(world, round_trip, tmp_path, tp, stage)


def new_head(folder):
    cls = transformers.AutoModelForSequenceClassification
    torch.manual_seed(dist.get_rank())
    model = autotp.from_pretrained(folder, 2, model_class=cls, num_labels=5, dtype=torch.float32)
    reference = cls.from_pretrained(folder, num_labels=5, dtype=torch.float32)
    head = autotp.get_full_param(model.score.weight)
    compare.assert_same_on_all_ranks(head)
    assert head.shape == (5, 128) and head.std().item() == pytest.approx(0.02, rel=0.2)
    assert_same_model(model.model, reference.model)
    assert autotp.from_pretrained(folder, 2).dtype == torch.bfloat16


def test_a_new_head_and_the_saved_type(ranks, tmp_path):
    compare.build("llama")[0].bfloat16().save_pretrained(tmp_path, max_shard_size="200KB")
    ranks(2, new_head, tmp_path)


def on_meta(folder, tp, stage):
    reference, batch = compare.build("llama")
    reference.config.tie_word_embeddings = True
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = Auto.from_config(reference.config)
    dirty_the_allocator()
    autotp.shard(model, tp, zero=stage)
    assert model.lm_head.weight is model.model.embed_tokens.weight and compare.parameter_share(model, reference) < 0.55
    initial = copy.deepcopy(dict(model.state_dict()))
    autotp.load(folder, model)
    assert_same_model(model, reference := Auto.from_pretrained(folder).train())
    compare.assert_same_step(model, reference, batch)
    return initial


def test_a_tied_model_starts_on_the_meta_device(ranks, tmp_path):
    config = compare.build("llama")[0].config
    config.tie_word_embeddings = True
    (built := Auto.from_config(config)).save_pretrained(tmp_path)
    by_tp, by_dp = ranks(2, on_meta, tmp_path, 2, 0)[0], ranks(2, on_meta, tmp_path, 1, 3)[1]
    torch.testing.assert_close(by_tp, by_dp, rtol=0, atol=0)
    for name, expected in built.state_dict().items():
        torch.testing.assert_close(torch.std_mean(by_tp[name]), torch.std_mean(expected), rtol=0, atol=2e-3)


def test_a_meta_tensor_that_nothing_initialises_is_refused():
    with torch.device("meta"):
        plain, bare = nn.Sequential(models.Mlp(), nn.BatchNorm1d(16)), models.EinsumBlock()
    assert autotp.shard(plain)(torch.randn(2, 16)).isfinite().all() and plain[1].num_batches_tracked == 1
    with pytest.raises(UsageError, match="qkv is on the meta device"):
        autotp.shard(bare)


def alone(folder):
    model = autotp.shard(compare.build("llama")[0], 2)
    calls = {"autotp.save": lambda: autotp.save(folder / "never", model), "deepcopy": lambda: copy.deepcopy(model)}
    with mock.patch.dict(os.environ, AUTOTP_TIMEOUT="0.2"):
        for name, call in calls.items() if dist.get_rank() == 0 else ():
            with pytest.raises(UsageError, match=f"{name}.* every rank"):
                call()
        dist.barrier()
    model.save_pretrained(folder)
    assert (folder / "model.safetensors").exists()


def test_a_collective_call_on_one_rank_says_so(ranks, tmp_path):
    ranks(2, alone, tmp_path)


def test_a_cut_file_is_named(tmp_path):
    compare.build("llama")[0].save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 50_000)
    with pytest.raises(UsageError, match=r"model\.safetensors is cut short"):
        autotp.from_pretrained(tmp_path)


def test_tensors_that_overlap_in_a_file_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"first": torch.ones(4), "second": torch.ones(4)}, path)
    path.write_bytes(path.read_bytes().replace(b"[16,32]", b"[ 0,16]"))
    with pytest.raises(UsageError, match=r"model\.safetensors is cut short or damaged: .*invalid offset"):
        finding.weights(tmp_path)


def test_offline_export_and_inspect(tmp_path, capsys):
    autotp.save(tmp_path / "ours", model := compare.build("mixtral")[0])
    checkpoints.export(tmp_path / "ours", tmp_path / "a", None, None)
    assert_same_model(Auto.from_pretrained(tmp_path / "a"), model)
    theirs = stored.unpacked("deepspeed-checkpoints") / "llama-zero1-tp2"
    checkpoints.export(theirs / "raw", tmp_path / "b", None, torch.bfloat16)
    expected = load_file(theirs / "expected.safetensors")
    assert all(
        x.equal(expected[f"weights/{k}"].bfloat16())
        for k, x in Auto.from_pretrained(tmp_path / "b").state_dict().items()
    )
    checkpoints.inspect(tmp_path / "ours")
    assert "every checksum matches" in capsys.readouterr().out


def mapped(path):
    model = nn.Linear(512, 512, bias=False).requires_grad_(False)
    model.weight.data = torch.from_file(str(path), shared=False, size=512 * 512).view(512, 512)
    autotp.shard(model)
    own_mapping = Path("/proc/self/smaps").read_text().split(str(path))[1]
    assert own_mapping.split("Anonymous:")[1].split()[0] == "0"
    assert model(torch.ones(512)).eq(512).all()


def test_mapped_weights_stay_shared(ranks, tmp_path):
    torch.ones(512, 512).numpy().tofile(tmp_path / "weight")
    ranks(2, mapped, tmp_path / "weight")
