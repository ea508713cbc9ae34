"""Have the released commit, b4c5a9f, write what later versions must open, and list what they must accept.

    mkdir /tmp/released && git archive b4c5a9f | tar -x -C /tmp/released
    (cd /tmp/released && python setup.py build_ext --inplace)
    PYTHONPATH=/tmp/released torchrun --nproc-per-node 4 tests/data/make_released.py /tmp/out
    tar -cJf tests/data/released-b4c5a9f.tar.xz -C /tmp/out/files . && cp /tmp/out/released-b4c5a9f.json tests/data

The results are promises. A later release adds files of its own, and these are never made again.
"""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
import typer
from safetensors.torch import save_file

import autotp
from autotp import backend, cli


def build():
    """Two ranks must share its one key head, inside a fused weight, and cannot halve its vocabulary."""
    sizes = {"hidden_size": 24, "intermediate_size": 22, "num_attention_heads": 6, "num_key_value_heads": 1}
    tokens = {"vocab_size": 37, "pad_token_id": None, "eos_token_id": 2, "tie_word_embeddings": True}
    config = transformers.Phi3Config(num_hidden_layers=2, **sizes, **tokens)
    torch.manual_seed(0)
    model = transformers.Phi3ForCausalLM(config)
    model.register_buffer("rows_seen", torch.zeros((), dtype=torch.int64))
    return model


def write_checkpoint(out):
    model = autotp.compile(build(), 2, zero=3, dtype=torch.bfloat16, inductor=False)
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]
    optimizer = autotp.AdamW(groups, lr=0.01, betas=(0.8, 0.95), eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    batch = torch.randint(37, (4, 8), generator=torch.Generator().manual_seed(0))
    ids = batch.chunk(2)[autotp.topology(model).dp_rank]

    def step():
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        model.rows_seen += len(batch)
        mean = loss.detach().float() / dist.get_world_size()
        dist.all_reduce(mean)
        return mean

    for _ in range(3):
        step()
    extra = {"step": 3, "seen": {1, 2}, "best": (float("inf"), b"\0"), "order": torch.arange(3)}
    autotp.save(out / "checkpoint", model, optimizer, scheduler=scheduler, extra=extra)
    expected = {f"weights/{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key in ("exp_avg", "exp_avg_sq"):
            expected[f"{key}/{name}"] = autotp.get_full_state(optimizer, parameter, key)
    expected["ids"] = batch
    expected["next_losses"] = torch.stack([step() for _ in range(3)])
    if dist.get_rank() == 0:
        save_file(expected, out / "expected.safetensors")
        model.config.save_pretrained(out)


def write_plan(out):
    plan = autotp.plan(build(), 2)
    plan["model.layers.1.mlp.*"] = "replicated"
    plan.save(out / "plan.json")
    entries = {name: [entry.style, entry.dim, entry.pieces] for name, entry in plan.items()}
    (out / "plan-entries.json").write_text(json.dumps(entries))


def arguments_of(function):
    """As in a ``def``, without annotations and ``self``."""
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain))[1:-1]


def list_class(name, cls, calls, attributes):
    if issubclass(cls, BaseException):
        return
    calls[name] = arguments_of(cls)
    if dataclasses.is_dataclass(cls):
        attributes[name] = [field.name for field in dataclasses.fields(cls)]
    for base in cls.__mro__:
        if not base.__module__.startswith("autotp"):
            continue
        for member, value in vars(base).items():
            if member.startswith("_"):
                continue
            if isinstance(value, property):
                attributes.setdefault(name, []).append(member)
            elif inspect.isfunction(getattr(cls, member)):
                calls[f"{name}.{member}"] = arguments_of(getattr(cls, member))


def surface():
    calls, attributes, bases = {}, {}, {}
    for name in autotp.__all__:
        value = getattr(autotp, name)
        if inspect.isclass(value):
            list_class(name, value, calls, attributes)
            bases[name] = " ".join(b.__name__ for b in value.__mro__[1:-1] if not b.__module__.startswith("autotp"))
        else:
            calls[name] = arguments_of(value)
    commands = {}
    for name, command in typer.main.get_command(cli.app).commands.items():
        commands[name] = {" ".join(each.opts + each.secondary_opts): each.default for each in command.params}
    return {
        "calls": calls,
        "attributes": {name: " ".join(members) for name, members in attributes.items()},
        "bases": {name: names for name, names in bases.items() if names},
        "backend": " ".join(backend._OPTIONS),
        "commands": commands,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_checkpoint(folder / "files")
    if dist.get_rank() == 0:
        write_plan(folder / "files")
        (folder / "released-b4c5a9f.json").write_text(json.dumps(surface(), indent=1) + "\n")
