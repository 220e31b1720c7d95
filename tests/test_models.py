"""Wrapping policies, the Composer convention, and how weights reach the shards."""

import json
import re
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from harness import before_each_step
from reference import AUTO, check_parity, local
from utils import wrapping
from utils.activation_checkpointing import checkpoint_activations
from utils.errors import UserError
from utils.initialization import materializer
from utils.models import kernels


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Linear(8, 4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 4), nn.Linear(4, 50, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head.weight = self.embedding.weight


def _names(model, units):
    names = {module: name for name, module in model.named_modules()}
    return [names[unit] for unit in units]


def test_policies_compose():
    net = Net()
    blocks, wide = ["blocks.0", "blocks.1"], ["blocks.0.0", "blocks.1.0"]
    by_hand = wrapping.by_hand([net.blocks[1]])
    for policy, wanted in [
        (wrapping.by_class(Block), blocks),
        (wrapping.by_size(40), wide),
        (wrapping.by_size(41), blocks),
        (wrapping.all_of(wrapping.by_size(1), wrapping.by_depth(2)), blocks),
        (wrapping.by_function(lambda module: getattr(module, "out_features", 0) == 8), wide),
        (wrapping.any_of(by_hand, wrapping.by_size(40)), [*wide, "blocks.1"]),
    ]:
        assert _names(net, wrapping.find_units(net, policy)) == wanted
    with pytest.raises(UserError, match="matches no module"):
        wrapping.find_units(net, wrapping.by_hand([net.head]))


def test_the_composer_convention():
    with torch.device("meta"):
        net = Net()
    net.fsdp_wrap_fn = lambda module: isinstance(module, Block)
    net.activation_checkpointing_fn = lambda module: module is net.blocks[1]
    net.param_init_fn = lambda module: [w.fill_(0.5) for w in module.parameters(recurse=False)]
    net.blocks[0]._fsdp_wrap, net.blocks[0][1]._fsdp_wrap = False, True
    assert _names(net, wrapping.select_units(net, nn.GRU)) == ["blocks.0.1", "blocks.1"]
    materializer(net, 0)(net)
    assert all((weight == 0.5).all() for weight in net.parameters())
    assert net.head.weight is net.embedding.weight

    checkpoint_activations(net, nn.GRU)
    calls = []
    for number, block in enumerate(net.blocks):
        block[0].register_forward_hook(lambda *_, number=number: calls.append(number))
    net.blocks[1](net.blocks[0](torch.ones(4))).sum().backward()
    assert calls == [0, 1, 1]


def test_a_weight_that_nothing_initializes_is_refused():
    module = nn.Module()
    module.gain = nn.Parameter(torch.empty(3, device="meta"))
    with pytest.raises(UserError, match="nothing initializes gain"):
        materializer(module, 0)(module)


def test_fresh_weights_are_drawn_as_the_config_asks(lab, family):
    config = transformers.AutoConfig.from_pretrained(lab.folder / family)
    config.hidden_size = 192
    stock = AUTO[family].from_config(config)
    with torch.device("meta"):
        ours = AUTO[family].from_config(config)
    materializer(ours, 0)(ours)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()))
    for (name, got), wanted in zip(ours.named_parameters(), stock.parameters(), strict=True):
        noise = 6 * wanted.std().item() / wanted.numel() ** 0.5
        assert got.mean().item() == pytest.approx(wanted.mean().item(), abs=noise), name
        assert got.std().item() == pytest.approx(wanted.std().item(), abs=noise), name


def test_fresh_weights_depend_on_the_seed_and_not_on_the_ranks(lab, family):
    runs = [(1, ""), (3, "--wrap size --min-params 1"), (1, "--seed 2")]
    one, three, other = (
        load_file(
            lab.run(family, f"--from-scratch --max-steps 0 {x}", n).out / "model/model.safetensors"
        )
        for n, x in runs
    )
    torch.testing.assert_close(one, three, rtol=0, atol=0)
    matrices = [name for name in one if one[name].ndim == 2]
    assert not any(one[name].equal(other[name]) for name in matrices)
    assert len({one[name].sum().item() for name in matrices}) == len(matrices)


