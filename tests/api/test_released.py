"""Every released name takes every released argument, by keyword and in its released position.

If one of these tests fails, mend the product. Scripts that people have written make the same calls.
"""

import copy
import functools
import inspect
import types

import pytest
import released
import torch
import transformers
from released import SIGNATURES, SURFACE
from testbed import models

import autotp
from autotp.frontends.deepspeed.config import Config

X = torch.linspace(-1, 1, 32).view(2, 16)
IDS = torch.arange(8).view(2, 4)
SCENARIOS = {}


def calls(names):
    """Marks a scenario. It fails unless it calls these names, and their methods, with all released arguments."""

    def register(scenario):
        SCENARIOS[names] = scenario
        return scenario

    return register


def tiny_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


def compile_options(model, inputs, without=()):
    options = {"zero": 1, "dtype": torch.bfloat16, "offload": "cpu", "inductor": False, "exact_rng": True}
    options |= {"plan": autotp.plan(model, 1, example_inputs=inputs), "example_inputs": inputs}
    options["sequence_parallel"] = True
    return {name: value for name, value in options.items() if name not in without}


def backward(model):
    loss = model(X).float().square().mean()
    loss.backward()
    return loss.item()


def after_one_step():
    model = autotp.shard(models.Mlp(), zero=1)
    optimizer = autotp.AdamW(model.parameters())
    backward(model)
    optimizer.step()
    return model, optimizer


@calls("compile shard topology Topology")
def compiling(call, folder):
    for name in ("compile", "shard"):
        model = models.Mlp()
        expected = backward(copy.deepcopy(model))
        assert call(name, model=model, tp=1, **compile_options(model, (X,))) is model
        assert backward(model) == pytest.approx(expected, rel=0.05)
    here = call("topology", model=model)
    assert here == call("Topology", tp=1, dp=1, tp_rank=0, dp_rank=0, mesh=here.mesh)
    call("Topology", tp=4, dp=3, tp_rank=2, dp_rank=1, mesh=None)


@calls("Zero Precision Offload step_status StepStatus")
def long_forms_of_options(call, folder):
    sizes = {"reduce_bucket_size": 100, "allgather_bucket_size": 200, "prefetch_bucket_size": 300}
    limits = {"param_persistence_threshold": 1, "model_persistence_threshold": 2, "max_live_parameters": 4000}
    flags = {"overlap_comm": False, "ignore_unused_parameters": True}
    zero = call("Zero", stage=3, max_reuse_distance=5, **sizes, **limits, **flags)
    dtypes = {"dtype": torch.float16, "reduce_dtype": torch.float32}
    scales = {"loss_scale": 8.0, "initial_scale": 16.0, "min_scale": 2.0, "growth_interval": 5, "hysteresis": 3}
    skipping = {"consecutive_hysteresis": False, "skip_nonfinite": True, "max_skipped_steps": 7}
    precision = call("Precision", **dtypes, **scales, **skipping)
    buffers = {"pin_memory": False, "sub_group_size": 512, "buffer_count": 2}
    offload = call("Offload", optimizer="nvme", parameters="cpu", nvme_path=folder, **buffers)
    model = autotp.shard(models.Mlp(), zero=zero, dtype=precision, offload=offload)
    backward(model)
    autotp.AdamW(model.parameters()).step()
    assert precision.is_mixed
    assert call("step_status", model=model) == call(
        "StepStatus", skipped_steps=0, last_step_skipped=False, loss_scale=8.0
    )


@calls("from_pretrained")
def loading_a_transformers_model(call, folder):
    saved = tiny_llama()
    saved.save_pretrained(folder)
    options = compile_options(saved, {"input_ids": IDS}) | {"local_files_only": True, "use_cache": False}
    model = call("from_pretrained", name_or_path=folder, tp=1, model_class=transformers.AutoModelForCausalLM, **options)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert model.config.use_cache is False


@calls("plan Plan")
def planning(call, folder):
    model = models.Mlp()
    derived = call("plan", model=model, tp=2, example_inputs=(X,))
    plan = call("Plan", model="Mlp", tp=2, entries=dict(derived), counter=lambda _: {"all_reduce": 1})
    assert (plan.model, plan.tp, plan.collectives, len(plan)) == ("Mlp", 2, {"all_reduce": 1}, 4)
    entry = plan["up.weight"]
    assert (entry.shape, entry.style, entry.dim, entry.reason) == ((50, 16), "column", 0, "")
    assert entry.pieces == [[(0, 25)], [(25, 50)]] and 0.5 < plan.share < 0.6
    call.method(plan, "require_fit", model=model, tp=2)
    call.method(plan, "save", path=folder / "plan.json")
    text = call.method(plan, "to_json")
    assert call.method(plan, "load", path=folder / "plan.json").to_json() == text
    assert call.method(plan, "from_json", text=text).to_json() == text
    plan["*"] = "replicated"
    assert plan.share == 1 and "up.weight" in str(plan)


