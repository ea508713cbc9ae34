"""``autotp bench``, and how it reads a profile."""

import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from test_cli import autotp_command
from testbed.models import make_tokenizer

from autotp.cli import timeline


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    transformers.LlamaConfig(**sizes, vocab_size=128).save_pretrained(path)
    return path


def bench(config, tmp_path, *options):
    log = tmp_path / "log.json"
    result = autotp_command("bench", config, "--seq-len", 16, "--steps", 2, "--no-inductor", "--log", log, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout, json.loads(log.read_text())


@pytest.mark.slow
def test_one_rank_from_a_config_alone(config, tmp_path):
    trace = tmp_path / "trace.json"
    options = ["--tp", 4, "--dp", 2, "--zero", 3, "--dtype", "bf16", "--one-rank", "--trace", trace, "--out", "unused"]
    text, record = bench(config, tmp_path, *options)
    assert all(word in text for word in ("Tokens a second", "MFU", "Peak memory", "First step", "estimates"))
    assert record["tokens_per_second"] == pytest.approx(2 * 16 / record["step_seconds"])
    assert sum(record["milliseconds"].values()) == pytest.approx(1000 * record["step_seconds"])
    assert min(record["milliseconds"][kind] for kind in timeline.KINDS) > 0
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    ranges = ("forward", "block LlamaDecoderLayer", "loss", "gather", "reduce", "optimizer")
    assert {f"autotp::{name}" for name in ranges} <= names


@pytest.mark.slow
def test_compare_on_real_ranks(config, tmp_path):
    text, record = bench(config, tmp_path, "--tp", 2, "--compare")
    times, best = record["comparison"]["step_seconds"], record["comparison"]["best"]
    assert {"--chunks 1", "--chunks 2", "--sequence-parallel --chunks 4"} <= times.keys()
    assert f"Best options: {best}" in text and times[best] <= min(times.values()) / 0.98
    assert "--sequence-parallel --async-tp" in text and not any("async" in flags for flags in times)


@pytest.mark.slow
def test_real_batches_count_their_real_tokens(config, tmp_path):
    make_tokenizer().save_pretrained(config)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "abc", "completion": "defgh"}\n' * 9)
    text, record = bench(config, tmp_path, "--data", tmp_path / "rows.jsonl", "--batch-size", 2)
    real = int(re.search(r"of which (\d+) are real", text)[1])
    assert 16 <= real < 32 and record["tokens_per_second"] == pytest.approx(real / record["step_seconds"])


def test_a_trace_that_cannot_be_written_is_refused_at_once(config, tmp_path):
    result = autotp_command("bench", config, "--trace", tmp_path / "missing" / "trace.json")
    assert result.returncode == 2 and "trace.json" in result.stderr and not result.stdout


def launch(number, op, kernel, start, duration):
    """An op on the host, and its kernel on the device."""
    shared = {"args": {"External id": number}, "tid": 1}
    host = {"cat": "cpu_op", "name": op, "ts": 10 * number, "dur": 5}
    return [shared | host, shared | {"cat": "kernel", "name": kernel, "ts": 1000 * start, "dur": 1000 * duration}]


def test_kernels_go_by_the_op_that_launched_them():
    events = [
        *launch(1, "aten::mm", "nvjet_tst_256x128", 0, 4),
        *launch(2, "record_param_comms", "ncclDevKernel_AllReduce", 2, 5),
        *launch(3, "aten::_cudnn_attention_backward", "cudnn_generated_fort", 10, 2),
        *launch(4, "triton_poi_fused_attention_mm_0", "triton_poi_fused_attention_mm_0", 12, 1),
        *launch(5, "triton_tem_fused_flex_attention", "triton_tem_fused_flex_attention", 13, 6),
        *launch(6, "aten::copy_", "Memcpy DtoD", 20, 16),
        {"cat": "cpu_op", "name": "c10d::_allgather_base_", "ts": 59, "dur": 8, "tid": 1, "args": {}},
    ]
    assert list(timeline.milliseconds_by_kind(events).values()) == [4, 2 + 6, 1, 3 + 16]


@given(
    st.lists(st.tuples(st.sampled_from(["aten::mm", "aten::add", "c10d::x"]), st.integers(0, 30), st.integers(1, 9)))
)
def test_each_moment_counts_once(launches):
    events = [x for k, (op, start, length) in enumerate(launches) for x in launch(k, op, "kernel", start, length)]
    busy = {moment for _, start, length in launches for moment in range(start, start + length)}
    assert sum(timeline.milliseconds_by_kind(events).values()) == pytest.approx(len(busy))