def _edited(lab, family, edit, **config):
    folder = shutil.copytree(lab.folder / family, lab.new_path())
    tensors = edit(load_file(lab.folder / family / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    settings.pop("scale_decoder_outputs", None)
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder


@pytest.mark.parametrize("version", [1, 2])
def test_a_separate_t5_head_survives_training_and_export(lab, version):
    def separate(tensors):
        return tensors | {"lm_head.weight": tensors["shared.weight"].flip(0) / 5}

    folder = _edited(lab, "t5", separate, tie_word_embeddings=False)
    flags = f"--fsdp-version {version} --wrap size --min-params 2000"
    check_parity(lab, "t5", flags, 2, model=f"--model {folder}")
    out = lab.run("t5", f"--model {folder} {flags} --max-steps 0").out
    ids = torch.tensor([[5, 6, 7]])
    logits = [
        AUTO["t5"].from_pretrained(x)(ids, labels=ids).logits for x in (folder, out / "model")
    ]
    assert logits[0].equal(logits[1])


@pytest.mark.parametrize(
    ("name", "old", "new"), [("gpt2", "transformer.", ""), ("bert", "Norm.weight", "Norm.gamma")]
)
def test_files_with_old_key_names(lab, name, old, new):
    folder = _edited(
        lab, name, lambda found: {k.replace(old, new): x + 0.01 for k, x in found.items()}
    )
    check_parity(lab, name, "", 2, model=f"--model {folder}")


def test_a_bf16_file_gives_fp32_master_weights(lab):
    folder = _edited(
        lab, "bert", lambda found: {k: x.bfloat16() for k, x in found.items()}, dtype="bfloat16"
    )
    out = lab.run("bert", f"--model {folder} --max-steps 1 --checkpoint-format full").out
    state = load_file(out / "checkpoints/step-00000001/state.safetensors")
    assert {x.dtype for name, x in state.items() if "." in name} == {torch.float32}
    assert AUTO["bert"].from_pretrained(out / "model").dtype == torch.float32


def _count_and_leave(_):
    def leave(state):
        print(f"holds {sum(local(weight).numel() for weight in state.model.parameters())}.")
        raise SystemExit

    before_each_step(leave)


@pytest.mark.parametrize(
    ("tied", "count", "flags", "copies"),
    [
        (False, 145_009_152, "--sharding hybrid --shard-size 2", 2),
        (True, 106_375_680, "--fsdp-version 1", 1),
    ],
)
def test_parameter_counts_are_those_that_ranks_hold(lab, tied, count, flags, copies):
    folder = shutil.copytree(lab.folder / "gpt2", lab.new_path())
    sizes = {"vocab_size": 50304, "n_positions": 2048, "n_inner": 2048}
    transformers.GPT2Config(**sizes, tie_word_embeddings=tied).save_pretrained(folder)
    flags += f" --model {folder} --from-scratch"
    run = lab.run("gpt2", flags, ranks=2 * copies, probe=_count_and_leave, fresh=True)
    assert f"{count:,} total, {count:,} trainable" in run.output
    assert sum(map(int, re.findall(r"holds (\d+)", run.output))) == copies * count


def test_the_depth_limit_leaves_deeper_modules_to_the_unit_around_them(lab):
    flags = "--dry-run 2 --wrap size --min-params 700"
    free, limited = (
        lab.run("gpt2", flags + x, ranks=1).output for x in ("", " --max-wrap-depth 4")
    )
    assert "h.*.mlp.c_fc" in free
    assert "h.*.mlp (" in limited and "c_fc" not in limited


def test_a_dry_run_of_t5_11b_needs_only_its_config(lab):
    folder = lab.new_path()
    sizes = {"d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128, "num_layers": 24}
    transformers.T5Config(**sizes).save_pretrained(folder)
    run = lab.run("t5", f"--model {folder} --dry-run 64", ranks=1)
    for words in ["64 rank(s)", "11,307,321,344 total", "23 x decoder.block.*", "activations"]:
        assert words in run.output
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("kind", "fused"),
    [("llama", 3), ("qwen3", 5), ("olmo2", 5), ("gemma2", 0), ("cohere", 0), ("gpt_neox", 0)],
)
def test_a_norm_is_fused_if_it_acts_as_rms_norm(kind, fused):
    """Gemma's adds one to its weight, and Cohere's subtracts the mean."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    ids = torch.arange(2, 12)[None]
    wanted = model(ids).logits
    kernels.fuse_kernels(model)
    with mock.patch.object(kernels.F, "rms_norm", wraps=kernels.F.rms_norm) as calls:
        assert torch.allclose(model(ids).logits, wanted, atol=1e-5)
    assert calls.call_count == fused
