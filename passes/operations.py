"""Kernels that a graph does not hold as plain ops, given the form of one, so that the same rules split them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from . import torch_internals as internals


class Adapter:
    """Stands for an op. It has what the passes read of one, a schema and tags, and calling it runs the kernel."""

    op: Any
    _schema: Any
    tags: Sequence[Any] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __str__(self) -> str:
        return str(self.op)


Op = internals.OpOverload | Adapter


class Flex(Adapter):
    """FlexAttention, which is a higher-order op because it takes functions."""

    def __init__(self, op: Any, names: str) -> None:
        self.op = op
        formals = ", ".join(f"Any {name}" for name in names.split())
        self._schema = internals.parse_schema(f"{op.name()}({formals}) -> Any")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*(tuple(arg) if isinstance(arg, list) else arg for arg in args))


_SHARED = "block_mask scale kernel_options score_tensors mask_tensors"
FLEX = Flex(internals.flex_attention, f"query key value score_mod {_SHARED}")
FLEX_BACKWARD = Flex(
    internals.flex_attention_backward,
    f"query key value out logsumexp grad_out grad_logsumexp score_mod score_mod_backward {_SHARED}",
)


class Writing(Adapter):
    """An op that writes to the arguments ``written``. Those that are given follow its own results."""

    def __init__(self, op: internals.OpOverload, written: Sequence[str]) -> None:
        self.op = op
        self.written = written
        self._schema = internals.schema_of(op)
        self.tags = op.tags

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = (formal.name for formal in self._schema.arguments)
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.op(*args, **kwargs)
        arguments = self.by_name(args, kwargs)
        written = [arguments[name] for name in self.written if arguments.get(name) is not None]
        return (*result, *written) if isinstance(result, tuple) else (result, *written)


class Functional(Writing):
    """A writing op in a graph, where it returns what it would have written and leaves its arguments alone."""

    def keywords(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as torch's wrapper takes them."""
        keywords = self.by_name(args, kwargs)
        bases: list[Any] = []
        for name in self.written:
            tensor = keywords.pop(name, None)
            keywords[f"_{name}_base_index"] = None if tensor is None else len(bases)
            if tensor is not None:
                bases.append(tensor)
        return keywords | {"_all_bases": bases}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return internals.auto_functionalized_v2(self.op, **self.keywords(args, kwargs))


def written_by(op: internals.OpOverload) -> list[str]:
    """The names of the arguments that the op writes to."""
    formals = internals.schema_of(op).arguments
    return [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]


class Operation(NamedTuple):
    """An op, and the arguments that a node gives it."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def operation_of(node: fx.Node) -> Operation | None:
    """What a node computes, if a rule could describe it."""
    if isinstance(node.target, internals.OpOverload):
        return Operation(node.target, node.args, node.kwargs)
    for flex in (FLEX, FLEX_BACKWARD):
        if node.target is flex.op:
            return Operation(flex, node.args, node.kwargs)
    if node.target is internals.auto_functionalized_v2 and isinstance(node.args[0], internals.OpOverload):
        return _unwrapped(node.args[0], dict(node.kwargs))
    return None


def _unwrapped(op: internals.OpOverload, keywords: dict[str, Any]) -> Operation | None:
    """``None`` unless each argument that the op writes is a tensor of its own, not a view of one."""
    bases = keywords.pop("_all_bases")
    written = written_by(op)
    positions = {name: keywords.pop(f"_{name}_base_index", None) for name in written}
    positions = {name: position for name, position in positions.items() if position is not None}
    if list(positions.values()) != list(range(len(bases))) or any(key.startswith("_") for key in keywords):
        return None
    return Operation(Functional(op, written), (), keywords | dict(zip(positions, bases, strict=True)))
