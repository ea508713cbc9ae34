"""``autotp check``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from autotp.checking import check
from autotp.core.mesh import everyone, shared_errors
from autotp.huggingface import finding
from autotp.planner.example_inputs import guess_inputs

from . import launch, models


@dataclass
class Check:
    model: str
    tp: int
    options: dict[str, Any]
    rows: int
    length: int

    def validate(self) -> None:
        finding.model_class(finding.load_config(self.model))

    def run(self, device: torch.device) -> int:
        with shared_errors():
            model = models.load_model(self.model, finding.model_class(finding.load_config(self.model))).to(device)
        result = check(model, {name: x.to(device) for name, x in self._batch(model).items()}, self.tp, **self.options)
        launch.say(result)
        return 0 if result.ok else 1

    def _batch(self, model: Any) -> dict[str, torch.Tensor]:
        """Random inputs. Labels are given to models that predict tokens; the others' outputs are weighted."""
        torch.manual_seed(0)
        rows = self.rows * max(everyone().size // (self.tp * self.options["cp"] * self.options["pp"]), 1)
        _, guessed = next(guess_inputs(model))
        batch = {}
        for name, example in guessed.items():
            if not isinstance(example, torch.Tensor) or (name == "labels" and model.get_output_embeddings() is None):
                continue
            if example.is_floating_point():
                batch[name] = torch.randn(rows, *example.shape[1:])
            else:
                batch[name] = torch.randint(model.config.get_text_config().vocab_size, (rows, self.length))
        return batch
