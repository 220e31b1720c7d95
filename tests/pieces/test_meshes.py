"""The pieces under tensor parallelism, on mixed meshes, and on a pipeline's stages."""

import math

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from harness import on_ranks
from utils import checkpoint
from utils.errors import UserError
from utils.gradients import clip_gradients, count_targets
from utils.ranks import make_2d_mesh

CPU = torch.device("cpu")


def _net():
    """A rank's 3 rows of the first matrix do not halve evenly."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5), nn.LayerNorm(5))


def _backward(model):
    model(torch.linspace(-1, 2, 10).view(2, 5)).pow(3).sum().backward()


def _split(layout):
    model, mesh = _net(), make_2d_mesh(CPU, "tp", 2)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if layout == "with FSDP":
        fully_shard(model, mesh=mesh["dp"])
    return model


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _clip(layout):
    for kind in (2.0, 1.0, math.inf):
        _backward(plain := _net())
        _backward(model := _split(layout))
        wanted = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, kind)
        torch.testing.assert_close(clip_gradients(model, 0.1, kind), wanted)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(_whole(ours.grad), theirs.grad)


@pytest.mark.parametrize("layout", ["alone", "with FSDP"])
def test_clipping_under_tensor_parallelism_is_that_of_one_process(layout):
    on_ranks(4, _clip, layout)


def _norm_of_mixed_placements():
    mesh = dist.init_device_mesh("cpu", (2,))
    model = nn.ParameterList(
        distribute_tensor(torch.ones(8), mesh, [how]) for how in (Shard(0), *[Replicate()] * 2)
    )
    model[0].grad, model[1].grad = model[0].detach(), model[1].detach()
    model[2].grad = DTensor.from_local(torch.full((8,), 0.5), mesh, [Partial()])
    return clip_gradients(model, 0).item()


def test_a_sharded_a_replicated_and_a_partial_gradient_each_count_once():
    assert on_ranks(2, _norm_of_mixed_placements) == pytest.approx([24**0.5] * 2)


def _count():
    rows = make_2d_mesh(CPU, "tp", 2)["dp"]
    return count_targets(3 + rows.get_local_rank(), CPU, group=rows.get_group()).item()


def test_a_group_s_shared_rows_count_once():
    assert on_ranks(4, _count) == [7] * 4


def _trained(model):
    state = checkpoint.TrainState(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    _backward(model)
    state.optimizer.step()
    return state


def _save_and_load(folder):
    first = _trained(_split("with FSDP"))
    wanted = {name: _whole(tensor) for name, tensor in checkpoint.snapshot(first).items()}
    for form in ("sharded", "full"):
        getattr(checkpoint, f"save_{form}")(first, folder / form)
        for model in (_split("with FSDP"), _split("alone"), _net()):
            second = checkpoint.TrainState(model, torch.optim.AdamW(model.parameters()))
            getattr(checkpoint, f"load_{form}")(second, folder / form)
            found = {name: _whole(tensor) for name, tensor in checkpoint.snapshot(second).items()}
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    checkpoint.export_model(first.model, None, folder / "model")


def test_a_2d_checkpoint_loads_on_other_layouts_and_exports(tmp_path):
    on_ranks(4, _save_and_load, tmp_path)
    weights = load_file(tmp_path / "model" / "model.safetensors")
    torch.testing.assert_close(weights, _trained(_net()).model.state_dict())


def _use_a_stage(folder, named_alike):
    mesh = make_2d_mesh(CPU, "pp", 2)
    stage = mesh["pp"].get_local_rank()
    torch.manual_seed(stage)
    model = nn.Sequential()
    model.add_module("0" if named_alike else str(stage), nn.Linear(5, 5))
    fully_shard(model, mesh=mesh["dp"])
    state = _trained(model)
    for call in [
        lambda: clip_gradients(model, 1.0),
        lambda: checkpoint.save_sharded(state, folder),
        lambda: checkpoint.save_full(state, folder),
        lambda: checkpoint.export_model(model, None, folder),
    ]:
        with pytest.raises(UserError, match="pipeline"):
            call()


@pytest.mark.parametrize("named_alike", [False, True])
def test_a_pipeline_s_stage_is_refused_on_every_rank(tmp_path, named_alike):
    on_ranks(4, _use_a_stage, tmp_path, named_alike)
    assert not list(tmp_path.iterdir())
