"""minimal_tensor_parallel.py against one plain process."""

import pytest

from short_examples import assert_equals_plain, attempt, causal_flags, causal_model, local_shapes

NAME = "minimal_tensor_parallel"
LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4)]


def test_tied_qwen3_equals_a_plain_process_through_a_resume_on_another_layout(lab):
    model = causal_model(lab, "qwen3", tie_word_embeddings=True)
    runs = assert_equals_plain(lab, NAME, model, [(4, "--tp 2"), (2, "--tp 1")], probe=local_shapes)
    shapes = [run.results[0]["model.layers.0.mlp.down_proj.weight"] for run in runs]
    assert shapes == [(12, 18), (12, 36)]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "tp"), LAYOUTS)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_each_layout_equals_a_plain_process(lab, family, tied, ranks, tp):
    settings = {"num_key_value_heads": 4, "num_hidden_layers": 2, "attention_dropout": 0.1}
    model = causal_model(lab, family, tie_word_embeddings=tied, **settings)
    assert_equals_plain(lab, NAME, model, [(ranks, f"--tp {tp}"), (4, "--tp 2")])


def test_what_cannot_be_split_is_refused(lab):
    llama = causal_model(lab, "llama")
    for model, flags, cause in [
        (llama, "--tp 3", "does not divide 2 rank(s)"),
        (llama, "--tp 1 --batch-size 1", "--batch-size of 2"),
        (causal_model(lab, "llama", num_key_value_heads=1), "", "the 1 key heads"),
        (causal_model(lab, "llama", intermediate_size=37), "", "37 outputs of mlp"),
        (causal_model(lab, "llama", hidden_act="prelu"), "", "mlp.act_fn.weight lies between"),
        (causal_model(lab, "olmo2"), "", "not in STYLES"),
        (lab.folder / "gpt2", "", "no base_model_tp_plan"),
    ]:
        attempt(NAME, 2, f"{causal_flags(lab, model)} {flags}", lab.new_path()).refused(cause)
