"""Train, resume and export a tiny model with each script, offline, and print a pass/fail table."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from utils.run import launch

import torch
import transformers

import launcher
from make_tiny_model import make_tiny_model

_COMMON = "--max-steps 20 --max-length 64 --lr 0.01 --test-batch-size 64 --eval-first"
_GPU_CASES = {
    "bf16": "--precision bf16",
    "fp16": "--precision fp16",
    "cpu offload": "--cpu-offload",
    "activation offload": "--activation-offload",
    "FSDP1": "--fsdp-version 1",
    "compile": "--compile",
}


def _train_all(example: str, runs: list[list[str]]) -> None:
    """On each rank. One process group serves all runs, since starting ranks is the slow part."""
    script = importlib.import_module(launcher.SCRIPTS[example].removesuffix(".py"))
    for argv in runs:
        script.main(argv)


def _losses(out: Path, event: str) -> list[float]:
    log = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [entry["loss"] for entry in log if entry["event"] == event]


def _loss_falls(out: Path) -> bool:
    before, after = _losses(out, "eval")
    return after < before - 0.1 and (out / "model").is_dir()


def _resumes(folder: Path) -> bool:
    # Some GPU kernels add in no fixed order, so equality would be too much to ask.
    pairs = zip(
        _losses(folder / "train", "train")[10:], _losses(folder / "resume", "train"), strict=True
    )
    return all(abs(unbroken - resumed) < 1e-2 for unbroken, resumed in pairs)


def _export_loads(folder: Path) -> bool:
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    _, faults = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    return not any(faults.values()) and len(transformers.AutoTokenizer.from_pretrained(folder)) > 50


def _passes(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except (OSError, ValueError):  # The run did not get as far as writing this.
        return False


def _smoke(example: str, folder: Path, extras: dict[str, str], ranks: int) -> dict[str, bool]:
    make_tiny_model(example, folder / "tiny", dropout=0.1)
    common = [*_COMMON.split(), "--model", str(folder / "tiny"), "--precision", "fp32"]
    common += ["--max-target-length", "16"] * (example == "t5")
    cases = {
        "train": ["--save-every", "10"],
        "resume": ["--resume", str(folder / "train" / "checkpoints" / "step-00000010")],
        **{name: flags.split() for name, flags in extras.items()},
    }
    runs = [[*common, "--output-dir", str(folder / name), *flags] for name, flags in cases.items()]
    words = launcher._torchrun(ranks, __file__, "--as-rank", json.dumps([example, runs]))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    done = subprocess.run(words, env=offline, capture_output=True, text=True)
    checks: dict[str, Any] = {
        "exit code": lambda: done.returncode == 0,
        "loss falls": partial(_loss_falls, folder / "train"),
        "resume": partial(_resumes, folder),
        "export loads": partial(_export_loads, folder / "train" / "model"),
        **{name: partial(_loss_falls, folder / name) for name in extras},
    }
    results = {name: _passes(check) for name, check in checks.items()}
    if not all(results.values()):
        print(done.stdout[-3000:], done.stderr[-12000:])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument("--all-cases", action="store_true", help="run the GPU's cases on a CPU too")
    parser.add_argument("--as-rank", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        launch(partial(_train_all, *args.as_rank))
    gpu = torch.cuda.is_available()
    if args.require_gpu and not gpu:
        sys.exit("error: --require-gpu, but PyTorch sees no GPU. Check the driver and the build.")
    extras, ranks = dict(_GPU_CASES) if gpu or args.all_cases else {}, launcher._default_ranks()
    if gpu and not torch.cuda.is_bf16_supported(including_emulation=False):
        print(f"This GPU has no bf16, so {extras.pop('bf16')} is left out.")
    device = torch.cuda.get_device_name() if gpu else "CPU"
    print(f"{ranks} x {device}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        table = {
            name: _smoke(name, Path(scratch, name), extras, ranks) for name in launcher.SCRIPTS
        }
    print(f"{'':20}" + "".join(f"{name:6}" for name in table))
    for check in table["t5"]:
        print(
            f"{check:20}" + "".join("pass  " if row[check] else "FAIL  " for row in table.values())
        )
    sys.exit(not all(all(row.values()) for row in table.values()))


if __name__ == "__main__":
    main()
