"""Programs written against a release keep working. Never edit `fixtures/release_*`."""

import importlib
import json
from argparse import Namespace
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import public_names
from harness import ROOT, losses, on_ranks, read_log
from test_checkpoints import RUN, at, exported, saved_steps


@pytest.mark.parametrize(("release", "count"), [("1df7232", 152), ("f2729d3", 315)])
def test_every_name_keeps_its_path_and_arguments(release, count):
    assert public_names.check(release) == count


def test_a_star_import_brings_the_old_names():
    found = {}
    exec("from utils.wrapping import *", found)
    assert {"choose_units", "find_units"} <= found.keys()


@pytest.mark.parametrize(
    "flags",
    [
        "--eval-first --keep-best --activation-checkpointing --batch-size 2 --async-save",
        "--fsdp-version 1 --precision fp16 --checkpoint-format full --wrap size --min-params 700",
    ],
)
def test_the_released_scripts_train_as_today_s_do(lab, family, flags):
    flags = f"{RUN} --max-steps 3 --save-every 2 --model {lab.folder / family}-dropout {flags}"
    if family == "t5":
        flags += " --rouge-examples 2"
    new = lab.run(family, flags).out
    for release in public_names.RELEASES:
        old = lab.run(f"{family}@{release}", flags).out
        assert losses(old) == pytest.approx(losses(new), abs=1e-5)
        assert saved_steps(old) == saved_steps(new)
        for event in ("train", "eval"):
            for then, now in zip(read_log(old, event), read_log(new, event), strict=True):
                assert then.keys() <= now.keys()
        exporter = importlib.import_module(f"fixtures.release_{release}.export_checkpoint")
        folder = lab.new_path()
        exporter.export_checkpoint(at(old, 3), folder / "model")
        torch.testing.assert_close(exported(folder), exported(new))


@pytest.mark.parametrize("release", public_names.RELEASES)
def test_a_released_script_resumes_format_1(lab, release):
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    flags = f"--model {fixture}/model --train-data {fixture}/data.jsonl --max-steps 5"
    out = lab.run(f"gpt2@{release}", f"{flags} --resume {fixture}/sharded").out
    wanted = json.loads((fixture / "losses.json").read_text())[2:]
    assert losses(out) == pytest.approx(wanted, abs=1e-4)


@dataclass
class _Pairs:
    inputs: torch.Tensor
    targets: torch.Tensor
    tokens: int = 3


def _plain_module_through_train_step():
    from utils.steps import TrainState, train_step

    from utils.loss import Loss

    def loss_of(model, batch):
        return Loss((model(batch.inputs).flatten() - batch.targets).square().sum(), None)

    model = nn.Linear(2, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    args = Namespace(seed=0, device=torch.device("cpu"), grad_norm_type="2", max_grad_norm=0)
    batch = _Pairs(torch.zeros(3, 2), torch.full((3,), 2.0))
    return [train_step(state, [batch], loss_of, 0.25, args)["loss"] for _ in range(2)]


def test_train_step_takes_a_plain_module():
    assert on_ranks(2, _plain_module_through_train_step) == [pytest.approx([4, 1])] * 2
