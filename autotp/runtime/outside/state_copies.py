"""The gathered tensors in a ``state_dict``. On one device a write to them reaches the model, and here it cannot."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from autotp.passes import torch_internals as internals

from ..context import Context
from . import warning
from .functions import describe
from .parts import tensors_in


class StateCopy(Tensor):
    """A plain tensor in all but this: a write to it, or to a view of it, warns."""

    origin: tuple[str, Context]

    @staticmethod
    def of(tensor: Tensor, name: str, context: Context) -> Tensor:
        tensor.__class__ = StateCopy
        vars(tensor)["origin"] = (name, context)
        return tensor

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(not issubclass(other, StateCopy) for other in types):
            return NotImplemented  # the other class decides, and takes this one for a plain tensor
        described = describe(function)
        operands = tensors_in(args, kwargs)
        if described.writes and described.name != "requires_grad":
            targets = tensors_in(args[:1], {}) if args else operands[:1]
        else:
            targets = tensors_in([kwargs.get("out")], {})
        warn_of_writes(targets)
        with internals.without_subclass_functions():
            result = function(*args, **kwargs)
            source = operands[0] if operands else None
            is_alias = type(result) is Tensor and (described.name in ("data", "detach") or internals.is_view(result))
            if is_alias and isinstance(source, StateCopy) and _shares(result, source):
                return StateCopy.of(result, *source.origin)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> Tensor:
        with internals.without_subclass_functions():
            return self.detach()


def warn_of_writes(targets: list[Tensor]) -> None:
    for target in targets:
        if isinstance(target, StateCopy):
            name, context = target.origin
            warning.warn(
                context,
                f"a write goes to the copy of {name} that state_dict() gathered, and does not reach the model",
                "Call state_dict() inside `with autotp.whole(model):`, or clone the tensor and call load_state_dict",
            )


def _shares(result: Tensor, source: Tensor) -> bool:
    return result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
