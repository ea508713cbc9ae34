"""One rank of a script, for faults that show only in a whole interpreter: ``faulty_job.py FAULT``."""

import io
import os
import sys
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import autotp
from autotp.core.mesh import local_device

RANK = int(os.environ["RANK"])


def start():
    """A model that has made a step, so that its groups are connected. From here on ranks have a second to meet."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)).to(local_device())
    x = torch.ones(2, 16, device=local_device())
    expected = layers(x).detach()
    model = autotp.shard(layers, 2)
    torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-3)
    model(x).sum().backward()
    others = dist.new_group()
    reduce(others).item()
    os.environ["AUTOTP_TIMEOUT"] = "1"
    return model, x, others


def reduce(group=None, **options):
    one = torch.ones(1, device=local_device())
    dist.all_reduce(one, group=group, **options)
    return one


def is_far_behind():
    """First one group stalls while another advances. Then a single kernel holds up all of them."""
    model, _, others = start()
    tp = autotp.topology(model).mesh.get_group("tp")
    for cycles in ([2 * 10**8] * 50, [15 * 10**9]):
        for each in cycles:
            torch.cuda._sleep(each)
            reduce(tp)
        last, begun = reduce(others), time.monotonic()
        assert last.item() == 2
        assert time.monotonic() - begun > 4, "the GPU was not behind"


def mismatches():
    model, _, others = start()
    reduce(others if RANK else autotp.topology(model).mesh.get_group("tp")).item()


def connects_alone():
    """NCCL connects a group at its first collective, of which the recorder then knows nothing."""
    others = start()[2]
    unused = dist.new_group()
    reduce(others if RANK else unused).item()


def fail_with_a_collective_begun():
    model, x, others = start()
    if RANK == 1:
        reduce(others, async_op=True)
        raise KeyError("the cause")
    model(x).sum().item()


def raises():
    fail_with_a_collective_begun()


def raises_and_closes():
    try:
        fail_with_a_collective_begun()
    finally:
        if RANK == 1:
            dist.destroy_process_group()


def raises_beside_a_thread():
    threading.Thread(target=threading.Event().wait, daemon=RANK == 0).start()
    fail_with_a_collective_begun()


def exits():
    model, x, _ = start()
    if RANK == 1:
        sys.exit(3)
    model(x).sum().item()


def exits_unseen():
    """With the default patience. Rank 1 cannot tell its status, and stays to answer until it is waited for."""
    model, x, _ = start()
    del os.environ["AUTOTP_TIMEOUT"]
    if RANK == 1:
        sys.exit(3)
    model(x).sum().item()


def saves_after_the_others_have_ended():
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters())
        model(x).sum().backward()
        optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    model, x, _ = start()
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16)).to(local_device())
    model.zero_grad()
    ours, expected = train(model), train(plain)
    dist.destroy_process_group()
    if RANK == 0:
        time.sleep(3)
        file = io.BytesIO()
        torch.save(ours, file)
        file.seek(0)
        torch.testing.assert_close(torch.load(file), expected, check_device=False, rtol=1e-3, atol=1e-3)


def binds_a_device():
    os.environ["NCCL_HOSTID"] = f"host-{RANK}"  # the ranks may share a GPU
    dist.init_process_group("nccl", device_id=local_device())
    dist.new_group([0])
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        model, x, _ = start()
    assert all(RANK in call.args[0] for call in new_group.call_args_list if call.args)
    assert reduce(autotp.topology(model).mesh.get_group("dp")).item() == 1
    other = autotp.shard(nn.Linear(16, 4).to(local_device()), zero=3)
    other(x * (RANK + 1)).sum().backward()
    assert autotp.get_full_grad(other.weight).eq(3).all()
    dist.destroy_process_group()


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    globals()[sys.argv[1]]()
