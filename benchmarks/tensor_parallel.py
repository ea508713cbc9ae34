"""Forward and backward of a Llama under autotp, transformers' tensor parallelism and DeepSpeed AutoTP.

python benchmarks/tensor_parallel.py [--tp 2] [--dtype bfloat16]
"""

import argparse
import statistics
import tempfile

import harness
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from transformers.distributed import DistributedConfig

import autotp


def training_step(model, ids):
    def step():
        model.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss

    return step


def transformers_tp(model, tp):
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_file(model.state_dict(), f"{folder}/model.safetensors")
        config = DistributedConfig(tp_size=tp)
        return transformers.LlamaForCausalLM.from_pretrained(
            folder, dtype=model.dtype, distributed_config=config
        ).train()


def deepspeed_tp(model, tp, rows):
    """Only the split model is timed: its engine's own work on gradients is left out."""
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 0.0, "tensor_parallel": {"autotp_size": tp}}
    config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
    return deepspeed.initialize(model=model, config=config)[0].module.train()


def products_alone(model, tokens):
    """The three products of each linear layer, on one rank's pieces."""
    weights = [module.weight.detach() for module in model.modules() if isinstance(module, torch.nn.Linear)]
    operands = {width: weights[0].new_ones(tokens, width).normal_() for weight in weights for width in weight.shape}

    def step():
        for weight in weights:
            grad, x = (operands[width] for width in weight.shape)
            torch.mm(x, weight.T), torch.mm(grad, weight), torch.mm(grad.T, x)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--profile", action="store_true", help="also print where autotp's time goes")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    device, tp = harness.start(arguments.tp), arguments.tp

    def llama():
        return harness.llama(arguments, getattr(torch, arguments.dtype))

    ours = autotp.compile(llama().to(device), tp)
    ids = torch.randint(arguments.vocab, (arguments.rows, arguments.length)).to(device)
    steps = {
        "autotp": training_step(ours, ids),
        "autotp, no Inductor": training_step(autotp.compile(llama().to(device), tp, inductor=False), ids),
    }
    peers = {
        "transformers": training_step(transformers_tp(llama(), tp), ids),
        "transformers, compiled": training_step(torch.compile(transformers_tp(llama(), tp)), ids),
        "DeepSpeed": training_step(deepspeed_tp(llama(), tp, arguments.rows), ids),
    }
    steps |= peers
    losses = {name: f"{step().item():.4f}" for name, step in steps.items()}
    times = harness.race(steps | {"matrix products alone": products_alone(ours, ids.numel())}, arguments.rounds, device)
    fastest = min((times[name] for name in peers), key=statistics.median)
    harness.say(
        harness.machine(device),
        f"| {arguments.dtype} | ms, median (quartiles) | speed against the fastest peer | loss |",
        "|---|---|---|---|",
        *(
            f"| {name} | {harness.summary(each)} | {harness.speedup(fastest, each):.2f}x | {losses.get(name, '')} |"
            for name, each in times.items()
        ),
    )
    if arguments.profile:
        harness.profile(steps["autotp"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
