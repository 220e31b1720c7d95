"""What released versions wrote still opens. Never regenerate `fixtures/`: users hold such files."""

import json
import shutil

import pytest
import torch

from export_checkpoint import export_checkpoint
from harness import (
    FIXTURES,
    ROOT,
    losses,
    read_log,
)
from runs import at, exported, resume
from samples import (
    LORA,
    chat,
    jsonl,
)


def test_a_chat_checkpoint_of_f2729d3_goes_on_with_a_warning(lab):
    """Never regenerate these files: they stand for the checkpoints that users hold."""
    fixture = FIXTURES / "format-1" / "chat"
    flags = f"--model {fixture}/model --train-data {fixture}/data.jsonl --max-steps 4"
    run = lab.train("gpt2", f"{flags} --resume {fixture}/checkpoint")
    assert "goes on with the corrected targets" in run.output
    assert [entry["step"] for entry in read_log(run.out)] == [3, 4] and len(losses(run.out)) == 2
    lab.attempt("gpt2", f"{flags} --resume {fixture}/checkpoint --seed 2").refused("--seed was 1")


@pytest.mark.parametrize("form", ["sharded", "full"])
def test_format_1_still_opens(lab, form):
    """Never regenerate these files: they stand for the checkpoints that users hold."""
    fixture = FIXTURES / "format-1"
    flags = f"--model {fixture}/model --train-data {fixture}/data.jsonl --max-steps 5"
    out = lab.run("gpt2", f"{flags} --resume {fixture / form}", ranks=3).out
    assert losses(out) == pytest.approx(
        json.loads((fixture / "losses.json").read_text())[2:], abs=1e-4
    )
    export_checkpoint(fixture / form, lab.new_path())


def test_a_stored_lora_checkpoint_still_opens(lab, monkeypatch):
    """Never regenerate these files: they stand for the checkpoints that users hold."""
    fixture = FIXTURES / "format-1"
    flags = f"--model {fixture}/model --train-data {fixture}/data.jsonl --max-steps 5 {LORA}"
    out = lab.train("gpt2", f"{flags} --resume {fixture}/lora").out
    wanted = json.loads((fixture / "lora-losses.json").read_text())[2:]
    assert losses(out) == pytest.approx(wanted, abs=1e-4)
    monkeypatch.chdir(ROOT)  # From where it names its base model.
    export_checkpoint(fixture / "lora", lab.new_path())


def test_a_chat_checkpoint_of_f2729d3_refuses_other_data(lab, tmp_path):
    fixture = FIXTURES / "format-1" / "chat"
    flags = f"--model {fixture}/model --resume {fixture}/checkpoint --train-data"
    for name, count in [("other.jsonl", 12), ("data.jsonl", 40)]:
        path = jsonl(tmp_path, name, [chat(f"q{n}", "x") for n in range(count)])
        lab.attempt("gpt2", f"{flags} {path}").refused("as tokenized")


@pytest.mark.parametrize(
    ("name", "family"),
    [("t5", "t5"), ("bert", "bert"), ("gpt2", "gpt2"), ("chat-lora", "gpt2"), ("f2729d3", "gpt2")],
)
def test_a_released_run_goes_on_with_its_own_rows_length_and_rate(lab, name, family):
    """The first four are of f33373c. Today's defaults would choose other files, rows and steps."""
    runs = FIXTURES / "released-runs"
    out = shutil.copytree(runs / name, lab.new_path())
    record = (out / "run.json").read_text()
    (out / "run.json").write_text(record.replace('"/data/', f'"{runs}/inputs/'))
    wanted = json.loads((runs / "losses.json").read_text())[name]
    export_checkpoint(
        at(out, 2),
        lab.new_path(),
        base=str(runs / "inputs/models/chat") if "lora" in name else None,
    )
    for start in (out, at(out, 4)):  # The second is a checkpoint that this version wrote.
        resume(start, f"--output-dir {out}", family).ok()
        assert losses(out) == pytest.approx(wanted["train"], abs=1e-5)
        assert read_log(out, "eval")[-1]["loss"] == pytest.approx(wanted["validation"], abs=1e-5)
    assert {tensor.dtype for tensor in exported(out).values()} == {torch.float32}
