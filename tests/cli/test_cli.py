"""The command line, as real processes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from scripts import llama
from testbed import compare
from testbed.models import make_tokenizer
from testbed.ranks import processes

from autotp import cli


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


@pytest.mark.slow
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


@pytest.mark.slow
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
    # bitsandbytes logs a line about that kernel when it is imported, on some CPUs
    lines = [line for line in result.stderr.splitlines() if "gemm_4bit_forward" not in line]
    assert result.returncode == 2 and message in result.stderr and len(lines) == 1, result.stderr


@pytest.mark.slow
def test_qlora_gives_one_curve_and_can_be_measured(tmp_path):
    pytest.importorskip("bitsandbytes")
    llama(hidden_size=128, intermediate_size=128, vocab_size=129).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    alone = losses(tmp_path, tmp_path / "1.jsonl", "--lora", 2, "--4bit")
    split = losses(tmp_path, tmp_path / "2.jsonl", "--lora", 2, "--4bit", "--tp", 2, "--out", tmp_path / "run")
    assert split == pytest.approx(alone, rel=1e-4)
    options = ["--tp", 2, "--one-rank", "--steps", 1, "--seq-len", 16, "--no-inductor"]
    result = autotp_command("bench", tmp_path, "--lora", 2, "--4bit", *options)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_fine_tune_on_chats_is_the_same_on_a_mesh_and_resumes(tmp_path):
    compare.build("llama", vocab=129)[0].save_pretrained(tmp_path)
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    rows = [{"instruction": f"square {n}" + " now" * (n % 4), "output": str(n * n)} for n in range(40)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = ["--data", tmp_path / "rows.json", "--held-out", 5, "--schedule", "cosine", "--warmup", 2, "--lora", 2]
    alone = losses(tmp_path, tmp_path / "1.jsonl", *flags)
    flags += ["--tp", 2, "--accumulate", 2, "--gradient-checkpointing", "--out", tmp_path / "run", "--save-every", 2]
    assert losses(tmp_path, tmp_path / "2.jsonl", *flags) == pytest.approx(alone, rel=1e-4)
    flags += ["--tp", 1, "--dp", 2, "--zero", 3, "--resume", tmp_path / "run" / "step-2", "--out", tmp_path / "on"]
    options = ["--steps", 4, "--seq-len", 32, "--lr", 1e-3, "--log", tmp_path / "3.jsonl", "--no-inductor"]
    result = autotp_command("train", tmp_path, *options, *flags)
    assert "'instruction' and 'output'" in result.stdout, result.stderr
    last = [json.loads((tmp_path / f"{n}.jsonl").read_text().splitlines()[-1]) for n in (1, 2, 3)]
    for key in ("loss", "eval_loss", "lr", "grad_norm"):
        assert [record[key] for record in last] == pytest.approx([last[0][key]] * 3, rel=1e-4)
    assert last[0]["lr"] < 1e-3 and (tmp_path / "run" / "adapter" / "adapter_model.safetensors").exists()


@pytest.fixture
def mixture(tmp_path):
    compare.build("mixtral", vocab=129)[0].save_pretrained(tmp_path / "mixture")
    make_tokenizer().save_pretrained(tmp_path / "mixture")
    return tmp_path / "mixture"


@pytest.mark.slow
def test_train_gives_one_curve_under_cp_and_ep(mixture, tmp_path):
    alone = losses(mixture, tmp_path / "1.jsonl")
    flags = "--cp 2 --ep 4 --zero 3 --group-size 2 --recompute 0.5"
    assert losses(mixture, tmp_path / "2.jsonl", *flags.split()) == pytest.approx(alone, rel=1e-4)


@pytest.mark.slow
def test_train_check_and_bench_take_pp(mixture, tmp_path):
    alone = losses(mixture, tmp_path / "1.jsonl", "--accumulate", 2)
    flags = ["--pp", 2, "--pp-schedule", "1f1b"]
    assert losses(mixture, tmp_path / "2.jsonl", *flags, "--accumulate", 2) == pytest.approx(alone, rel=1e-4)
    for command, words in (("check", "OK"), ("bench", "pp=2")):
        result = autotp_command(command, mixture, *flags, "--batch-size", 2, "--seq-len", 16, "--no-inductor")
        assert result.returncode == 0 and words in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "bench"])
def test_check_and_bench_take_cp_and_ep(mixture, command):
    extra = ["--one-rank", "--steps", 1] if command == "bench" else []
    result = autotp_command(command, mixture, "--cp", 2, "--ep", 2, "--seq-len", 13, "--no-inductor", *extra)
    assert result.returncode == 0, result.stderr


KILLED_ONCE = """
import os, sys
from autotp import cli
from autotp.cli import steps
stock, calls = steps.train_step, []
def train_step(*args):
    calls.append(1)
    if (len(calls), os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, "1", "0"):
        os._exit(9)
    return stock(*args)
steps.train_step = train_step
cli.main()
"""


@pytest.mark.slow
def test_train_goes_on_by_itself_under_max_restarts(folder, tmp_path):
    (tmp_path / "killed.py").write_text(KILLED_ONCE)
    alone = losses(folder, tmp_path / "1.jsonl")
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"
    flags = f"--tp 2 --steps 4 --seq-len 32 --lr 1e-3 --no-inductor --save-every 2 --out {tmp_path}/run"
    command = [sys.executable, *launcher.split(), "--", tmp_path / "killed.py", "train", folder, *flags.split()]
    result = subprocess.run([*command, "--log", tmp_path / "2.jsonl"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and "going on from step 2" in result.stdout, result.stderr
    records = [json.loads(line) for line in (tmp_path / "2.jsonl").read_text().splitlines()]
    by_step = {record["step"]: record["loss"] for record in records}  # the third was taken twice
    assert list(by_step.values()) == pytest.approx(alone, rel=1e-4)