@calls("cost Cost")
def costing(call, folder):
    cost = call("cost", model=models.Mlp(), tp=2, dtype=torch.bfloat16, checkpointing=False, example_inputs=(X,))
    assert call.method(cost, "at", batch=2, length=1, dp=4, stage=3).state < cost.at(2, 1).state
    made = call("Cost", planned_tp=2, state=1, activations=2, workspace=4, tp_traffic=8, dp_traffic=16, flops=32)
    assert (made.memory, made.traffic) == (7, 24)


@calls("check CheckResult")
def checking(call, folder):
    model = models.Mlp()
    options = compile_options(model, (X,))
    result = call("check", model=model, inputs=(X,), tp=1, loss_fn=lambda y: y.float().sum(), tolerance=0.1, **options)
    assert result and result.tolerance == 0.1 and "OK" in str(result)
    losses = {"loss": 1.0, "reference_loss": 2.0, "loss_error": 0.0}
    made = call("CheckResult", **losses, gradient_errors={"w": 0.3}, parameter_share=0.5, tolerance=0.1)
    assert not made.ok and made.mismatches == ["w"]


@calls("Adam AdamW Lion ZenFlow")
def optimizers(call, folder):
    lion = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2, "max_grad_norm": 9.0, "moment_dtype": torch.float32}
    adam = lion | {"eps": 1e-6, "bias_correction": False}
    windows = {"update_interval": 1, "select_interval": 3, "overlap_step": False, "full_warm_up_rounds": 0}
    zenflow = adam | windows | {"topk_ratio": 0.5, "auto_ratio": 0.9}
    for name, settings in {"Adam": adam, "AdamW": adam, "Lion": lion, "ZenFlow": zenflow}.items():
        model = autotp.shard(models.Mlp(), offload="cpu")
        before = autotp.get_full_param(model.up.weight)
        optimizer = call(name, params=model.up.parameters(), **settings)
        for key, value in settings.items():
            assert (optimizer.defaults[key] if key in optimizer.defaults else getattr(optimizer, key)) == value
        call.method(optimizer, "add_param_group", param_group={"params": model.down.parameters()})
        assert call.method(optimizer, "step", closure=functools.partial(backward, model), grad_scale=2.0) > 0
        if name == "ZenFlow":
            call.method(optimizer, "synchronize")
        assert optimizer.grad_norm > 0 and not model.up.weight.equal(before)
        state = call.method(optimizer, "state_dict") if name == "ZenFlow" else optimizer.state_dict()
        call.method(optimizer, "load_state_dict", state_dict=copy.deepcopy(state))
        assert call.method(optimizer, "rates", group=optimizer.param_groups[0]).lr == 0.1
        assert not call.method(optimizer, "new_state", parameter=model.up.weight, name="exp_avg").any()


@calls(" ".join(name for name in SIGNATURES if name.startswith(("get_", "set_"))))
def accessors(call, folder):
    model, optimizer = after_one_step()
    weight = {"parameter": model.up.weight}
    moment = {"optimizer": optimizer, "parameter": model.up.weight, "key": "exp_avg"}
    for kind in ("full", "local"):
        for what, which in {"param": weight, "grad": weight, "state": moment}.items():
            value = torch.randn(50, 16)
            call(f"set_{kind}_{what}", **which, value=value)
            assert call(f"get_{kind}_{what}", **which).equal(value)


@calls("no_sync clip_grad_norm_ sampler loss_denominator")
def helpers_of_a_loop(call, folder):
    model = autotp.shard(models.Mlp(), zero=1)
    with call("no_sync", model=model):
        backward(model)
    backward(model)
    norm = {"max_norm": 1e-3, "norm_type": 1.0, "error_if_nonfinite": True, "foreach": False}
    assert call("clip_grad_norm_", parameters=model.parameters(), **norm) > 1e-3
    assert sum(p.grad.abs().sum() for p in model.parameters()).item() == pytest.approx(1e-3, rel=1e-3)
    assert list(call("sampler", model=model, dataset="abc", shuffle=False, seed=1, drop_last=True)) == [0, 1, 2]
    assert call("loss_denominator", model=model, tokens=7) == 7


@calls("save load")
def checkpoints(call, folder):
    def run_state():
        model, optimizer = after_one_step()
        return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)}

    saved, resumed = run_state(), run_state()
    call("save", path=folder / "step-1", **saved, extra=[1], background=True, keep=1, frozen=False).result()
    assert call("load", path=folder, **resumed, strict=False) == [1]
    torch.testing.assert_close(resumed["model"].state_dict(), saved["model"].state_dict(), rtol=0, atol=0)


