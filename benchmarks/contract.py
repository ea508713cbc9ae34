"""One script and one config under DeepSpeed and under autotp: how far apart their weights end.

python benchmarks/contract.py
"""

import argparse
import os
import tempfile

import harness
import torch
import torch.distributed as dist
import transformers

import autotp

SIZES = argparse.Namespace(layers=2, hidden=32, mlp=64, heads=4, kv_heads=2, vocab=64, experts=0)
CONFIG = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "zero_optimization": {"stage": 2}}
WAYS = {
    "engine.backward(loss)": lambda engine, loss: engine.backward(loss),
    "loss.backward()": lambda engine, loss: loss.backward(),
    "engine.scale(loss).backward()": lambda engine, loss: engine.scale(loss).backward(),
}


def after_five_steps(initialize, backward, loss_factor):
    """Clipping is left at its default, which a large ``loss_factor`` reaches and a small one does not."""
    model = harness.llama(SIZES, torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = initialize(model=model, optimizer=optimizer, config=CONFIG | {"zero_allow_untested_optimizer": True})[0]
    generator = torch.Generator().manual_seed(dist.get_rank())
    for ids in torch.randint(SIZES.vocab, (5 * 4, 2, 8), generator=generator):
        backward(engine, engine(ids).logits.square().mean() * loss_factor)
        engine.step()
    return model.state_dict()


def trained(cls, folder, resume=None, **arguments):
    rows = torch.randint(SIZES.vocab, (48, 8), generator=torch.Generator().manual_seed(0))
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6, "save_steps": 3}
    settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1, "optim": "adamw_torch"}
    args = transformers.TrainingArguments(folder, disable_tqdm=True, **settings, **arguments)
    model = harness.llama(SIZES, torch.float32)
    cls(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows]).train(resume)
    return model.state_dict()


def difference(ours, theirs):
    """The largest of any weight, as a share of the largest change that training made."""
    start = harness.llama(SIZES, torch.float32).state_dict()
    moved = max((theirs[name] - start[name]).abs().max() for name in start)
    return {"Difference": float(max((ours[name] - theirs[name]).abs().max() for name in start) / moved)}


def main():
    harness.start(2)
    import deepspeed

    figures = {}
    for name, backward in WAYS.items():
        for label, loss_factor in (("unclipped", 1), ("clipped", 100)):
            with torch.compiler.set_stance("force_eager"):
                pair = [after_five_steps(each.initialize, backward, loss_factor) for each in (autotp, deepspeed)]
            figures[f"`{name}`, {label}"] = difference(*pair)
    with tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)
        (folder,) = folders
        config = dict.fromkeys(CONFIG, "auto") | {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}
        theirs = trained(transformers.Trainer, folder, deepspeed=config)
        assert os.path.isdir(f"{folder}/checkpoint-3/global_step3")
        # On CPUs, accelerate gives both of DeepSpeed's ranks the same rows. That is what a tp group does.
        cls = autotp.trainer(transformers.Trainer, tp=1 if torch.cuda.is_available() else 2, inductor=False)
        ours = trained(cls, f"{folder}/ours", f"{folder}/checkpoint-3", deepspeed=config)
        figures["`Trainer`, resumed at step 3 of DeepSpeed's 6"] = difference(ours, theirs)
        dist.barrier()
    harness.keep("contract", figures)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
