"""Sort torch's functions by what they would make of a shard."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotp.passes.rules.elementwise_rules import pointwise
from autotp.passes.rules.table import RULES


class Kind(enum.Enum):
    FACT = enum.auto()  # such as the type or the device, which a shard has in common with the whole
    SIZE = enum.auto()
    ELEMENTWISE = enum.auto()
    RANDOM = enum.auto()
    OTHER = enum.auto()


class Function(NamedTuple):
    name: str
    kind: Kind
    writes: bool = False  # to its first argument
    takes_lists: bool = False  # it is one of the ``foreach`` functions


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FACTS = _names(
    "is_floating_point is_complex is_signed is_inference is_pinned is_shared is_conj is_neg is_contiguous is_set_to "
    "element_size get_device requires_grad retain_grad detach_ share_memory record_stream result_type storage_offset "
    "data_ptr const_data_ptr storage untyped_storage has_names dir is_view has_compatible_shallow_copy_type "
    "new new_empty new_zeros new_ones new_full new_tensor new_empty_strided is_same_size setstate"
)
_SIZES = _names("shape size numel nelement len stride nbytes ndim dim ndimension")
_VIEWING_PROPERTIES = _names("T mT H mH real imag")
# These have no ATen op of their name that the rule table knows.
_ELEMENTWISE = _names(
    "to type type_as cpu cuda pin_memory contiguous float double half bfloat16 bool byte char short int long "
    "square isfinite isclose isreal absolute multiply divide subtract negative positive clip true_divide "
    "truediv floordiv mod and or xor invert pos lshift rshift greater greater_equal less less_equal not_equal "
    "conj resolve_conj resolve_neg view_as reshape_as expand_as constant max min"
)
_NOT_CONVERSIONS = _names("__bool__ __int__ __float__")  # they read one number, unlike ``bool()`` the method
_RANDOM = _names("kaiming_uniform")
_IN_PLACE_OPERATORS = _names("iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift")
_REFLECTED_OPERATORS = _names("radd rsub rmul rdiv rtruediv rfloordiv rmod rpow rand ror rxor rlshift rrshift")


@functools.lru_cache(maxsize=4096)
def describe(function: Any) -> Function:
    """What a function that reached ``__torch_function__``, or an ATen op, does."""
    name = getattr(function, "__name__", "").split(".")[0]  # an op's name ends in that of its overload
    if name in ("__get__", "__set__", "__delete__"):
        return _describe_property(function.__self__)
    if name in _NOT_CONVERSIONS:
        return Function(name.strip("_"), Kind.OTHER)
    if name == "detach_":
        return Function(name, Kind.FACT)
    takes_lists = name.startswith("_foreach_")
    bare = name.removeprefix("_foreach_").strip("_")
    is_operator = name.startswith("__")
    writes = bare in _IN_PLACE_OPERATORS or bare == "setitem" if is_operator else name.endswith("_")
    if is_operator and bare in _IN_PLACE_OPERATORS | _REFLECTED_OPERATORS:
        bare = bare[1:]
    return Function(bare, _kind_of(bare), writes, takes_lists)


def _describe_property(descriptor: Any) -> Function:
    name = getattr(descriptor, "fget", descriptor).__name__
    if name in _SIZES:
        return Function(name, Kind.SIZE)
    return Function(name, Kind.OTHER if name in _VIEWING_PROPERTIES else Kind.FACT)


def _kind_of(name: str) -> Kind:
    if name in _FACTS:
        return Kind.FACT
    if name in _SIZES:
        return Kind.SIZE
    tags = _tags_of(name) | _tags_of(f"{name}_")
    if name in _RANDOM or torch.Tag.nondeterministic_seeded in tags:
        return Kind.RANDOM
    has_pointwise_rule = pointwise in (RULES.get(name), RULES.get(f"_{name}"))
    if name in _ELEMENTWISE or has_pointwise_rule or torch.Tag.pointwise in tags:
        return Kind.ELEMENTWISE
    return Kind.OTHER


def _tags_of(name: str) -> set[torch.Tag]:
    """The tags of all overloads of the ATen op with this name."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else []
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}


def calls_for_each(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Divide the arguments of a ``foreach`` function into those of one call for each tensor."""
    lists = [value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple))]

    def item(value: Any, index: int) -> Any:
        return [value[index]] if isinstance(value, (list, tuple)) else value

    calls = []
    for index in range(len(lists[0])):
        own_args = tuple(item(value, index) for value in args)
        calls.append((own_args, {key: item(value, index) for key, value in kwargs.items()}))
    return calls


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors among a call's arguments, also those in a list or an index."""
    found: list[Tensor] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found
