"""Pick few combinations that have every pair of values, and every triple with two mesh axes."""

import functools
import inspect
import itertools
import random

from .choices import AXES, CHOICES, RULES


class Space:
    """The combinations on so many ranks. ``fixed`` gives some choices one value."""

    def __init__(self, world, **fixed):
        self.choices = CHOICES | {name: [value] for name, value in fixed.items()}
        rules = [lambda tp, cp, dp, pp: tp * cp * dp * pp == world, *RULES]
        self._rules = [(names_in(rule), rule) for rule in rules]
        self._groups = tied_together([names for names, _ in self._rules])
        self._can_complete = functools.cache(self._search)

    def allows(self, chosen):
        """Whether some combination has these values."""
        return all(
            self._can_complete(group, frozenset((name, chosen[name]) for name in group if name in chosen))
            for group in self._groups
        )

    def _search(self, group, items):
        chosen = dict(items)
        for names, rule in self._rules:
            if all(name in chosen for name in names) and not rule(*map(chosen.get, names)):
                return False
        free = next((name for name in group if name not in chosen), None)
        return free is None or any(self._can_complete(group, items | {(free, value)}) for value in self.choices[free])

    def meetings(self):
        """Each set of values that must occur together, in a fixed order."""
        triples = [names for names in itertools.combinations(self.choices, 3) if len({*names} & {*AXES}) >= 2]
        for names in [*triples, *itertools.combinations(self.choices, 2)]:
            for values in itertools.product(*(dict.fromkeys(self.choices[name]) for name in names)):
                if self.allows(meeting := dict(zip(names, values, strict=True))):
                    yield frozenset(meeting.items())

    def combinations(self, seed):
        """An endless stream. Once every meeting has occurred, the rest are random."""
        generator = random.Random(seed)
        unmet = dict.fromkeys(self.meetings())
        while True:
            chosen = dict(generator.choice(list(unmet))) if unmet else {}
            for name in generator.sample(list(self.choices), len(self.choices)):
                if name not in chosen:
                    chosen[name] = self._best_value(name, chosen, unmet, generator)
            combination = {name: chosen[name] for name in self.choices}
            unmet = dict.fromkeys(not_met_by([combination], unmet))
            yield combination | {"seed": generator.randrange(10**6)}

    def _best_value(self, name, chosen, unmet, generator):
        """The one that brings about the most new meetings with what has been chosen."""
        axes = [(axis, chosen[axis]) for axis in AXES if axis in chosen]
        partners = [{item} for item in chosen.items()] + [{axis, item} for axis in axes for item in chosen.items()]
        values = [value for value in self.choices[name] if self.allows(chosen | {name: value})]
        generator.shuffle(values)
        return max(
            values, key=lambda value: len({frozenset({(name, value), *each}) for each in partners} & unmet.keys())
        )


def names_in(rule):
    return list(inspect.signature(rule).parameters)


def tied_together(lists):
    """Join the lists of names that share one. Each such group can be searched by itself."""
    groups = []
    for names in lists:
        tied = [group for group in groups if set(group) & set(names)]
        groups = [group for group in groups if group not in tied]
        groups.append(tuple(dict.fromkeys(itertools.chain(*tied, names))))
    return groups


def not_met_by(combinations, meetings):
    values = [set(combination.items()) for combination in combinations]
    return [meeting for meeting in meetings if not any(meeting <= each for each in values)]
