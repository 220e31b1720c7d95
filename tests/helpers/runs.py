"""Short runs, and what they leave in their folders."""

import json
import shlex
import shutil
from functools import cache

import torch
from safetensors.torch import load_file

from finetuning.data import rows
from harness import (
    attempt_on_ranks,
    before,
    losses,
    patch,
    read_log,
    run_script,
)
from reference import watch


def count_reads(_):
    reads = []
    before(rows, "read_items", lambda *_, **__: reads.append(1))
    return reads


def examples_of(lab, family, path, flags=""):
    flags = f"--train-data {path} --val-data {path} --max-steps 1 --batch-size 99 {flags}"
    run = lab.train(family, flags, ranks=1, probe=watch)
    return sorted(
        (list(x["input_ids"]), list(x["labels"])) for x in run.results[0][0]["examples"]
    ), run


RUN = "--max-steps 6 --global-batch-size 7 --save-every 1"


def at(out, step):
    return out / "checkpoints" / f"step-{step:08d}"


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step-*"))


def exported(out):
    return load_file(out / "model" / "model.safetensors")


def assert_same_end(out, unbroken, first=1):
    assert [entry["step"] for entry in read_log(out)] == list(
        range(first, len(losses(unbroken)) + 1)
    )
    assert losses(out) == losses(unbroken)[first - 1 :]
    torch.testing.assert_close(exported(out), exported(unbroken), rtol=0, atol=0)


@cache
def unbroken(lab, family="gpt2", flags=""):
    return lab.run(family, f"{RUN} {flags}").out


def copy_until(lab, out, step):
    copy = shutil.copytree(out, lab.new_path(), ignore=shutil.ignore_patterns("model"))
    for saved in saved_steps(copy):
        if saved > step:
            shutil.rmtree(at(copy, saved))
    return copy


def run_from(folder, family, argv, keeps=True):
    patch.chdir(folder)
    run_script(family, argv, keeps=keeps)


def resume(out, flags="", family="gpt2", ranks=2, keeps=True):
    """With no other flag, and from another working folder."""
    argv = shlex.split(f"--resume {out} {flags}")
    return attempt_on_ranks(ranks, run_from, "/", family, argv, keeps)


def record_of(out):
    return json.loads((out / "run.json").read_text())
