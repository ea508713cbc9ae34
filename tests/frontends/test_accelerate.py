"""A loop that was written for Accelerate, against the same loop in one process."""

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from scripts import SETTINGS, mlp, seeded
from testbed.ranks import as_under_torchrun
from torch.utils.data import DataLoader

import autotp

ROWS = torch.linspace(-1, 1, 96).view(24, 4)


def loop(folder, options=None, resume=None):
    """An epoch is three steps of two micro-batches of four rows. The second epoch may start from a checkpoint."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    make = autotp.accelerator if options else accelerate.Accelerator
    accelerator = make(gradient_accumulation_steps=2, **options or {"cpu": True})
    dp = accelerator.num_processes
    model = seeded(mlp)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / dp))
    loader, held_out = DataLoader(ROWS, 4 // dp), DataLoader(ROWS[:7], 2)
    loader, model, optimizer, scheduler, held_out = accelerator.prepare(loader, model, optimizer, scheduler, held_out)
    if resume:
        accelerator.load_state(resume)
    losses, seen = [], []
    for epoch in range(1 if resume else 0, 2):
        for x in loader:
            with accelerator.accumulate(model):
                loss = model(x).square().mean()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(accelerator.reduce(loss.detach(), "mean"))
            seen.append(accelerator.gather(x))
        if epoch == 0:
            accelerator.save_state(folder)
    with torch.no_grad():
        predictions = [accelerator.gather_for_metrics(model(x)) for x in held_out]
    names = [name for x in held_out for name in accelerator.gather_for_metrics([str(row) for row in x])]
    assert names == [str(row) for row in ROWS[:7]]
    with accelerator.split_between_processes(list(range(4))) as own:
        assert len(own) == 4 // dp
    state = {name: value.clone() for name, value in accelerator.get_state_dict(model).items()}
    AcceleratorState._reset_state(reset_partial_state=True)
    return losses[-6:], torch.cat(seen[-6:]), torch.cat(predictions), state


def on_ranks(*args):
    with as_under_torchrun():
        return loop(*args)


@pytest.mark.parametrize("setting", ["tp", "stage 3", "cp", pytest.param("both", marks=pytest.mark.slow)])
def test_a_loop_follows_one_process_and_resumes(ranks, tmp_path, setting):
    world, options = SETTINGS[setting]
    options = options | {"inductor": False}
    expected = loop(tmp_path / "plain")
    assert expected[1].equal(ROWS)
    torch.testing.assert_close(ranks(world, on_ranks, tmp_path / "state", options)[-1], expected)
    torch.testing.assert_close(ranks(world, on_ranks, None, options, tmp_path / "state")[0], expected)
