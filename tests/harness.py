"""Real ranks for tests. They fork from a server that has done the slow imports once."""

import importlib
import json
import multiprocessing
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from utils import environment

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "distributed" / "fsdp"
SCRIPTS = {"t5": "T5_training", "bert": "BERT_training", "gpt2": "GPT2_training"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def device_for(ranks):
    """Tests use GPUs whenever there are enough for their ranks."""
    return "cuda" if torch.cuda.device_count() >= ranks else "cpu"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_main(rank, size, port, folder, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_PORT=str(port))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    result = folder / f"{rank}.result"
    environment.launch(lambda: result.write_bytes(pickle.dumps(function(*arguments))))


@dataclass
class Outcome:
    codes: list
    logs: list
    results: list

    @property
    def output(self):
        return "".join(self.logs)

    def ok(self):
        assert set(self.codes) == {0}, self.output
        return self

    def refused(self, *words):
        """One message that holds `words`, and a failure on every rank."""
        assert set(self.codes) == {1}, self.output
        assert "Traceback" not in self.output, self.output
        assert len(re.findall("^error: ", self.output, re.MULTILINE)) == 1, self.output
        for word in words:
            assert word in self.output.partition("error: ")[2], self.output


class Ranks:
    def __init__(self, size, function, *arguments):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder, port = Path(self._scratch.name), free_port()
        self.processes = [
            _context.Process(
                target=_rank_main, args=(rank, size, port, self._folder, function, arguments)
            )
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def kill(self):
        for process in self.processes:
            process.kill()

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in self.processes]
        finally:
            self.kill()
        with self._scratch:
            paths = [self._folder / str(rank) for rank in range(len(codes))]
            logs = [p.read_text() for p in (p.with_suffix(".log") for p in paths) if p.exists()]
            results = [path.with_suffix(".result") for path in paths]
            results = [pickle.loads(p.read_bytes()) if p.exists() else None for p in results]
        assert None not in codes, f"a rank hung:\n{''.join(logs)}"
        return Outcome(codes, logs, results)


def on_ranks(size, function, *arguments):
    """Each rank's result of `function`."""
    return Ranks(size, function, *arguments).wait().ok().results


def run_script(family, argv, probe=None):
    """`probe(script)` may instrument the script; what it returns, filled by the run, comes back."""
    script = importlib.import_module(SCRIPTS.get(family, family))
    found = probe(script) if probe else None
    script.main(argv)
    return found


def read_log(folder, event="train"):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def losses(folder):
    return [entry["loss"] for entry in read_log(folder)]


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the awaited event never came"
        time.sleep(0.002)


def command(*words, **options):
    """Run a command as a user would, without the tests' import path."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    words = [sys.executable if word == "python" else str(word) for word in words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(words, env=env | options.pop("env", {}), **pipes, **options)


def succeeds(process):
    try:
        output = process.communicate(timeout=360)[0]
    finally:
        process.terminate()
    assert process.returncode == 0, output
    return output


TORCHRUN = ["python", "-m", "torch.distributed.run"]
