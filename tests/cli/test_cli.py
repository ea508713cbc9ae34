"""The command line, as real processes, and its data files."""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare
from testbed.models import make_tokenizer
from testbed.ranks import processes

import autotp
from autotp import cli
from autotp.cli import data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    compare.build("gpt2", heads=3, vocab=129, dropout=0.1)[0].save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return path


def main(arguments, folder):
    sys.argv = ["autotp", *arguments]
    for stream in ("stdout", "stderr"):
        os.dup2(os.open(Path(folder, stream), os.O_WRONLY | os.O_CREAT), getattr(sys, stream).fileno())
    cli.main()


def autotp_command(*arguments, launcher=()):
    arguments = list(map(str, arguments))
    if launcher:
        command = [sys.executable, *launcher, "-m", "--", "autotp", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)
    with tempfile.TemporaryDirectory() as folder:
        process = processes.Process(target=main, args=(arguments, folder))
        process.start()
        process.join(240)
        process.kill()
        output = (Path(folder, stream).read_text() for stream in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, process.exitcode, *output)


def losses(folder, log, *arguments, launcher=()):
    options = ["--steps", 4, "--seq-len", 32, "--lr", 1e-3, "--log", log, "--no-inductor"]
    result = autotp_command("train", folder, *options, *arguments, launcher=launcher)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("tokens/s") == 4 and "GiB a rank" in result.stdout
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["step"] for record in records] == [1, 2, 3, 4]
    return [record["loss"] for record in records]


@pytest.mark.slow
def test_train_gives_one_curve_for_every_tp_and_launcher(folder, tmp_path):
    alone = losses(folder, tmp_path / "1.jsonl")
    assert alone[-1] < alone[0]
    assert losses(folder, tmp_path / "2.jsonl", "--tp", 2) == pytest.approx(alone, rel=1e-4)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert losses(folder, tmp_path / "3.jsonl", "--tp", 2, launcher=torchrun) == pytest.approx(alone, rel=1e-4)


def test_train_gives_one_curve_on_a_mesh_and_from_a_config(folder, tmp_path):
    compare.build("llama", vocab=129)[0].save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "ds.json").write_text(
        '{"zero_optimization": {"stage": 3}, "tensor_parallel": {"autotp_size": 2}, "gradient_accumulation_steps": 2,'
        '"train_batch_size": "auto", "bf16": {"enabled": "auto"},'
        '"optimizer": {"type": "adamw", "params": {"lr": "auto"}}}'
    )
    alone = losses(tmp_path, tmp_path / "1.jsonl")
    assert losses(tmp_path, tmp_path / "2.jsonl", "--dp", 2, "--config", tmp_path / "ds.json") == pytest.approx(
        alone, rel=1e-4
    )


def test_a_stopped_run_resumes_on_another_topology(folder, tmp_path):
    arguments = ["train", folder, "--steps", 999, "--seq-len", 32, "--no-inductor", "--log", tmp_path / "log"]
    saving = ["--tp", 2, "--out", tmp_path / "run", "--save-every", 1, "--keep", 3]
    with subprocess.Popen(
        [sys.executable, "-m", "autotp", *map(str, arguments + saving)], stdout=subprocess.PIPE
    ) as job:
        next(line for line in job.stdout if line.startswith(b"step 3/"))
        job.terminate()
        last = int(job.communicate(timeout=60)[0].split(b"stopped after step ")[1])
    assert job.returncode == 143 and len(list((tmp_path / "run").iterdir())) == 3
    result = autotp_command(*arguments, "--steps", last, "--resume", tmp_path / "run" / f"step-{last - 2}")
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()][-4:]
    assert [record["step"] for record in records] == [last - 1, last] * 2, result.stderr
    assert [each["loss"] for each in records[2:]] == pytest.approx([each["loss"] for each in records[:2]], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "status", "verdict"), [("--dp 2 --zero 3 --dtype bf16", 0, "OK"), ("--tolerance 1e-12", 1, "MISMATCH")]
)
def test_check_exit_status(folder, flags, status, verdict):
    result = autotp_command("check", folder, "--no-inductor", *flags.split())
    assert (result.returncode, result.stdout.count(verdict)) == (status, 1), result.stderr


@pytest.mark.parametrize("case", ["model", "missing", "empty", "log"])
def test_bad_input_is_one_line(folder, tmp_path, case):
    (tmp_path / "empty.txt").write_text(" \n")
    arguments, message = {
        "model": ([tmp_path], "cannot load the config"),
        "missing": ([folder, "--data", tmp_path / "missing.txt"], "missing.txt"),
        "empty": ([folder, "--data", tmp_path / "empty.txt"], "empty.txt is empty"),
        "log": ([folder, "--log", tmp_path / "no" / "log"], "cannot write the log"),  # only rank 0 can see this
    }[case]
    result = autotp_command("train", *arguments, "--tp", 2)
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr


@given(
    st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_json_lines_as_people_save_them(tmp_path_factory, texts, newline, encoding, escaped):
    path = tmp_path_factory.getbasetemp() / "data.JSONL"
    path.write_bytes(newline.join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts).encode(encoding))
    assert list(data.passages(data.Source(path))) == [(text, True) for text in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": \n', "line 2: not one JSON object"),
        (b'{"title": "a", "body": "a"}\n', "line 1.*'body'.*--field"),
        (b'{"text": "a"}\n\n{"body": "a"}\n', "line 3: no field 'text'"),
        (b'{"text": null}', "line 1: 'text' must be text"),
        (b'{"messages": [{"from": "human"}]}', 'line 1.*"role"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 1.*no chat template"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=["cut", "fields", "changed", "null", "role", "template", "nested", "utf-16"],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(autotp.UsageError, match=message):
        data.require_text(data.Source(tmp_path / "data.jsonl"))


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": 7, "content": "user: hi"}, None),
        ({"title": "x", "body": "user: hi"}, "body"),
        ({"source": "x", "messages": [{"role": "user", "content": "hi"}]}, None),
    ],
)
def test_other_fields_and_chats_equal_plain_text(tmp_path, record, field):
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    assert list(data.passages(data.Source(tmp_path / "data.jsonl", field, tokenizer))) == [("user: hi", True)]


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    (tmp_path / name).write_text((json.dumps({"text": "word " * 200}) + "\n") * 10_000)
    source = data.Source(tmp_path / name, None, make_tokenizer())
    tracemalloc.start()
    data.require_text(source)
    data.Tokens(source).take(4, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 2


def test_a_short_file_repeats(tmp_path):
    (tmp_path / "data.txt").write_bytes(b"\xef\xbb\xbf\r\na\r\nb\r\n")
    source = data.Source(tmp_path / "data.txt", None, make_tokenizer())
    tokens = data.Tokens(source)
    assert tokens.take(2, 3).tolist() == [[97, 10, 98], [128, 97, 10]]
    assert data.Tokens(source, tokens.position).take(1, 3).tolist() == [[98, 128, 97]]
