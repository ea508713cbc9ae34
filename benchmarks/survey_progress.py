"""What a sweep of the architectures has done, noted in ``build/`` so that it goes on where the last one stopped."""

import json
from pathlib import Path

import tables


class Progress:
    def __init__(self, name):
        self._file = Path("build", f"{name}.json")
        self._file.parent.mkdir(exist_ok=True)
        self.done = json.loads(self._file.read_text()) if self._file.exists() else {}

    def models_to_run(self, names):
        """Those that are named, or else all that have not run."""
        if names:
            return [model for model in tables.SURVEY if model["name"] in names]
        return [model for model in tables.SURVEY if tables.label_of(model) not in self.done]

    def note(self, model, figures):
        self.done[tables.label_of(model)] = figures
        self._file.write_text(json.dumps(self.done))
