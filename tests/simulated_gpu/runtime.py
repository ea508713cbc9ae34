"""``torch.cuda``. torch's own Python code runs wherever it can, on the functions that a CUDA build would give it."""

import ctypes

import torch
from torch import cuda
from torch.nn.attention import SDPBackend

from . import native

DEVICES = native.device_count()
_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_KERNELS_ON_AN_H100 = ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "OVERRIDEABLE"]


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", cuda._get_device_index(device, optional=True)))

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(_plain(stream or cuda.current_stream()))

    def wait(self, stream=None):
        super().wait(_plain(stream or cuda.current_stream()))


def _plain(stream):
    return torch.Stream(stream.stream_id, stream.device_index, stream.device_type)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._graph = ctypes.c_void_p()

    def capture_begin(self, pool=None, **options):
        self.reset()
        native.begin_capture(self._graph)

    def capture_end(self):
        native.end_capture()

    def replay(self):
        if not self._graph:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        native.replay_graph(self._graph)

    def reset(self, delete=native.delete_graph):  # the module may be gone when the process ends
        delete(self._graph)
        self._graph.value = None

    __del__ = reset


def _start():
    """A seed that was set before the first use of the device takes effect now."""
    if not cuda._initialized:
        cuda._initialized = True
        for call, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
            call()


def _set_device(index):
    _start()
    native.select_device(index)


def _exchange_device(index):
    if index < 0:
        return -1
    before = native.get_device()
    _set_device(index)
    return before


def _current_stream(index):
    return torch._C._accelerator_getStream(index).stream_id, index, _CUDA


def _set_stream(**identity):
    torch._C._accelerator_setStream(torch.Stream(**identity))


class _DeviceProperties:
    """Dynamo takes an object of ``torch.cuda``'s class for a constant."""

    def __init__(self, **properties):
        vars(self).update(properties)


def _properties(index):
    return _DeviceProperties(
        name="simulated GPU",
        uuid=f"simulated-{index}",
        major=9,
        minor=0,
        total_memory=torch._C._accelerator_getMemoryInfo(index)[1],
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        warp_size=32,
        gcnArchName="",
    )


def _new_storage(cls, *args, device=None, **options):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **options, **({} if device is None else {"device": device}))
    with torch.utils._python_dispatch._disable_current_modes():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _replace(modules, **names):
    for module in modules:
        vars(module).update({name: value for name, value in names.items() if hasattr(module, name)})


native.register_device()
vars(torch._C).update(
    _cuda_getDevice=native.get_device,
    _cuda_setDevice=_set_device,
    _cuda_getCurrentStream=_current_stream,
    _cuda_getCurrentRawStream=lambda index: _current_stream(index)[0],
    _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
    _cuda_setStream=_set_stream,
    _cuda_synchronize=lambda: torch._C._accelerator_synchronizeDevice(native.get_device()),
    _cuda_get_sync_debug_mode=native.get_sync_debug_mode,
    _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
    _cuda_canDeviceAccessPeer=lambda device, peer: False,
    _cuda_memoryStats=torch._C._accelerator_getDeviceStats,
    _cuda_resetPeakMemoryStats=torch._C._accelerator_resetPeakStats,
    _cuda_emptyCache=lambda: None,
    _host_emptyCache=lambda: None,
)
cuda._get_device_properties, cuda._CudaDeviceProperties = _properties, _DeviceProperties
_replace(
    [cuda, cuda.random, cuda.memory, cuda.streams, cuda.graphs],
    is_available=lambda: True,
    device_count=lambda: DEVICES,
    _lazy_init=_start,
    _exchange_device=_exchange_device,
    _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo tells the two apart by identity
    _cuda_isCurrentStreamCapturing=lambda: bool(native.is_capturing()),
    mem_get_info=lambda device=None: torch._C._accelerator_getMemoryInfo(cuda._get_device_index(device, True)),
    default_generators=tuple(map(torch.ops.simulated_gpu.default_generator, range(DEVICES))),
    Stream=Stream,
    Event=Event,
    CUDAGraph=CUDAGraph,
)
torch.UntypedStorage.__new__ = _new_storage
torch._C._set_sdp_priority_order([int(getattr(SDPBackend, name)) for name in _KERNELS_ON_AN_H100])
