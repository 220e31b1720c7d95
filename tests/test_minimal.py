"""minimal.py, alone in an empty folder, against one plain process."""

import re
import shutil
from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers

import minimal
from harness import SOURCE, TORCHRUN, attempt_on_ranks, before, command, patch, succeeds


def _losses(output):
    found = re.findall(r"^step (\d+) loss (\d+\.\d{6})$", output, re.MULTILINE)
    return {int(step): float(loss) for step, loss in found}


def _main(argv):
    """On a group that is already there, and on CPUs, where fp32 can be compared."""
    patch.setattr("sys.argv", ["minimal.py", *argv])
    patch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("init_process_group", "destroy_process_group"):
        patch.setattr(dist, name, lambda *_: None)
    calls = []
    before(
        transformers.models.gpt2.modeling_gpt2.GPT2Attention,
        "forward",
        lambda *_, **__: calls.append("run"),
    )
    before(minimal, "fully_shard", lambda *_, **__: calls.append("shard"))
    minimal.main()
    return calls


@cache
def _text(lab):
    (path := lab.new_path(".txt")).write_text("\n".join(row["text"] for row in lab.train_rows))
    return path


def _flags(lab, steps, out, model="gpt2"):
    flags = f"--model {lab.folder / model} --train-data {_text(lab)} --max-steps {steps}"
    return f"{flags} --output-dir {out} --lr 0.01 --max-length 32".split()


def _run(ranks, *flags):
    return attempt_on_ranks(ranks, _main, _flags(*flags)).ok()


@cache
def _plain(lab):
    model = transformers.AutoModelForCausalLM.from_pretrained(lab.folder / "gpt2")
    ids = transformers.AutoTokenizer.from_pretrained(lab.folder / "gpt2")(_text(lab).read_text())
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=0.01), {}
    for step in range(1, 5):
        torch.manual_seed(step)
        starts = torch.randint(len(ids.input_ids) - 32, (8,))
        rows = torch.tensor([ids.input_ids[start : start + 33] for start in starts])
        (loss := model(rows, labels=rows).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found[step] = loss.item()
    return found


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_any_number_of_ranks_equals_a_plain_process(lab, ranks):
    run = _run(ranks, lab, 4, lab.new_path())
    assert _losses(run.output) == pytest.approx(_plain(lab), abs=2e-5)
    assert run.results[0].count("shard") == 3 + 1
    assert run.results[0].count("run") == 4 * 3 * 2  # Steps, blocks, and each recomputed.


def test_a_resume_is_exact_with_dropout_and_skips_half_a_save(lab):
    whole, out = _run(2, lab, 4, lab.new_path(), "gpt2-dropout"), lab.new_path()
    assert _losses(whole.output)[1] != pytest.approx(_plain(lab)[1], abs=1e-5)
    first = _run(2, lab, 2, out, "gpt2-dropout")
    (out / "step-3").mkdir()
    second = _run(2, lab, 4, out, "gpt2-dropout")
    assert list(_losses(second.output)) == [3, 4]
    assert _losses(first.output + second.output) == _losses(whole.output)


def test_it_runs_alone_under_torchrun_and_resumes_on_other_ranks(lab, tmp_path):
    shutil.copy(SOURCE / "minimal.py", tmp_path)
    _run(3, lab, 2, tmp_path / "out")
    words = [
        *TORCHRUN,
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
        "minimal.py",
    ]
    env = {"CUDA_VISIBLE_DEVICES": ""}
    output = succeeds(command(*words, *_flags(lab, 4, "out"), cwd=tmp_path, env=env))
    assert _losses(output) == pytest.approx({n: _plain(lab)[n] for n in (3, 4)}, abs=2e-5)
