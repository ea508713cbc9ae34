"""The cost model, the choice of a setting, and planning deep models."""

import math
from unittest import mock

import pytest
import torch
import transformers
from testbed import compare, models, pipelines, published
from testbed.compare import build
from typer.testing import CliRunner

import autotp
from autotp import cli
from autotp.cli.recipe import with_lora
from autotp.planner import planning
from autotp.planner.costs import choosing
from autotp.planner.costs.pricing import Costs, cost_of
from autotp.planner.costs.terms import Setting
from autotp.planner.tracing import trace


def predicted_and_counted(tp, dp, stage, checkpointing):
    model, batch = build("llama")
    batch["labels"] = batch["input_ids"]  # the prediction is for a head that runs at every position
    predicted = autotp.cost(model, tp, checkpointing=checkpointing).at(*batch["input_ids"].shape, dp, stage)
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(autotp.compile(model, tp, zero=stage, inductor=False).parameters())

    def step():
        compare.step(model, batch)
        optimizer.step()

    step()
    assert compare.bytes_sent(step, model) == predicted.traffic
    if stage != 2:  # there the parameters are views of the gathered weights
        moments = [x for shard in compare.shards(model) for x in optimizer.state[shard].values() if x.ndim]
        assert sum(x.nbytes for x in moments) * 2 == predicted.state


@pytest.mark.parametrize(
    ("tp", "dp", "stage", "checkpointing"),
    [
        (2, 1, 0, True),
        (1, 2, 2, False),
        (1, 2, 3, False),
        pytest.param(2, 2, 3, False, marks=pytest.mark.slow),
        pytest.param(2, 2, 3, True, marks=pytest.mark.slow),
    ],
)
def test_traffic_and_state_are_exact(ranks, tp, dp, stage, checkpointing):
    if checkpointing and "__call__" in vars(transformers.GradientCheckpointingLayer):
        pytest.skip("this transformers checkpoints a block from outside, so all of it runs again")
    ranks(tp * dp, predicted_and_counted, tp, dp, stage, checkpointing)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_model_that_checkpoints_costs_what_checkpointing_is_predicted_to(is_reentrant):
    model = build("llama")[0]
    expected = autotp.cost(model, 2, checkpointing=True).at(2, 64)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert autotp.cost(model, 2).at(2, 64) == expected


def test_a_scripts_own_reentrant_checkpoint_can_be_priced():
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self[1], self[0](x), use_reentrant=True)

    layers, inputs = (torch.nn.Linear(16, 16), models.Mlp()), (torch.ones(3, 16),)
    ours, plain = (autotp.cost(cls(*layers), 2, example_inputs=inputs) for cls in (Checkpointed, torch.nn.Sequential))
    assert ours.at(3, 1).flops > plain.at(3, 1).flops and ours.at(3, 1).state == plain.at(3, 1).state


def test_the_cost_is_symbolic():
    cost = autotp.cost(build("llama")[0], 2, dtype=torch.bfloat16)
    assert {str(x) for x in cost.memory.free_symbols} == {"batch", "length", "tp", "dp", "stage"}
    assert cost.at(6, 100).tp_traffic == 6 * cost.at(2, 50).tp_traffic
    assert cost.at(1, 8, 4, 3).state < cost.at(1, 8, 4, 2).state < cost.at(1, 8, 4, 0).state


@pytest.mark.parametrize("name", [pytest.param("t5", marks=pytest.mark.slow), "gemma3_text"])
def test_folding_changes_neither_plan_nor_counts(name):
    config = transformers.AutoConfig.for_model(name, **({} if name == "t5" else {"num_hidden_layers": 8}))
    with torch.device("meta"):
        model = (transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM).from_config(
            config
        )
    folded, whole = (planning.plan_from(trace(model, None, fold=fold), model, 2, True) for fold in (True, False))
    assert trace(model, None).skipped and dict(folded) == dict(whole) and folded.collectives == whole.collectives


def automatic():
    """For so small a model, the latency of tp's all-reduces outweighs all else. So tp is taken only to fit."""
    needs = autotp.cost(build("llama")[0], 2).at(1, 32, 1)
    for memory, tp in ((10**12, 1), (int(needs.memory / 0.89), 2), (10**5, 0)):
        reference, batch = build("llama")
        with (
            mock.patch.multiple(choosing, _LENGTH=32),
            mock.patch("autotp.sharding.shards.device_memory", return_value=memory),
        ):
            if tp == 0:
                with pytest.raises(autotp.UsageError, match="no tp that fits"):
                    autotp.shard(reference, "auto")
                continue
            model = autotp.shard(build("llama")[0], "auto")
        assert autotp.topology(model).tp == tp
        compare.assert_same_step(model, reference, batch)


@pytest.mark.slow
def test_auto_takes_the_best_tp_that_fits(ranks):
    ranks(2, automatic)


