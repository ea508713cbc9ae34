"""Forward and backward of a Llama under autotp, transformers' plan, torch's DTensor plan and DeepSpeed AutoTP.

python benchmarks/tensor_parallel.py [--tp 2] [--dtype bfloat16] [--vocab 32000] [--experts 8] [--decode]
"""

import argparse
import ctypes

import harness
import peers as by_hand
import torch
import torch.distributed as dist

import autotp


def forward_and_backward(model, ids):
    if getattr(model, "has_dtensor_plan", False):
        return by_hand.dtensor_step(model, ids)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss


def training_step(model, ids):
    def step():
        model.zero_grad()
        return forward_and_backward(model, ids)

    return step


def decoding(model, ids):
    options = {"attention_mask": torch.ones_like(ids[:, :16]), "min_new_tokens": 32, "max_new_tokens": 32}
    return lambda: model.eval().generate(ids[:, :16], use_cache=True, **options).float().mean()


def activation_memory(model, ids):
    """The peak of a step above the weights and the gradients, which are held from the step before."""
    ctypes.CDLL(None).mallopt(-3, 65536)  # map large blocks, so that resident memory follows the tensors
    for _ in range(2):
        ctypes.CDLL(None).malloc_trim(0)
        if ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if ids.is_cuda else 0
        peak = harness.peak_bytes(lambda: forward_and_backward(model, ids))
    return round((torch.cuda.max_memory_allocated() - before if ids.is_cuda else peak) / 1e6)


def collectives_alone(model, tokens):
    """Four all-reduces a layer, and one each for the embedding and the head."""
    x = model.lm_head.weight.new_zeros(tokens, model.config.hidden_size)
    group = model._autotp.context.mesh["tp"].for_passes
    return lambda: [group.all_reduce(x) for _ in range(4 * model.config.num_hidden_layers + 2)]


def transformers_tp(model, tp):
    return by_hand.as_transformers_splits(model, tp_size=tp)


def deepspeed_tp(model, tp, rows):
    """Only the split model is timed: its engine's own work on gradients is left out."""
    import deepspeed

    by_hand.give_deepspeed_shared_memory()
    config = {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 0.0, "tensor_parallel": {"autotp_size": tp}}
    config["bf16"] = {"enabled": model.dtype == torch.bfloat16}
    return deepspeed.initialize(model=model, config=config)[0].module.train()


def products_alone(model, tokens):
    """The three products of each linear layer, on one rank's pieces."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights = [autotp.get_local_param(layer.weight) for layer in layers]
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
    parser.add_argument("--decode", action="store_true", help="time 32 tokens of generate() instead")
    parser.add_argument("--variants", action="store_true", help="also without Inductor, and sequence-parallel")
    parser.add_argument("--profile", action="store_true", help="also print where autotp's time goes")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    device, tp = harness.start(arguments.tp), arguments.tp

    def llama():
        return harness.llama(arguments, getattr(torch, arguments.dtype))

    models = {"autotp": autotp.compile(llama().to(device), tp)}
    if arguments.variants:
        models["autotp, no Inductor"] = autotp.compile(llama().to(device), tp, inductor=False)
        models["autotp, sequence-parallel"] = autotp.compile(llama().to(device), tp, sequence_parallel=True)
    peers = {"transformers": transformers_tp(llama(), tp), "DeepSpeed": deepspeed_tp(llama(), tp, arguments.rows)}
    if not arguments.decode:
        peers["transformers, compiled"] = torch.compile(transformers_tp(llama(), tp))
    if not arguments.decode and not arguments.experts:
        peers["DTensor, compiled"] = by_hand.with_dtensor_plan(llama().to(device), device.type)
        peers["DTensor, compiled"].has_dtensor_plan = True
    ids = torch.randint(arguments.vocab, (arguments.rows, arguments.length)).to(device)
    steps = {name: (decoding if arguments.decode else training_step)(x, ids) for name, x in (models | peers).items()}
    figures = {name: {"result": step().item()} for name, step in steps.items()}
    if not arguments.decode and not arguments.experts:
        steps["matrix products alone"] = products_alone(models["autotp"], ids.numel())
        steps["autotp's collectives alone"] = collectives_alone(models["autotp"], ids.numel())
    for name, times in harness.race(steps, arguments.rounds, device).items():
        figures.setdefault(name, {})["ms"] = times
    if arguments.decode:
        kind = "decode"
    else:
        kind = "experts" if arguments.experts else f"vocabulary-{arguments.vocab}"
        for name, model in (models | peers).items():
            figures[name]["activation_mb"] = activation_memory(model, ids)
    harness.keep(f"tensor_parallel-{kind}-{arguments.dtype}", figures, device)
    if arguments.profile:
        harness.profile(steps["autotp"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
