"""Check and time the scripts on this machine's GPUs, offline, and write one Markdown table."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import smoke
from cases import Case, run_cases

_LIMIT = 440  # Seconds for all cases, which leaves time to end within 8 minutes.
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
_WORKS: dict[str, Any] = {  # The script, the config, and a rank's rows, length and target length.
    "gpt2": ("gpt2", {}, [16, 1024, 0]),
    "gpt2-large": ("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20}, [8, 1024, 0]),
    "bert-base": ("bert", {}, [64, 512, 0]),
    "t5-base": ("t5", _T5, [16, 512, 128]),
}
_TWO_LAYERS = {"gpt2": {"n_layer": 2}, "bert": {"num_hidden_layers": 2}, "t5": {"num_layers": 2}}
_COLUMNS = "Check", "Result", "Tokens/s", "MFU", "Peak GiB", "Against stock", "Notes"


def _cases(scratch: str, tiny: bool) -> dict[str, Case]:
    """A config of None stands for the tiny model's."""
    cases: dict[str, Case] = {}
    for family, config in _TWO_LAYERS.items():
        work: Any = [family, None, [2, 24, 8]] if tiny else [family, config, [2, 128, 32]]
        cases[f"{family}: bf16 against plain fp32"] = "measuring:parity", [scratch, *work]
    for name, (family, config, shape) in _WORKS.items():
        work = [family, None, [2, 24, 8]] if tiny else [family, config, shape]
        label = f"{name}, {' x '.join(str(size) for size in work[2][: 2 + (family == 't5')])}"
        cases[f"{label}: stock"] = "measuring:stock_speed", [scratch, *work]
        cases[f"{label}: ours"] = "measuring:our_speed", [scratch, *work]
        cases[f"{label}: memory plan"] = "measuring:planned_peak", [scratch, *work]
    return cases


def _cells(name: str, results: dict[str, Any]) -> list[str]:
    result = results.get(name, {"passed": False})
    stock = results.get(name.replace(": ours", ": stock")) if name.endswith(": ours") else None
    speed = result.get("tokens_per_second")
    return [
        name,
        "pass" if result.get("passed", True) else "FAIL",
        f"{speed:,.0f}" if speed else "",
        f"{result['mfu']:.0%}" if result.get("mfu") else "",
        f"{result['peak'] / 2**30:.1f}" if result.get("peak") else "",
        f"{speed / stock['tokens_per_second']:.2f}x" if speed and stock else "",
        result.get("notes", ""),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: tiny sizes")
    parser.add_argument("--ranks", type=int, help="(all GPUs, or 2 on a CPU)")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    args, started = parser.parse_args(), time.monotonic()
    if tiny := args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.exit(1, "error: PyTorch sees no GPU. Check the driver, or pass --device cpu.\n")
    ranks = args.ranks or (2 if tiny else torch.cuda.device_count())

    with tempfile.TemporaryDirectory() as scratch:
        cases = _cases(scratch, tiny)
        results = run_cases(cases, ranks, _LIMIT)
    rows = [_cells(name, results) for name in cases]
    extras = {"bf16": "--precision bf16"} if tiny else smoke.gpu_cases()
    table = smoke.run_smoke(extras, ranks, _LIMIT - (time.monotonic() - started))
    late = "; time ran out" * (time.monotonic() - started > _LIMIT)
    for check in table["t5"]:
        failed = ", ".join(name for name, checks in table.items() if not checks[check])
        result = {"passed": not failed, "notes": failed and failed + late}
        rows.append(_cells(f"smoke: {check}", {f"smoke: {check}": result}))

    card = "CPU, tiny sizes" if tiny else torch.cuda.get_device_name()
    title = f"{ranks} x {card}, torch {torch.__version__}, transformers {transformers.__version__}"
    title += f", {time.monotonic() - started:.0f} s." + " One rank shards nothing." * (ranks == 1)
    lines = [f"| {' | '.join(row)} |" for row in [_COLUMNS, ["---"] * len(_COLUMNS), *rows]]
    print(report := "\n".join([title, "", *lines]))
    args.output.write_text(report + "\n")
    parser.exit(any(row[1] == "FAIL" for row in rows), f"Written to {args.output}\n")


if __name__ == "__main__":
    main()
