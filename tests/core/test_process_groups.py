"""The process groups that autotp makes: few, whatever the number of ranks, and none that outlives its world."""

import dataclasses
import gc
import os
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from testbed.ranks import processes

from autotp.core import mesh as meshes
from autotp.core.mesh import arrange, divided, everyone
from autotp.core.options import Options
from autotp.passes.torch_internals import join_fake_group

CPU = torch.device("cpu")


def groups_made(ranks):
    join_fake_group(ranks)
    try:
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            everyone()
            for_messages = new_group.call_count
            divided(arrange(CPU, tp=2, cp=2), 4, 2)
        return for_messages, new_group.call_count
    finally:
        dist.destroy_process_group()


def test_the_number_of_groups_does_not_grow_with_the_ranks():
    with mock.patch.dict(os.environ):
        few, many = groups_made(16), groups_made(512)
    assert few == many and few[0] == 0 < few[1]


def after_a_group_of_some():
    rank = dist.get_rank()
    dist.new_group([0, 1, 2])
    mesh = arrange(torch.device("meta"), tp=2)  # no other test has made this mesh
    last = dist.new_group([1, 3])
    sums = []
    for group in (mesh["tp"].group, mesh["dp"].group, mesh["dp"].second_group, *([last] if rank % 2 else [])):
        dist.all_reduce(total := torch.tensor(rank), group=group)
        sums.append(int(total))
    return sums


def test_a_scripts_own_groups_go_before_and_after_ours(ranks):
    assert ranks(4, after_a_group_of_some) == [[1, 2, 2], [1, 4, 4, 4], [5, 2, 2], [5, 4, 4, 4]]


def start_twice():
    groups = []
    for _ in range(2):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        groups.append(weakref.ref(arrange(CPU)["dp"].group))
        dist.destroy_process_group()
    gc.collect()
    assert groups[0]() is None


def test_the_groups_of_an_earlier_world_are_freed():
    process = processes.Process(target=start_twice)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def with_a_new_axis():
    """The recipe in docs/contributing.md."""
    with_option = dataclasses.make_dataclass("Options", [("xp", int, 1)], bases=(Options,), frozen=True, kw_only=True)
    with mock.patch.object(meshes, "AXES", ("xp", *meshes.AXES)):
        mesh = arrange(CPU, **meshes.sizes_in(with_option(tp=2, xp=2)))
        assert mesh.at(3)["xp"].rank == 1 and mesh.device_mesh.mesh_dim_names == ("xp", "dp", "tp")
    sums = []
    for name in ("xp", "tp"):
        dist.all_reduce(total := torch.tensor(dist.get_rank()), group=mesh[name].group)
        sums.append(int(total))
    return *sums, mesh["xp"].any_rank(dist.get_rank() == 0), mesh.topology.tp_rank


def test_an_axis_is_added_by_its_name(ranks):
    assert ranks(4, with_a_new_axis) == [(2, 1, True, 0), (4, 1, False, 1), (2, 5, True, 0), (4, 5, False, 1)]
