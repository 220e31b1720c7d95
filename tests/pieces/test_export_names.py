"""`export_model` writes the tensors that `save_pretrained` would."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

from harness import on_ranks
from make_tiny_model import make_tiny_model
from samples import tiny_model
from utils import fsdp1
from utils.checkpoint import export_model

AUTO = {
    "llava": transformers.AutoModelForImageTextToText,
    "qwen3_moe": transformers.AutoModelForCausalLM,
}


def _export(family, source, how, out):
    model = AUTO[family].from_pretrained(source)
    model.generation_config.temperature = 0.5  # Which save_pretrained refuses without do_sample.
    if how == "from a config":
        weights = model.state_dict()
        model = AUTO[family].from_config(model.config)
        model.load_state_dict(weights)
    if how == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    mesh = dist.init_device_mesh("cpu", (2,))
    if how == "FSDP1":
        model = fsdp1.wrap(model, [], mesh=mesh)
    else:
        fully_shard(model, mesh=mesh)
    export_model(model, None, out)


@pytest.mark.parametrize("family", AUTO)
@pytest.mark.parametrize(
    "how",
    [
        "loaded",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ["from a config", "peft", "FSDP1"]),
    ],
)
def test_an_export_has_the_source_s_tensors(lab, tmp_path, family, how):
    if family == "llava":
        make_tiny_model("llava", source := lab.new_path())
    else:
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        source = tiny_model(lab, family, tie_word_embeddings=True, **sizes)
    on_ranks(2, _export, family, source, how, tmp_path)
    weights = tmp_path / "model.safetensors"
    wanted = load_file(source / "model.safetensors")
    assert wanted.keys() - AUTO[family].from_pretrained(tmp_path).state_dict().keys()
    torch.testing.assert_close(load_file(weights), wanted, rtol=0, atol=0)
    assert weights.stat().st_mode == (tmp_path / "config.json").stat().st_mode
    if how != "from a config":
        assert '"temperature": 0.5' in (tmp_path / "generation_config.json").read_text()
