"""Forward and backward under cp or ep, beside DeepSpeed's Ulysses or transformers' expert parallelism.

python benchmarks/axes.py cp [--length 4096]
python benchmarks/axes.py ep [--experts 16]
python benchmarks/axes.py memory

Each contender ends a step with its gradients reduced. torch's context parallelism has no kernel for CPUs.
"""

import argparse
import ctypes

import harness
import peers
import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

import autotp


def training_step(model, ids):
    def step():
        model.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss

    return step


def context_parallel(arguments, device):
    def llama():
        return harness.llama(arguments, torch.float32).to(device)

    ids = torch.randint(arguments.vocab, (1, arguments.length), generator=torch.Generator().manual_seed(0)).to(device)
    steps = {"autotp": training_step(autotp.compile(llama(), cp=arguments.ranks), ids)}
    for name, compiles in (("DeepSpeed Ulysses", False), ("DeepSpeed Ulysses, compiled", True)):
        model = peers.with_ulysses(llama(), compiles)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        steps[name] = lambda wrapped=wrapped: (wrapped.zero_grad(), peers.ulysses_step(wrapped, ids))[1]
    return steps


def expert_parallel(arguments, device):
    def mixture():
        config = transformers.Qwen3MoeConfig(
            num_hidden_layers=arguments.layers,
            hidden_size=arguments.hidden,
            moe_intermediate_size=arguments.hidden * 3 // 8,  # as in Qwen3 235B
            num_attention_heads=arguments.heads,
            num_key_value_heads=arguments.kv_heads,
            num_experts=arguments.experts or 32,
            num_experts_per_tok=8,
            vocab_size=arguments.vocab,
            use_cache=False,
        )
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).train()

    ranks, generator = arguments.ranks, torch.Generator().manual_seed(0)
    everyones = torch.randint(arguments.vocab, (ranks, arguments.rows, arguments.length), generator=generator).to(
        device
    )
    own = everyones[dist.get_rank()]
    return {
        "autotp": training_step(autotp.compile(mixture().to(device), ep=ranks), own),
        "transformers, ep and FSDP": training_step(
            peers.as_transformers_splits(mixture(), ep_size=ranks, fsdp_size=ranks), own
        ),
        "transformers, ep and tp": training_step(
            peers.as_transformers_splits(mixture(), ep_size=ranks, tp_size=ranks), everyones.flatten(0, 1)
        ),
    }


def activation_memory(arguments):
    """The peak of a step above the weights and gradients, for cp times the tokens."""
    ctypes.CDLL(None).mallopt(-3, 65536)  # map large blocks, so that resident memory follows the tensors
    figures = {}
    for cp, is_padded in ((1, False), (arguments.ranks, False), (1, True), (arguments.ranks, True)):
        model = autotp.compile(harness.llama(arguments, torch.float32), cp=cp, inductor=False)
        ids = torch.randint(arguments.vocab, (1, arguments.length * cp), generator=torch.Generator().manual_seed(0))
        mask = (torch.arange(ids.shape[1]) >= 3 * is_padded)[None]

        def step(model=model, ids=ids, mask=mask):
            model(input_ids=ids, labels=ids, attention_mask=mask).loss.backward()

        step()
        ctypes.CDLL(None).malloc_trim(0)
        peak = torch.tensor(harness.peak_bytes(step) / 1e6)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if cp == 1:
            alone = peak.item()
        name = f"cp={cp}, {ids.shape[1]:,} tokens" + (", padded" if is_padded else "")
        figures[name] = {"Peak MB a rank": peak.item(), "Of cp=1": peak.item() / alone}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cp", "ep", "memory"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--profile", action="store_true", help="also print where autotp's time goes")
    harness.model_arguments(parser)
    arguments = parser.parse_args()
    device = harness.start(arguments.ranks)
    if arguments.what == "memory":
        harness.keep("stripes", activation_memory(arguments))
    else:
        steps = (context_parallel if arguments.what == "cp" else expert_parallel)(arguments, device)
        figures = {name: {"result": step().item()} for name, step in steps.items()}
        for name, times in harness.race(steps, arguments.rounds, device).items():
            figures[name]["ms"] = times
        harness.keep(f"axes-{arguments.what}", figures, device)
        if arguments.profile:
            harness.profile(steps["autotp"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
