"""Run a minimal_*.py on real ranks, and hold it to one plain process that has none of our code."""

import importlib
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness import SOURCE, attempt_on_ranks, command, patch, succeeds, torchrun

LR = 0.003


def _main(name, argv, probe):
    patch.setattr(torch.cuda, "is_available", lambda: False)  # So that fp32 can be compared.
    example = importlib.import_module(name)
    found = probe(example) if probe else None
    example.main(argv)
    return found


def attempt(name, ranks, flags, out, probe=None):
    """`probe(example)` may instrument it. What it returns, filled by the run, is the result."""
    argv = shlex.split(f"--output-dir {out} --lr {LR} {flags}")
    return attempt_on_ranks(ranks, _main, name, argv, probe)


def steps_of(output):
    """Each step's loss and gradient norm."""
    found = re.findall(r"^step (\d+) loss (-?\d+\.\d{6}) grad_norm (\d+\.\d{6})$", output, re.M)
    return {int(step): (float(loss), float(norm)) for step, loss, norm in found}


def train_plainly(model, loss_of_step, steps, after_step=lambda: None):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=LR), {}
    for step in range(1, steps + 1):
        loss = loss_of_step(step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step()
        found[step] = loss.item(), norm.item()
    return found


def rows_plainly(rows, step, size):
    order = []
    for epoch in range(step * size // len(rows) + 1):
        torch.manual_seed(epoch)
        order += torch.randperm(len(rows)).tolist()
    return [rows[number] for number in order[(step - 1) * size : step * size]]


def assert_same_steps(output, expected):
    ours = steps_of(output)
    assert list(ours) == list(expected), output
    for step, (loss, norm) in expected.items():
        assert ours[step][0] == pytest.approx(loss, abs=2e-5), (ours, expected)
        assert ours[step][1] == pytest.approx(norm, rel=1e-4, abs=2e-6), (ours, expected)


def assert_same_weights(folder, model, atol=1e-4):
    """A step moves a weight by about `LR`, which is thirty times the tolerance."""
    exported, faults = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(faults.values()), faults
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=atol, rtol=0)


def exported(out, name="model"):
    return load_file(out / name / "model.safetensors")


_KILLER = """
import os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = []
def count(optimizer, *_):
    steps.append(None)
    is_victim = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_victim and len(steps) == {step}:
        os.kill(os.getpid(), signal.SIGKILL)
register_optimizer_step_post_hook(count)
runpy.run_path("{script}", run_name="__main__")
"""


def killed_once(folder, script, argv, at_step):
    """Under `torchrun --max-restarts`, in a folder that holds only the script and utils/."""
    shutil.copy(SOURCE / script, folder)
    shutil.copytree(SOURCE / "utils", folder / "utils")
    (folder / "killer.py").write_text(_KILLER.format(step=at_step, script=script))
    words = [*torchrun(2), "--max-restarts=1", "killer.py", *argv]
    return succeeds(command(*words, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}))
