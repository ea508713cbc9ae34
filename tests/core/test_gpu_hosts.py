"""Starting on a host with several GPUs, which are stand-ins here."""

import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from testbed import compare

import autotp
from autotp.core.gpus import choose_gpu
from autotp.core.mesh import everyone


def chosen(hosts, visible, wanted):
    rank, ranks = dist.get_rank(), everyone()
    with (
        mock.patch("socket.gethostname", lambda: hosts[rank]),
        mock.patch("torch.cuda.device_count", lambda: len(visible[rank])),
        mock.patch("torch.cuda.get_device_properties", lambda k: types.SimpleNamespace(uuid=visible[rank][k])),
        mock.patch.dict(os.environ),
    ):
        return visible[rank][choose_gpu(wanted[rank], ranks)], os.environ.get("NCCL_HOSTID")


@pytest.mark.parametrize(
    ("hosts", "visible", "wanted", "expected"),
    [
        ("xxxx", ["abcd"] * 4, [0, 0, 0, 0], "abcd"),
        ("xxxx", ["abcd"] * 4, [3, 2, 1, 0], "dcba"),
        ("xxxx", ["a", "b", "c", "d"], [0, 0, 0, 0], "abcd"),
        ("xyxy", ["ab", "cd", "ab", "cd"], [0, 0, 0, 0], "acbd"),
        ("xxyy", ["ab", "ab", "cd", "cd"], [1, 0, 0, 0], "bacd"),
    ],
    ids=["unchosen", "chosen", "one visible each", "ranks dealt round", "one host unchosen"],
)
def test_each_rank_gets_its_own_gpu(ranks, hosts, visible, wanted, expected):
    assert ranks(4, chosen, hosts, visible, wanted) == [(gpu, None) for gpu in expected]


def test_ranks_that_must_share_a_gpu_look_like_hosts_to_nccl(ranks):
    gpus, names = zip(*ranks(4, chosen, "xxxx", ["ab"] * 4, [0] * 4), strict=True)
    assert gpus == tuple("abab") and len(set(names)) == 4


def test_trainer_does_not_fall_back_to_data_parallel(tmp_path):
    model, batch = compare.build("llama")
    rows = [{key: x[0] for key, x in batch.items()}] * 4
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, per_device_train_batch_size=2, save_strategy="no")
    arguments._n_gpu = 4
    with pytest.warns(UserWarning, match="torchrun --nproc-per-node 4"):
        trainer = autotp.trainer(transformers.Trainer, inductor=False)(model, arguments, train_dataset=rows)
    trainer.train()
    assert not isinstance(trainer.model_wrapped, torch.nn.DataParallel) and arguments.train_batch_size == 2
