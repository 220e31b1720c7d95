"""Train the pretrained models briefly on the built-in corpus, and show what they learned."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import launcher

_BRIEF = {
    "t5": "--max-length 256 --max-target-length 32",
    "bert": "--max-length 128",
    "gpt2": "--max-length 128",
}


def _summary(out: Path) -> str:
    path = out / "metrics.jsonl"
    log = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    steps = [entry for entry in log if entry["event"] == "train"]
    evaluations = [entry for entry in log if entry["event"] == "eval"]
    seconds = sum(entry["step_seconds"] for entry in steps)
    peak = max((entry.get("peak_memory_bytes", 0) for entry in steps), default=0)
    cells = [
        f"{evaluations[0]['loss']:.3f}" if evaluations and evaluations[0]["step"] == 0 else "-",
        f"{evaluations[-1]['loss']:.3f}" if evaluations and steps else "-",
        f"{sum(entry['tokens'] for entry in steps) / seconds:,.0f}" if steps else "-",
        f"{peak / 2**30:.1f} GiB" if peak else "-",
    ]
    return "".join(f"{cell:>13}" for cell in cells)


def main() -> None:
    words = sys.argv[1:]
    examples = [words.pop(0)] if words and not words[0].startswith("-") else list(_BRIEF)
    if examples[0] not in _BRIEF:
        sys.exit(f"error: nothing is named {examples[0]}. See --help.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path)
    args, flags = parser.parse_known_args(words)
    given = {flag.partition("=")[0] for flag in flags}
    defaults = []
    if not given & {"--epochs", "--max-steps"}:
        defaults += ["--max-steps", "12"]
    if "--no-run_validation" not in given:
        defaults.append("--eval-first")
    folder = args.output_dir or Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")

    rows = {}
    for example in examples:
        out = folder if len(examples) == 1 else folder / example
        print(f"\n=== {example} ===", flush=True)
        words = [example, *_BRIEF[example].split(), *defaults, "--output-dir", str(out), *flags]
        failed = subprocess.run([sys.executable, launcher.__file__, *words]).returncode
        # A checkpoint is three times the model, and of use only to a run that will go on.
        if not (failed or args.output_dir or given & {"--save-every", "--checkpoint-format"}):
            shutil.rmtree(out / "checkpoints", ignore_errors=True)
        rows[example] = None if failed else _summary(out)
    if any(rows.values()) and folder.exists():
        print(f"\nThe trained models and their logs are in {folder}")
    print(
        f"\n{'example':8}{'loss before':>13}{'loss after':>13}{'tokens/s':>13}{'peak memory':>13}"
    )
    for example, row in rows.items():
        print(f"{example:8}{row or 'FAILED':>13}")
    sys.exit(None in rows.values())


if __name__ == "__main__":
    main()