@calls("initialize Engine")
def the_engine(call, folder):
    config = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": "auto"}}
    model = models.Mlp()
    made, optimizer, loader, scheduler = call(
        "initialize",
        args=types.SimpleNamespace(deepspeed_config=config),
        model=model,
        optimizer=functools.partial(autotp.AdamW, lr=0.5),
        model_parameters=model.parameters(),
        training_data=[*X, *X],
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
        config=config,
        collate_fn=torch.stack,
        config_params=config,
        dist_init_required=False,
        auto={"zero_optimization.stage": 2},
        **compile_options(model, (X,), without=("zero", "dtype")),
    )
    assert call.method(made, "zero_optimization_stage") == 2
    engine = call("Engine", module=model, optimizer=optimizer, lr_scheduler=scheduler, config=Config(config))
    ask = functools.partial(call.method, engine)
    for rows in loader:
        assert ask("is_gradient_accumulation_boundary") == (engine.micro_steps == 1)
        ask("backward", loss=ask("forward", x=rows).sum(), retain_graph=False, scale_wrt_gas=True)
        ask("step")
    with ask("no_sync"):
        assert ask("was_step_applied") and ask("get_global_grad_norm") > 0 and ask("get_lr") == [0.05]
    sizes = [ask("train_batch_size"), ask("train_micro_batch_size_per_gpu"), ask("gradient_accumulation_steps")]
    assert sizes == [4, 2, 2] and not ask("fp16_enabled") and not ask("bfloat16_enabled")
    assert (engine.module, engine.optimizer, engine.lr_scheduler) == (model, optimizer, scheduler)
    assert (engine.global_steps, engine.skipped_steps) == (1, 0) and isinstance(engine.device, torch.device)
    assert (engine.local_rank, engine.global_rank, engine.world_size) == (0, 0, 1)
    assert ask("save_checkpoint", save_dir=folder, tag="last", client_state={"epoch": 2}, save_latest=False)
    parts = {"load_optimizer_states": True, "load_lr_scheduler_states": True, "load_module_only": False}
    path, state = ask("load_checkpoint", load_dir=folder, tag="last", load_module_strict=True, **parts)
    assert (path, state["epoch"]) == (str(folder / "last"), 2)
    assert ask("save_16bit_model", save_dir=folder, save_filename="weights.bin") and (folder / "weights.bin").exists()


@calls("trainer")
def the_trainer(call, folder):
    model = tiny_llama()
    options = compile_options(model, {"input_ids": IDS})
    cls = call("trainer", base=transformers.Trainer, tp=1, config={"gradient_clipping": "auto"}, **options)
    arguments = transformers.TrainingArguments(folder, max_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    trainer = cls(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
    assert trainer.train().training_loss > 0 and autotp.topology(model).tp == 1


@pytest.mark.filterwarnings("ignore:autotp")
@pytest.mark.parametrize("by_position", [False, True], ids=["keyword", "position"])
@pytest.mark.parametrize("names", SCENARIOS, ids=lambda names: SCENARIOS[names].__name__)
def test_released_calls_work(names, by_position, tmp_path):
    call = released.Caller(by_position)
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):  # the interface is under test here, and compiling is slow
        SCENARIOS[names](call, tmp_path)
    assert call.uncalled(names.split()) == []


def test_every_released_name_has_a_scenario():
    assert released.belonging_to(" ".join(SCENARIOS).split()) == list(SIGNATURES)
    assert {name.partition(".")[0] for name in [*SIGNATURES, *SURFACE["bases"]]} <= set(autotp.__all__)


def test_released_arguments_keep_their_positions_and_defaults():
    for name, signature in SIGNATURES.items():
        function = functools.reduce(getattr, name.split("."), autotp)
        now = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
        defaults = {each.name: each.default for each in now}
        for position, argument in enumerate(released.named_arguments(name)):
            assert defaults.get(argument.name, "gone") == argument.default, f"{name}({argument})"
            if argument.kind is not argument.KEYWORD_ONLY:
                assert (now[position].name, now[position].kind) == (argument.name, argument.kind), name
        for argument in now:
            is_variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            is_optional = is_variadic or argument.default is not argument.empty
            assert is_optional or argument.name in signature.parameters, f"{name} now needs {argument.name}"


def test_released_classes_keep_their_bases():
    for name, bases in SURFACE["bases"].items():
        cls = getattr(autotp, name)
        assert set(bases.split()) <= {base.__name__ for base in cls.__mro__}
        if issubclass(cls, Exception):
            assert str(cls("why")) == "why"


def test_the_backend_takes_its_released_options():
    options = {"tp": 1, "inductor": False, "exact_rng": True}
    assert list(options) == SURFACE["backend"].split()
    model = models.Mlp()
    try:
        torch.testing.assert_close(torch.compile(model, backend="autotp", options=options)(X), model(X))
    finally:
        torch.compiler.reset()
