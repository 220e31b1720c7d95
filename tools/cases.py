"""Run many cases on one group of ranks, and go on with a new group after one fails."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from utils.run import launch

import torch.distributed as dist

import launcher

Case = tuple[str, list[Any]]  # "module:function", and its arguments.


def run_cases(cases: dict[str, Case], ranks: int, limit: float = 3600) -> dict[str, Any]:
    """What each case returned on rank 0. Those that failed, or ran past `limit`, are left out."""
    results: dict[str, Any] = {}
    left, deadline = list(cases), time.monotonic() + limit
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{scratch}/cache"}
        while left and time.monotonic() < deadline:
            Path(scratch, "cases").write_text(json.dumps([cases[name] for name in left]))
            (done := Path(scratch, "results")).write_text("")
            with Path(scratch, "log").open("w+") as log:
                words = launcher.torchrun_command(ranks, __file__, scratch)
                group = subprocess.Popen(words, env=env, stdout=log, stderr=log)
                try:
                    group.wait(deadline - time.monotonic())
                except subprocess.TimeoutExpired:
                    group.terminate()
                    group.wait()
                finished = list(map(json.loads, done.read_text().splitlines()))
                results |= zip(left, finished, strict=False)
                if left := left[len(finished) :]:
                    log.seek(0)
                    print(f"{left.pop(0)} failed:\n{log.read()[-12000:]}", file=sys.stderr)
    return results


def _on_each_rank() -> None:
    for target, arguments in json.loads(Path(sys.argv[1], "cases").read_text()):
        module, function = target.split(":")
        result = getattr(importlib.import_module(module), function)(*arguments)
        dist.all_gather_object([None] * dist.get_world_size(), None)  # All ranks came through.
        if dist.get_rank() == 0:
            with Path(sys.argv[1], "results").open("a") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    launch(_on_each_rank)
