"""Process groups for device tensors. Each is made with gloo, and then gets the backend of csrc/collectives.h."""

import types
import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import native

_make_group = c10d._new_process_group_helper
_timeouts = weakref.WeakKeyDictionary()  # by group


def _make_simulated_group(size, rank, ranks, backend, *args, device_id=None, **kwargs):
    """``device_id`` only makes NCCL connect sooner."""
    asked = dist.BackendConfig("nccl" if backend == dist.Backend.UNDEFINED else backend)
    for_device = asked.get_device_backend_map().get("cuda")
    carried_by = dist.Backend(str(asked).replace("nccl", "gloo")) if for_device == "nccl" else backend
    known = set(c10d._world.pg_map)
    group, store = _make_group(size, rank, ranks, carried_by, *args, **kwargs)
    if isinstance(group, dist.ProcessGroup) and group not in known and for_device in ("nccl", "gloo"):
        name = group.group_name
        native.wrap_process_group(name.encode(), for_device == "nccl")
        group._set_group_name(name)
        c10d._world.pg_map[group] = backend, store
        c10d._world.pg_backend_config[group] = str(asked)
        _timeouts[group] = kwargs["timeout"]
    return group, store


def _options_of(backend):
    """Each of torch's backends has this attribute, which their base class lacks."""
    group = next(group for group in _timeouts if group._get_backend(torch.device("cuda")) is backend)
    return types.SimpleNamespace(_timeout=_timeouts[group])


torch._C._distributed_c10d.Backend.options = property(_options_of)
c10d._new_process_group_helper = _make_simulated_group
c10d.default_pg_nccl_timeout = dist.default_pg_timeout
dist.is_nccl_available = lambda: True
torch.cuda.nccl.version = lambda: (2, 29, 0)
