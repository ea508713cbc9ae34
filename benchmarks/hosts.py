"""The recipe of docs/clusters.md across two network namespaces: kill one host mid-run, and resume on the other.

sudo python benchmarks/hosts.py

It needs Linux, root and iproute2. The namespaces are joined only to each other, and are removed at the end.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from testbed import compare, models

HOSTS = [f"autotp-{os.getpid()}-{index}" for index in range(2)]


def ip(command):
    return subprocess.check_output(["ip", *command.split()], text=True)


def kill(host):
    for pid in ip(f"netns pids {host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as stack:
        for host in HOSTS:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns del {host}")
            stack.callback(kill, host)
        ip(f"link add eth0 netns {HOSTS[0]} type veth peer name eth0 netns {HOSTS[1]}")
        for index, host in enumerate(HOSTS):
            for command in (f"addr add 192.0.2.{index + 1}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {host} {command}")
        yield


def start(folder, index, hosts, log, *flags):
    launcher = f"--nnodes {hosts} --node-rank {index} --nproc-per-node 2 --master-addr 192.0.2.1 --master-port 29500"
    command = [sys.executable, "-m", "torch.distributed.run", *launcher.split(), "-m", "--", "autotp", "train"]
    command += [folder / "model", "--tp=2", "--zero=3", "--no-inductor", "--seq-len=32", "--log", folder / log, *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with (folder / f"{log}-{index}.txt").open("w") as output:
        return subprocess.Popen(
            ["ip", "netns", "exec", HOSTS[index], *command], env=environment, stdout=output, stderr=output
        )


def losses(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["step"]: record["loss"] for record in map(json.loads, lines)}


def main(folder):
    compare.build("llama", vocab=129)[0].save_pretrained(folder / "model")
    models.make_tokenizer().save_pretrained(folder / "model")
    saving = ["--out", folder / "run", "--save-every=2", "--steps=9999"]
    first, _ = (start(folder, index, 2, "both", *saving) for index in range(2))
    while len(losses(folder / "both")) < 7:
        assert first.poll() is None, (folder / "both-0.txt").read_text()
        time.sleep(0.05)
    kill(HOSTS[1])
    killed, status = time.monotonic(), first.wait(60)
    seconds = time.monotonic() - killed
    assert status and not ip(f"netns pids {HOSTS[0]}").strip()
    steps = f"--steps={len(losses(folder / 'both')) + 4}"
    for log, flags in (("resumed", ["--resume", folder / "run"]), ("unbroken", [])):
        assert start(folder, 0, 1, log, steps, *flags).wait(300) == 0, (folder / f"{log}-0.txt").read_text()
    resumed, unbroken = losses(folder / "resumed"), losses(folder / "unbroken")
    error = max(abs(loss / unbroken[step] - 1) for step, loss in resumed.items())
    assert error < 1e-4
    figures = {"Seconds until the other host ends": seconds, "Error of the resumed run": error}
    harness.keep("hosts", {"One of two hosts is killed": figures})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, network():
        main(Path(temporary))
