"""``--float8`` reaches ``compile`` from each command."""

import pytest
import torch
from typer.testing import CliRunner

import autotp
from autotp import cli
from autotp.core.errors import UsageError

ROWWISE = autotp.Precision(torch.bfloat16, float8="rowwise")


def job_of(monkeypatch, *arguments):
    jobs = []
    for module in (cli.launch, cli.running):
        monkeypatch.setattr(module, "run", lambda job, *_: jobs.append(job))
    CliRunner().invoke(cli.app, list(arguments), catch_exceptions=False)
    (job,) = jobs
    return job


@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_recipe_computes_the_rest_in_bfloat16(monkeypatch, command):
    recipe = job_of(monkeypatch, command, "model", "--float8", "rowwise").recipe
    assert recipe.options(recipe.for_world(1)).precision == ROWWISE


@pytest.mark.parametrize("command", ["run", "check"])
def test_the_other_commands(monkeypatch, command):
    assert job_of(monkeypatch, command, "--float8", "rowwise", "name").options["dtype"] == ROWWISE


def test_float16_is_refused_before_any_rank_starts(monkeypatch):
    with pytest.raises(UsageError, match="leave --dtype out"):
        job_of(monkeypatch, "train", "model", "--float8", "rowwise", "--dtype", "fp16")
