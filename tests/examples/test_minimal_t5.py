"""minimal_t5.py against one plain process."""

import re
import threading
from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FSDPModule
from transformers.models.t5.modeling_t5 import T5LayerFF

from harness import SOURCE, before, command, patch, succeeds
from short_examples import (
    LR,
    assert_same_steps,
    assert_same_weights,
    attempt,
    killed_once,
    rows_plainly,
    steps_of,
    train_plainly,
)
from utils.mixed_precision import DEFAULT
from utils.run_folder import RunFolder


def _flags(lab):
    """The model has dropout, as the stock ones do."""
    model = lab.folder / "t5-dropout"
    return f"--model {model} --train-data {lab.train_data} --batch-size 7 --max-length 30"


def _attempt(lab, ranks, flags, out=None, probe=None):
    return attempt("minimal_t5", ranks, f"{_flags(lab)} {flags}", out or lab.new_path(), probe)


@cache
def _plain(lab):
    model = transformers.T5ForConditionalGeneration.from_pretrained(lab.folder / "t5-dropout")
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.folder / "t5-dropout")

    def loss(rows):
        options = {"max_length": 30, "truncation": True, "padding": True, "return_tensors": "pt"}
        texts = tokenizer(["summarize: " + row["text"] for row in rows], **options)
        labels = tokenizer([row["summary"] for row in rows], **options).input_ids
        return model(**texts, labels=labels.masked_fill(labels == 0, -100)).loss

    steps = train_plainly(model, lambda step: loss(rows_plainly(lab.train_rows, step, 7)), 4)
    return steps, model, loss(lab.train_rows[:8]).item()


@pytest.mark.parametrize("layouts", [(1, 3), pytest.param((4, 2), marks=pytest.mark.slow)])
def test_it_equals_a_plain_process_through_a_resume_on_other_ranks(lab, layouts):
    steps, model, validation = _plain(lab)
    first = _attempt(lab, layouts[0], "--max-steps 2", out := lab.new_path()).ok()
    assert "pass --val-data" in first.output
    # The last batch of the validation has one row, so some ranks have none.
    flags = f"--max-steps 4 --val-data {lab.write(lab.train_rows[:8])}"
    second = _attempt(lab, layouts[1], flags, out).ok()
    assert list(steps_of(second.output)) == [3, 4]
    assert_same_steps(first.output + second.output, steps)
    assert_same_weights(out / "model", model)
    found = re.search(r"validation loss (\S+) on 8 rows", second.output)
    assert float(found[1]) == pytest.approx(validation, abs=2e-5)


def _watch_the_techniques(example):
    seen = {"types": [], "prefetches": [], "saves": []}
    patch.setattr(example, "choose_precision", lambda **_: DEFAULT)  # As on a GPU.
    before(T5LayerFF, "forward", lambda _, hidden: seen["types"].append(hidden.dtype))
    before(FSDPModule, "set_modules_to_forward_prefetch", lambda *_: seen["prefetches"].append(1))
    before(RunFolder, "save", lambda _, step: seen["saves"].append(step))

    def main_in_a_thread(argv, main=example.main):
        thread = threading.Thread(target=main, args=[argv])
        thread.start()
        thread.join()
        assert dist.is_initialized()

    patch.setattr(example, "main", main_in_a_thread)
    return seen


def test_it_uses_each_technique_and_holds_out_a_twentieth_in_a_launcher_s_thread(lab):
    flags = f"--train-data {lab.write(lab.train_rows * 3)} --max-steps 3 --save-every 2"
    run = _attempt(lab, 2, flags, probe=_watch_the_techniques).ok()
    assert "on 2 rows" in run.output
    seen = run.results[0]
    # Two blocks run twice in each of three steps, and once in the validation.
    assert seen["types"] == [torch.bfloat16] * (2 * 2 * 3 + 2)
    assert len(seen["prefetches"]) == 2
    assert seen["saves"] == [2, 3]


def test_bad_input_is_refused(lab):
    for flags, cause in [
        (f"--train-data {lab.write([lab.train_rows[0], {'text': 'a'}])}", "line 2 of"),
        (f"--train-data {lab.write([])}", "is empty"),
        (f"--val-data {lab.new_path()}", "No such file"),
        (f"--model {lab.folder / 'gpt2'}", "cannot open"),
        ("--batch-size 0", "1 or more"),
        ("--lr nan", "finite"),
    ]:
        _attempt(lab, 2, flags).refused(cause)


@pytest.mark.slow
def test_torchrun_restarts_it_from_its_last_save(lab, tmp_path):
    argv = f"{_flags(lab)} --lr {LR} --max-steps 4 --save-every 2".split()
    output = killed_once(tmp_path, "minimal_t5.py", argv, at_step=3)
    assert "Resuming" in output and output.count("step 1 loss") == 1
    assert_same_steps(output, _plain(lab)[0])


@pytest.mark.slow
def test_plain_python_trains_on_the_built_in_data_and_refuses_in_one_line(lab, tmp_path):
    words = ["python", SOURCE / "minimal_t5.py", "--model", lab.folder / "t5", "--max-length", 16]
    assert len(steps_of(succeeds(command(*words, cwd=tmp_path)))) == 10
    refused = command(*words, "--max-steps", 3, cwd=tmp_path)
    assert refused.communicate()[0].splitlines()[-1].startswith("error: runs/minimal_t5 is at")
    assert refused.returncode == 1
