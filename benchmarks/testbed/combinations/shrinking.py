"""Find the least case of a combination that fails."""

from .choices import AXES, CHOICES, PLAINEST, RULES, unusual
from .covering import names_in


def shrink(combination, fails):
    """Make choices plain for as long as it ``fails``. Many are tried at once, since each try starts ranks."""
    while True:
        before = combination
        combination = _made_plain(combination, [name for name in unusual(combination) if name in CHOICES], fails)
        for axis in AXES:
            halved = combination | {axis: combination[axis] // 2}
            if combination[axis] > 2 and _is_allowed(halved) and fails(halved):
                combination = halved
        if combination == before:
            return combination


def _made_plain(combination, names, fails):
    plainer = combination | {name: PLAINEST[name] for name in names}
    if not names or (_is_allowed(plainer) and fails(plainer)):
        return plainer
    if len(names) == 1:
        return combination
    half = len(names) // 2
    return _made_plain(_made_plain(combination, names[half:], fails), names[:half], fails)


def _is_allowed(combination):
    return all(rule(*map(combination.get, names_in(rule))) for rule in RULES)
