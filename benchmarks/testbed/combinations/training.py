"""Train one combination for three steps, and compare every loss, gradient and weight with one plain process."""

import contextlib
import functools
import gc
import itertools
import time
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import autotp

from ..compare import accumulate
from .building import batch_of, freeze, model_of, options_of, task_of
from .choices import WITH_EXPERTS, world_of

STEPS = 3
UNREAD_STEP = 1  # reading a gradient finishes it, so one step leaves that to the optimizer
# The error's norm, as a share of the tensor's. In 16 or 8 bits the reference is still float32.
TOLERANCES = {None: 1e-3, "float16": 0.03, "bfloat16": 0.15, "tensorwise": 0.4, "rowwise": 0.4}
FAILURES = ("wrong", "crashed", "hung")


def outcome_of(case, ranks):
    """``right``, ``refused``, ``unbuilt`` or one of ``FAILURES``, with the reason and the CPU time of all ranks."""
    try:
        by_rank = ranks(world_of(case), _compare, case)
    except AssertionError as error:
        ranks.close()
        return {"outcome": "hung" if str(error).endswith("hung") else "crashed", "why": str(error)[-3000:]}
    worst = next((each for each in by_rank if each["outcome"] != "right"), by_rank[0])
    return worst | {"seconds": round(sum(each["seconds"] for each in by_rank))}


def _compare(case):
    transformers.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # a slow path must be right too
        outcome, why = _judge(case)
    torch.compiler.reset()
    gc.collect()
    return {"outcome": outcome, "why": why, "seconds": time.process_time() - start}


def _judge(case):
    own = dist.get_rank() // (case["tp"] * case["cp"]) % case["dp"]
    try:
        expected = _train(model_of(case), case, [own, *(rank for rank in range(case["dp"]) if rank != own)])
    except Exception as error:
        return "unbuilt", f"one plain process fails: {error!r:.200}"
    try:
        model = model_of(case)
        model = getattr(autotp, case["entry"])(model, **options_of(case, model))
        assert autotp.topology(model).dp_rank == own
        actual = _train(model, case, [own], is_parallel=True)
    except autotp.UsageError as error:
        return "refused", str(error)
    errors = {}
    for kind, tensors in expected.items():
        errors |= {f"{kind}, {name}": error for name, error in _errors(actual[kind], tensors).items()}
    worst = max(errors, key=errors.get)
    return "right" if errors[worst] <= TOLERANCES[case["dtype"]] else "wrong", f"{worst}: {errors[worst]:.1e}"


def _errors(actual, expected):
    """A tensor that is nearly zero, as a key bias's gradient is in theory, is judged beside the largest of its kind."""
    floor = 1e-2 * max(x.norm().item() for x in expected.values()) + 1e-9
    errors = {name: (actual[name] - x).norm() / max(x.norm(), floor) for name, x in expected.items()}
    return {name: error.nan_to_num(torch.inf).item() for name, error in errors.items()}


def _train(model, case, dp_ranks, is_parallel=False):
    """What the first of ``dp_ranks`` sees, by kind and name. One plain process takes the batches of all in turn."""
    seen, parameters = {}, dict(model.named_parameters())
    read_weight = autotp.get_full_param if is_parallel else torch.Tensor.detach
    read_grad = autotp.get_full_grad if is_parallel else lambda parameter: parameter.grad

    def note(kind, name, tensor):
        seen.setdefault(kind, {})[name] = tensor.detach().to("cpu", torch.float64, copy=True)

    for name, parameter in parameters.items():
        note("weight", name, read_weight(parameter))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    micro_batches = 2 if case["accumulation"] else 1
    for step in range(STEPS):
        if step:
            freeze(model, case, step)
        for micro in range(micro_batches):
            is_quiet = is_parallel and case["accumulation"] == "no_sync" and micro == 0
            batches = [batch_of(case, step, micro, dp_rank) for dp_rank in reversed(dp_ranks)]
            if is_parallel:
                with autotp.no_sync(model) if is_quiet else contextlib.nullcontext():
                    loss = _loss(model, case, *batches)
                    (loss / micro_batches).backward()
            else:
                *_, loss = accumulate(functools.partial(_reference_loss, model, case), batches, 1 / micro_batches)
            note("loss", f"step {step}.{micro}", loss)
        for name, parameter in parameters.items() if step != UNREAD_STEP else ():
            grad = read_grad(parameter)
            note(f"gradient at step {step}", name, torch.zeros(()) if grad is None else grad)
        if case["clipping"]:
            note("norm", f"step {step}", torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7))
        optimizer.step()
        optimizer.zero_grad()
        if case["evaluation"] and step == 0:
            note("evaluation", "logits", _evaluate(model, case, batch_of(case, 2, 2, dp_ranks[0])))
    for name, parameter in parameters.items():
        note("change", name, read_weight(parameter).cpu() - seen["weight"][name])
    return seen


def _reference_loss(model, case, batch):
    """A router's loss is taken over each micro-batch of a pipeline by itself."""
    if case["pp"] == 1 or case["model"] not in WITH_EXPERTS or case["loss"] != "the model's":
        return _loss(model, case, batch)
    rows, total = case["rows"], 0
    count = min(case["micro_batches"] or rows, rows)
    for start, stop in itertools.pairwise(rows * number // count for number in range(count + 1)):
        part, share = (
            {name: x[start:stop] if torch.is_tensor(x) else x for name, x in batch.items()},
            (stop - start) / rows,
        )
        total += share * _loss(model, case, part | {"num_items_in_batch": batch["num_items_in_batch"] * share})
    return total


def _loss(model, case, batch):
    if case["loss"] == "the model's":
        return model(**batch).loss
    labels = batch.pop("labels")
    if task_of(case) == "seq2seq":
        batch["decoder_input_ids"] = labels.clamp(min=0).roll(1, 1)
    logits = model(**batch).logits
    if task_of(case) == "causal-lm":
        logits, labels = logits[:, :-1], labels[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / max(labels.numel(), 1)


def _evaluate(model, case, batch):
    with getattr(torch, case["evaluation"])():
        logits = model.eval()(**batch).logits.clone()
    model.train()
    has_padding = "attention_mask" in batch and task_of(case) != "seq2seq"
    return logits[batch["attention_mask"].bool()] if has_padding else logits
