"""The arguments of transformers' ``from_pretrained`` that autotp cannot pass on as they are."""

from __future__ import annotations

from typing import Any

import torch

from autotp.core.errors import UsageError

_SPLITS = "autotp splits the model itself. Pass tp= and zero="
_OFFLOADS = "pass autotp's offload="
_KERNELS = "kernels from the hub are code from the hub. Use attn_implementation=, or a kernel with autotp.register_rule"
_REFUSED = {
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config", "max_memory"), _SPLITS),
    **dict.fromkeys(("offload_folder", "offload_buffers"), _OFFLOADS),
    **dict.fromkeys(("use_kernels", "kernel_config", "allow_all_kernels"), _KERNELS),
    "adapter_kwargs": "load the base model, and then call PeftModel.from_pretrained",
    "gguf_file": "convert the file with transformers, and load what save_pretrained writes",
    "output_loading_info": "transformers logs the same",
    "state_dict": "load the model, and then call load_state_dict",
}
_MAPS_OVER_DEVICES = ("auto", "balanced", "balanced_low_0", "sequential")


def without_refused(options: dict[str, Any]) -> dict[str, Any]:
    """The rest of the options. Those that are refused may be given as ``None`` or ``False``."""
    for name, remedy in _REFUSED.items():
        if options.get(name) not in (None, False, {}):
            raise UsageError(f"autotp.from_pretrained does not take {name}=: {remedy}")
    device_map = options.get("device_map")
    is_spread = len(set(device_map.values())) > 1 if isinstance(device_map, dict) else device_map in _MAPS_OVER_DEVICES
    if is_spread:
        raise UsageError(f"autotp.from_pretrained takes no device_map= with several devices: {_SPLITS}")
    return {name: value for name, value in options.items() if name not in (*_REFUSED, "device_map")}


def named_dtype(dtype: Any) -> Any:
    """A type that is given as text. ``"auto"`` is the saved one, as without any."""
    if not isinstance(dtype, str):
        return dtype
    return None if dtype == "auto" else getattr(torch, dtype, dtype)
