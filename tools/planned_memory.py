"""Print the planner's peak beside the measured one, for unlike settings, as a Markdown table."""

import sys
import tempfile
from typing import Any

from cases import Case, run_cases

_GPT2 = {"n_embd": 256, "n_layer": 6, "n_head": 4, "vocab_size": 8001}
_BERT = {
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
}
_T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 3, "num_heads": 4, "vocab_size": 8001}
_CONFIGS = {"gpt2": _GPT2, "bert": _BERT | {"vocab_size": 8001}, "t5": _T5}
# Ranks, script, a rank's rows and lengths, flags, dropout.
SETTINGS: list[tuple[int, str, list[int], str, float]] = [
    (1, "gpt2", [4, 256, 0], "", 0.1),
    (1, "bert", [1, 32, 0], "", 0.0),
    (1, "t5", [4, 128, 32], "--activation-checkpointing 2", 0.1),
    (2, "gpt2", [1, 32, 0], "", 0.1),
    (2, "gpt2", [8, 256, 0], "--activation-checkpointing", 0.0),
    (2, "gpt2", [2, 64, 0], "--sharding grad-op --global-batch-size 8", 0.1),
    (2, "gpt2", [2, 128, 0], "--lora-rank 8", 0.1),
    (2, "gpt2", [1, 32, 0], "--fsdp-version 1", 0.1),
    (2, "bert", [4, 128, 0], "--sharding none", 0.1),
    (2, "bert", [1, 32, 0], "--precision bf16", 0.1),
    (2, "bert", [2, 64, 0], "--wrap root", 0.0),
    (2, "t5", [4, 256, 64], "", 0.0),
    (2, "t5", [2, 64, 16], "--freeze encoder", 0.1),
    (3, "t5", [1, 32, 16], "--max-inflight-gathers 4", 0.1),
    (3, "bert", [2, 128, 0], "--fsdp-version 1 --sharding grad-op --activation-checkpointing", 0.1),
    (4, "gpt2", [1, 32, 0], "--activation-checkpointing", 0.1),
    (4, "bert", [2, 64, 0], "--sharding hybrid --shard-size 2", 0.1),
    (4, "t5", [1, 64, 16], "--wrap size --min-params 200000 --global-batch-size 8", 0.1),
    (2, "gpt2", [1, 32, 0], "--lora-rank 8 --precision bf16", 0.1),
]


def main() -> None:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for ranks in (1, 2, 3, 4):
            cases: dict[str, Case] = {
                f"{ranks} | {script} | {' x '.join(map(str, filter(None, shape)))} | {dropout} | "
                + (f"`{flags}`" if flags else ""): (
                    "measuring:planned_peak",
                    [scratch, script, _CONFIGS[script], shape, flags, dropout],
                )
                for size, script, shape, flags, dropout in SETTINGS
                if size == ranks
            }
            results |= run_cases(cases, ranks)
    print("| Ranks | Script | Batch | Dropout | Flags | Planned MiB | Measured MiB | Error |")
    print("|---" * 8 + "|")
    for name, result in results.items():
        planned, measured = result["planned"] / 2**20, result["peak"] / 2**20
        print(f"| {name} | {planned:.1f} | {measured:.1f} | {planned / measured - 1:+.1%} |")
    sys.exit(len(results) < len(SETTINGS) or not all(x["passed"] for x in results.values()))


if __name__ == "__main__":
    main()
