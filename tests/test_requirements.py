"""No test that CI could run is skipped there for a missing package."""

import re

from stored import ROOT

ONLY_FOR_GPUS = {"fla"}


def test_make_test_installs_every_optional_package_that_a_test_asks_for():
    asked = set()
    for path in (ROOT / "tests").rglob("*.py"):
        asked |= set(re.findall(r'importorskip\("(\w+)', path.read_text()))
    listed = "".join(path.read_text() for path in ROOT.glob("requirements-*.txt"))
    assert asked - ONLY_FOR_GPUS <= set(re.findall(r"^(\w+)==", listed, re.MULTILINE))
