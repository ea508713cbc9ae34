"""Build the parts of ZeRO for a model, from its options."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout, is_packed, layout_of, own_shard
from autotp.core.mesh import Mesh
from autotp.core.options import Options, Zero
from autotp.passes import torch_internals as internals

from .coordinator import Coordinator
from .offload.host import Host
from .offloaded_weight import OffloadedWeight
from .weight import Weight

# These take 16-bit activations with float32 weights, and not the reverse.
_NORMS = (nn.LayerNorm, nn.GroupNorm, internals.BatchOrInstanceNorm)


def is_lent(parameter: Tensor) -> bool:
    """Whether ZeRO looks after it. Other integers stay whole, and forward uses them as they are."""
    return parameter.is_floating_point() or parameter.is_complex() or is_packed(parameter)


def make_host(model: nn.Module, layouts: Mapping[str, Layout], options: Options, device: torch.device) -> Host | None:
    """The place for what is offloaded, or ``None`` without offload."""
    if options.offload_settings is None:
        return None
    trained = [layouts[name].stride for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = [layouts[name].stride for name, parameter in model.named_parameters() if not parameter.requires_grad]
    return Host(options.offload_settings, device, trained, frozen)


def region_size_limit(zero: Zero, mesh: Mesh, host: Host | None) -> float | None:
    """The most elements that a region's weights may have. There is a limit only if memory is freed between regions."""
    if mesh["pp"].size > 1:  # all of a stage's weights are held at once, and any stack can be cut
        return math.inf
    shards_gradients = zero.stage > 1 and mesh.dp_cp.size > 1
    if shards_gradients or _offloads_parameters(host):
        return zero.max_live_parameters
    return None


def needs_coordinator(options: Options, mesh: Mesh, host: Host | None) -> bool:
    checks_use = not options.zero_settings.ignore_unused_parameters
    return bool(mesh.dp_cp.size > 1 or mesh["pp"].size > 1 or options.precision.dtype or host or checks_use)


def make_coordinator(
    model: nn.Module, regions: Sequence[nn.Module], options: Options, mesh: Mesh, host: Host | None
) -> Coordinator | None:
    """Returns ``None`` where forward can use the parameters themselves, and autograd can fill their ``grad``."""
    zero, precision = options.zero_settings, options.precision
    if not needs_coordinator(options, mesh, host):
        return None
    by_parameter = _make_weights(model, precision.dtype, host)
    weights = list(by_parameter.values())
    if zero.stage == 3:
        releasable = [weight for weight in weights if weight.layout.shards > 1 or _offloads_parameters(host)]
        _keep_only_small_weights([weight for weight in releasable if not weight.is_elsewhere], zero)
    for weight in weights:
        weight.settle()
    units = []
    for region in regions:
        unit = tuple(by_parameter[id(own_shard(each))] for each in region.parameters() if is_lent(each))
        if unit:
            units.append(unit)
    return Coordinator(weights, units, zero, precision, mesh, host, model)


def _offloads_parameters(host: Host | None) -> bool:
    return host is not None and host.offload.parameters is not None


def _make_weights(model: nn.Module, compute_dtype: torch.dtype | None, host: Host | None) -> dict[int, Weight]:
    """A weight for each parameter that is lent, by the id of its shard."""
    in_norms: set[int] = set()
    for module in model.modules():
        if isinstance(module, _NORMS):
            in_norms.update(id(own_shard(each)) for each in module.parameters())
    weights: dict[int, Weight] = {}
    for parameter in filter(is_lent, map(own_shard, model.parameters())):
        layout = layout_of(parameter)
        assert layout is not None
        dtype = compute_dtype if parameter.is_floating_point() else None
        if dtype and id(parameter) in in_norms:
            dtype = torch.float32
        if host:
            weights[id(parameter)] = OffloadedWeight(parameter, layout, dtype, host)
        else:
            weights[id(parameter)] = Weight(parameter, layout, dtype)
    return weights


def _keep_only_small_weights(weights: Sequence[Weight], zero: Zero) -> None:
    """At stage 3, a weight stays persistent only if it is small or optional, and while there is room."""
    room = zero.model_persistence_threshold
    for weight in weights:
        if weight.layout.is_optional and weight.size <= room:
            weight.is_optional = True
            room -= weight.size
        elif weight.size <= min(zero.param_persistence_threshold, room):
            room -= weight.size
        else:
            weight.release_between_uses()
