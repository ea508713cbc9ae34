"""What ``autotp run`` was asked for. It travels in a variable, so that no launcher reads the program's arguments."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from typing import Any

import torch

from autotp.core.options import Offload, Options, Precision, Zero

_VARIABLE = "AUTOTP_RUN"
RANK_COMMAND = [sys.executable, "-m", __package__]


@dataclass(frozen=True)
class Request:
    program: list[str]  # a script or a module, and its arguments
    is_module: bool
    flags: dict[str, Any]  # those that were given, as JSON
    must_train: bool = True  # not a helper that the program has started

    @staticmethod
    def from_environment() -> Request:
        return Request(**json.loads(os.environ.pop(_VARIABLE)))

    @property
    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @property
    def options(self) -> dict[str, Any]:
        """For ``compile``."""
        options = dict(self.flags)
        if "dtype" in options:
            options["dtype"] = getattr(torch, options["dtype"])
        if "float8" in options:
            options["dtype"] = Precision(options["dtype"], float8=options.pop("float8"))
        if "group_size" in options:
            options["zero"] = Zero(options.get("zero", 0), group_size=options.pop("group_size"))
        places = [options.pop(name, None) for name in ("offload", "offload_parameters", "nvme_path")]
        if any(places[:2]):
            options["offload"] = Offload(places[0] or "cpu", *places[1:])
        if "example_inputs" in options:
            options["example_inputs"] = torch.load(options["example_inputs"], "cpu", weights_only=True)
        Options(**options)
        return options
