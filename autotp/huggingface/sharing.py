"""Load a whole transformers model such that the ranks of a host share its memory, until each keeps only its shards.

transformers maps the weights that it takes as they are saved. Those that it casts or fuses would be each rank's own.
So the first rank that comes writes them to a temporary file, a tensor at a time, and all ranks map that file.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autotp.checkpoint import files, tensor_files
from autotp.checkpoint.stored import Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError

from . import finding
from .reading import HUB_OPTIONS, open_model

_ALIGNMENT = 64  # bytes


def load_shared(cls: Any, name: finding.Name, options: Mapping[str, Any], notes: Path) -> nn.Module | None:
    """``None`` if transformers should load it. ``notes`` is a folder of this host. Any ranks may call this."""
    options = dict(options)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    options.pop("torch_dtype", None)
    file_options = {key: options[key] for key in (*HUB_OPTIONS, "variant", "use_safetensors") if key in options}
    hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
    names_adapter = any("adapter" in key for key in options.pop("adapter_kwargs", None) or ())
    try:
        with finding.loading("adapter", name):
            if names_adapter or transformers_internals.file_if_present(name, "adapter_config.json", **hub_options):
                return None
        with torch.random.fork_rng([]):  # a new head is drawn once, by whichever loader is used
            _, sources = open_model(name, cls, dtype, **options)
        saved = finding.weights(name, **file_options)
    except UsageError:
        return None
    if _kinds(sources) <= _kinds(saved):
        return None
    model, sources = open_model(name, cls, dtype, **options)
    sizes = (-(-_bytes_of(stored) // _ALIGNMENT) * _ALIGNMENT for stored in sources.values())
    *starts, total = itertools.accumulate(sizes, initial=0)
    offsets = dict(zip(sources, starts, strict=True))
    described = name, finding.fingerprint_of(saved), [(key, each.shape, each.dtype) for key, each in sources.items()]
    memory = _mapped(notes / hashlib.sha256(repr(described).encode()).hexdigest(), sources, offsets, total)
    for key, parameter in model.named_parameters():
        if key in sources:
            values = torch.frombuffer(memory, dtype=parameter.dtype, count=parameter.numel(), offset=offsets[key])
            filled = nn.Parameter(values.view(parameter.shape), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, filled)
    return model


def _kinds(tensors: Mapping[str, Stored]) -> Counter[Any]:
    return Counter((stored.shape, stored.dtype) for stored in tensors.values())


def _bytes_of(stored: Stored) -> int:
    return torch.Size(stored.shape).numel() * stored.dtype.itemsize


def _mapped(note: Path, sources: Mapping[str, Stored], offsets: Mapping[str, int], size: int) -> mmap.mmap:
    """The file has no name, so it goes with its last user however the job ends. The note says who holds it open."""
    with note.open("a+", encoding="utf-8") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lock.seek(0)
        link, _, inode = lock.read().partition(" ")
        with contextlib.suppress(OSError), open(link, "rb") as file:  # its writer may have let it go
            if str(os.fstat(file.fileno()).st_ino) == inode:
                return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        with files.blaming("convert the weights in (set TMPDIR to choose another folder)", Path(tempfile.gettempdir())):
            written = tempfile.TemporaryFile()  # noqa: SIM115  it stays open for the other ranks
            for key, stored in sources.items():
                written.seek(offsets[key])
                written.write(tensor_files.bytes_of(stored.whole()).data)
            written.truncate(size)
            written.flush()
        lock.truncate(0)
        lock.write(f"/proc/{os.getpid()}/fd/{written.fileno()} {os.fstat(written.fileno()).st_ino}")
        memory = mmap.mmap(written.fileno(), size, access=mmap.ACCESS_COPY)
        weakref.finalize(memory, written.close)
        return memory
