"""Wrapping policies, and the Composer convention."""

import pytest
import torch
from torch import nn

from utils import wrapping
from utils.activation_checkpointing import checkpoint_activations
from utils.errors import UserError
from utils.initialization import materializer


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
