"""A model with a vision tower, of which AutoModelForCausalLM would take only the text part."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from export_checkpoint import export_checkpoint
from harness import FIXTURES, losses, read_log
from reference import AUTO, watch
from runs import at, exported, resume
from samples import LORA

RELEASED = FIXTURES / "released-towers"
SOURCE = RELEASED / "model"  # A Qwen3.5.
WHOLE = transformers.AutoModelForImageTextToText
IDS = torch.tensor([[5, 6, 7]])


def test_both_exports_have_the_names_of_the_source_s_own_class(lab):
    out = lab.run("gpt2", f"--model {SOURCE} {LORA} --max-steps 2 --no-run_validation").out
    assert exported(out).keys() == load_file(SOURCE / "model.safetensors").keys()
    assert (out / "model" / "config.json").read_text() == (SOURCE / "config.json").read_text()
    wanted = WHOLE.from_pretrained(out / "model")(IDS).logits
    assert not torch.allclose(wanted, WHOLE.from_pretrained(SOURCE)(IDS).logits, atol=1e-3)
    for adapted in (
        peft.PeftModel.from_pretrained(WHOLE.from_pretrained(SOURCE), out / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"),
    ):
        torch.testing.assert_close(adapted(input_ids=IDS).logits, wanted)


@pytest.mark.slow
def test_a_full_fine_tune_resumes_and_leaves_the_tower_as_it_was(lab):
    whole = lab.run("gpt2", f"--model {SOURCE} --max-steps 4 --save-every 2").out
    resume(at(whole, 2), f"--output-dir {(out := lab.new_path())}").ok()
    assert losses(out) == losses(whole)[2:]
    was, now = load_file(SOURCE / "model.safetensors"), exported(out)
    assert all(was[name].equal(now[name]) == (".visual." in name) for name in was)


@pytest.mark.parametrize("auto", [WHOLE, AUTO["gpt2"]], ids=["whole", "text"])
def test_peft_s_adapter_for_either_class_trains_on(lab, auto):
    config = peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(auto.from_pretrained(SOURCE), config)
    theirs.save_pretrained(folder := lab.new_path())
    flags = f"--model {folder} --max-steps 1 --batch-size 1 --no-run_validation"
    run = lab.train("gpt2", flags, ranks=1, probe=watch)
    ids = torch.tensor(run.results[0][0]["examples"][0]["input_ids"]).long()[None]
    assert losses(run.out) == pytest.approx([theirs(ids, labels=ids).loss.item()], abs=1e-5)


@pytest.mark.parametrize("name", ["lora", pytest.param("full", marks=pytest.mark.slow)])
def test_a_released_run_of_the_text_part_alone_goes_on_and_exports(lab, name):
    """They are of 1390cfd. Never regenerate them: users hold such files."""
    out = shutil.copytree(RELEASED / name, lab.new_path())
    record = (out / "run.json").read_text()
    (out / "run.json").write_text(record.replace('"/data/', f'"{RELEASED}/'))
    export_checkpoint(at(out, 2), lab.new_path(), base=str(SOURCE) if name == "lora" else None)
    resume(out).ok()
    wanted = json.loads((RELEASED / "losses.json").read_text())[name]
    assert losses(out) == pytest.approx(wanted["train"], abs=1e-5)
    assert read_log(out, "eval")[-1]["loss"] == pytest.approx(wanted["validation"], abs=1e-5)
    export_checkpoint(at(out, 4), (later := lab.new_path()) / "model")
    for folder in (out, later):
        _, report = AUTO["gpt2"].from_pretrained(folder / "model", output_loading_info=True)
        assert not any(report.values())


@pytest.mark.parametrize("family", ["blip", "kosmos-2", "idefics"])
def test_a_model_that_needs_an_image_is_refused(lab, family):
    transformers.AutoConfig.for_model(family).save_pretrained(folder := lab.new_path())
    lab.attempt("gpt2", f"--model {folder}", ranks=1).refused(family, "another --model")