def auto_beyond_tp():
    reference, _ = build("llama")
    ids = torch.randint(200, (1, 512), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids}
    least = min(autotp.cost(reference, tp, example_inputs=batch).at(1, 1, 2 // tp).memory for tp in (1, 2))
    with (
        mock.patch("autotp.sharding.shards.device_memory", return_value=least),
        pytest.warns(UserWarning, match='to make the model fit, tp="auto" took tp='),
    ):
        model = autotp.compile(build("llama")[0], "auto", example_inputs=batch, inductor=False)
    compare.assert_same_step(model, reference, batch)


@pytest.mark.slow
def test_auto_searches_the_other_options_if_it_must(ranks):
    ranks(2, auto_beyond_tp)


def test_the_other_options_divide_what_they_should():
    model, _ = build("mixtral")
    costs = Costs(model, None)
    profile = costs.profile(1).at(1, 1024)
    plain = cost_of(profile, Setting(dp=4, stage=0))
    experts = sum(weight.nbytes for name, weight in model.named_parameters() if "experts" in name)
    assert cost_of(profile, Setting(dp=4, stage=0, ep=4)).state == plain.state - 3 * experts
    assert cost_of(profile, Setting(dp=2, stage=3, cp=2)).state == plain.state / 4
    assert cost_of(profile, Setting(dp=4, stage=3, group_size=2)).state == plain.state / 2
    assert 0.5 < cost_of(profile, Setting(dp=2, stage=0, cp=2)).activations / plain.activations < 0.55
    assert cost_of(profile, Setting(dp=4, stage=0, offload=True)).offloaded == plain.state
    options = {"cp": 2, "ep": 2, "recompute": 0.5}
    in_numbers = cost_of(profile, Setting(dp=2, stage=2, **options))
    assert autotp.cost(model, **options).at(1, 1024, 2, 2).memory == pytest.approx(in_numbers.memory)


def test_an_adapter_adds_only_its_narrow_results_to_the_activations():
    def activations(model):
        return autotp.cost(model).at(1, 1024).activations

    assert activations(with_lora(build("llama")[0], 1)) == pytest.approx(activations(build("llama")[0]), rel=0.1)


def test_when_nothing_fits_each_advice_does(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 64}
    transformers.LlamaConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)

    def plan(flags):
        return CliRunner().invoke(cli.app, f"plan {tmp_path} --devices 1 --memory 20MB --seq 4096 {flags}".split())

    result = plan("")
    assert result.exit_code == 1 and "GB are activations" in result.stdout
    changes = [line for line in result.stdout.splitlines() if line.startswith("  --")]
    assert len(changes) >= 3 and all(plan(change).exit_code == 0 for change in changes)


def test_a_tiny_model_gets_ranked_settings_and_a_page(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 64}
    transformers.LlamaConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    flags = f"--devices 2 --tp 2 --memory 1GB --seq 16 --html {tmp_path}/plan.html"
    result = CliRunner().invoke(cli.app, ["plan", str(tmp_path), *flags.split()])
    assert result.exit_code == 0 and "fastest first" in result.stdout
    assert "↓ all-reduce" in (tmp_path / "plan.html").read_text()


@pytest.mark.slow
def test_plan_ranks_settings_and_writes_a_page(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(tmp_path)

    def plan(flags):
        return CliRunner().invoke(cli.app, ["plan", str(tmp_path), *flags.split()])

    result = plan(f"--tp 8 --out {tmp_path}/plan.json")
    assert "q_proj.weight (x80)" in result.stdout and "324 all-reduce" in result.stdout
    assert autotp.Plan.load(tmp_path / "plan.json").share < 0.126
    result = plan("--devices 64 --memory 80GB --seq 8192")
    rows = [line.split() for line in result.stdout.split("\n\n")[0].splitlines()[2:]]
    assert rows and all(math.prod(map(int, row[:4])) == 64 and float(row[-2]) <= 72 for row in rows)
    speeds = [int(row[-1].replace(",", "")) for row in rows]
    assert speeds == sorted(speeds, reverse=True) and f"LlamaForCausalLM at tp={rows[0][0]}:" in result.stdout
    result = plan(f"--devices 64 --seq 131072 --global-batch 32 --tp 2 --html {tmp_path}/plan.html")
    assert result.exit_code == 0 and "model = autotp.from_pretrained(" in result.stdout
    page = (tmp_path / "plan.html").read_text()
    assert (
        page.count("↓ all-reduce") == page.count("↑ all-reduce") == 2 and "http" not in page and "<script" not in page
    )
    result = plan("--devices 2 --memory 2GiB")
    assert result.exit_code == 1 and "Nothing fits" in result.stdout
    assert "such as 80GB" in str(plan("--devices 2 --memory 80").exception)


def test_attention_with_narrow_values_keeps_no_scores():
    cost = autotp.cost(build("deepseek_v3")[0])
    assert cost.at(1, 8192).activations == pytest.approx(2 * cost.at(1, 4096).activations, rel=0.01)


def test_a_pipeline_divides_the_state_and_holds_no_more_for_more_micro_batches():
    profile = Costs(pipelines.build("llama", layers=16), None).profile(1).at(1, 64)
    whole, few, many = (
        cost_of(profile, Setting(dp=1, stage=0, pp=pp, micro_batches=n)) for pp, n in ((1, 1), (4, 8), (4, 32))
    )
    assert 0.25 <= few.state / whole.state < 0.35 and few.activations == many.activations and few.pp_traffic > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3 235B-A22B", "DeepSeek-V3"])
def test_a_large_mixture_gets_a_pipeline_and_neither_cp_nor_a_wide_ep(name):
    best = published.fitting(name)[0].setting
    assert best.pp > 1 and best.cp == 1 and 1 < best.ep <= 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama-3 70B", "Qwen3 30B-A3B", "Llama-3.1 405B"])
def test_published_axes_fit_at_about_their_published_speed(name):
    known = published.PUBLISHED[name]
    same = next(filter(known.has_axes, published.fitting(name, published.H100_BYTES)))
    assert same.tokens_a_second / known.devices == pytest.approx(known.tokens_a_second, rel=0.15)
