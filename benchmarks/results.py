"""The raw figures of each benchmark, in ``results/``. A file's first line says how they were taken."""

import json
import statistics
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).with_name("results")


@dataclass
class Results:
    command: str
    machine: str
    figures: dict  # by contender

    def write(self, name):
        rounded = json.loads(json.dumps(self.figures), parse_float=lambda number: float(f"{float(number):.5g}"))
        lines = [{"command": self.command, "machine": self.machine}]
        lines += [{"name": contender, "figures": figures} for contender, figures in rounded.items()]
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    @staticmethod
    def read(name):
        head, *lines = map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines())
        return Results(**head, figures={line["name"]: line["figures"] for line in lines})

    def milliseconds(self, contender):
        return statistics.median(self.figures[contender]["ms"])

    def speedup(self, contender, over):
        """The median ratio within a round, which a drift in the machine's speed does not move."""
        rounds = zip(self.figures[over]["ms"], self.figures[contender]["ms"], strict=True)
        return statistics.median(slow / fast for slow, fast in rounds)

    def fastest(self, *prefixes):
        """The fastest contender among those whose names begin so."""
        return min((name for name in self.figures if name.startswith(prefixes)), key=self.milliseconds)
