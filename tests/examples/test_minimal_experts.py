"""minimal_experts.py against one plain process with transformers' own balancing loss."""

import shutil

import pytest
import transformers
from transformers.activations import SiLUActivation

from harness import before
from short_examples import assert_equals_plain, attempt, causal_flags, causal_model, local_shapes

NAME = "minimal_experts"
LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4)]


def _model(lab, family, experts=4, **settings):
    """The balancing loss weighs so much that a wrong one shows."""
    name = "num_local_experts" if family == "mixtral" else "num_experts"
    settings |= {name: experts, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
    settings |= {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 12}
    return causal_model(lab, family, **settings)


def test_it_equals_a_plain_process_through_a_resume_on_another_layout(lab):
    model = _model(lab, "qwen3_moe", tie_word_embeddings=True)
    layouts = [(4, "--ep 2"), (2, "--ep 1")]
    runs = assert_equals_plain(lab, NAME, model, layouts, balanced=True, probe=local_shapes)
    shapes = [run.results[0]["model.layers.0.mlp.experts.down_proj"] for run in runs]
    assert shapes == [(2, 12, 12), (4, 12, 12)]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "ep"), LAYOUTS)
@pytest.mark.parametrize("family", ["mixtral", "olmoe", "qwen2_moe", "qwen3_moe"])
def test_each_layout_equals_a_plain_process(lab, family, ranks, ep):
    model = _model(lab, family, num_hidden_layers=2)
    assert_equals_plain(lab, NAME, model, [(ranks, f"--ep {ep}")], balanced=True)


@pytest.mark.slow
@pytest.mark.parametrize("experts", [2, 6])
@pytest.mark.parametrize(
    "layouts", [[(3, "--ep 1"), (4, "--ep 2")], [(4, "--ep 2"), (2, "--ep 2")]]
)
def test_experts_of_odd_sizes_are_sharded_unevenly(lab, layouts, experts):
    model = _model(lab, "mixtral", experts, hidden_size=25, intermediate_size=19)
    assert_equals_plain(lab, NAME, model, layouts, balanced=True)


def test_a_rank_whose_experts_get_no_token_keeps_in_step(lab):
    source = _model(lab, "qwen3_moe", tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 3  # Every token has this feature,
    model.model.layers[0].mlp.gate.weight[2:, 0] = -3  # and the second rank's experts shun it.
    model.save_pretrained(folder := shutil.copytree(source, lab.new_path()))
    (run,) = assert_equals_plain(lab, NAME, folder, [(2, "--ep 2")], balanced=True, probe=_arrivals)
    assert min(run.results[0]) > 0 and set(run.results[1]) == {0}


def _arrivals(_):
    counts = []
    before(SiLUActivation, "forward", lambda _, rows: counts.append(len(rows)))
    return counts


def test_what_cannot_be_divided_is_refused(lab):
    for model, cause in [
        (_model(lab, "mixtral", experts=3), "does not divide the 3 experts"),
        (lab.folder / "gpt2", "has no experts"),
    ]:
        attempt(NAME, 2, causal_flags(lab, model), lab.new_path()).refused(cause)
