"""Which checkpoint a folder of them means, when one is damaged."""

import os

import pytest
from scripts import mlp

import autotp


@pytest.mark.parametrize("names", [("step-9", "step-10"), ("best", "last")])
def test_only_an_older_one_may_be_damaged(tmp_path, names):
    for order, damaged in (("older", names[0]), ("newer", names[1])):
        for name in names:
            autotp.save(tmp_path / order / name, mlp(), extra=name)
        os.truncate(tmp_path / order / damaged / "autotp.json", 0)
    with pytest.warns(UserWarning, match=f"passing over .*{names[0]}"):
        assert autotp.load(tmp_path / "older", mlp()) == names[1]
    with pytest.raises(autotp.UsageError, match=f"{names[1]}.*may be the newest"):
        autotp.load(tmp_path / "newer", mlp())
