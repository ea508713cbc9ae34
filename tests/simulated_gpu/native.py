"""The functions of csrc/library.cpp. They are not ops, so no tracer or dispatch mode sees them."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_void_p

from . import building

_library = ctypes.CDLL(building.library())


def _function(name, *argument_types, returns=c_int):
    function = getattr(_library, name)
    function.argtypes, function.restype = argument_types, returns
    return lambda *arguments: function(*arguments)  # Dynamo hashes torch's functions, and ctypes' have no hash


def _fallible(name, *argument_types):
    function = _function(name, *argument_types, returns=c_char_p)

    def call(*arguments):
        if error := function(*arguments):
            raise RuntimeError(error.decode())

    return call


device_count = _function("device_count")
get_device = _function("get_device")
is_capturing = _function("is_capturing")
get_sync_debug_mode = _function("get_sync_debug_mode")
set_sync_debug_mode = _function("set_sync_debug_mode", c_int, returns=None)
delete_graph = _function("delete_graph", c_void_p, returns=None)
register_device = _fallible("register_device")
select_device = _fallible("select_device", c_int)
wrap_process_group = _fallible("wrap_process_group", c_char_p, c_int)
wait_for_stream_of_device = _fallible("wait_for_stream_of_device", c_int)
begin_kernel = _fallible("begin_kernel", c_char_p)
kernel_uses = _fallible("kernel_uses", c_void_p, c_void_p, c_int)
begin_capture = _fallible("begin_capture", POINTER(c_void_p))
end_capture = _fallible("end_capture")
replay_graph = _fallible("replay_graph", c_void_p)
_take_faults = _function("take_faults", returns=c_char_p)


def take_faults():
    return _take_faults().decode().splitlines()
