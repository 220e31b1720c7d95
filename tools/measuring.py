"""The cases of gpu_report.py. Each runs on every rank, on a model built from a config."""

import gc
import importlib
import json
import random
import string
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import utils.run
from utils.run.bookkeeping import Bookkeeper

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode  # The one way to see each operation.

from launcher import SCRIPTS
from make_tiny_model import make_tiny_model
from utils.data import IGNORE, Batch
from utils.mixed_precision import choose_precision
from utils.planner import advice
from utils.ranks import gather, local_rank, make_mesh

_AUTO = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    "bert": transformers.AutoModelForMaskedLM,
    "gpt2": transformers.AutoModelForCausalLM,
}
_WARM_UP, _STEPS = 3, 9
_Config = dict[str, Any] | None
_Result = dict[str, Any]


def _device() -> torch.device:
    """Also lets go of what the case before has left."""
    gc.collect()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.backends.cuda.enable_cudnn_sdp(True)
    return torch.device("cuda", local_rank())


def _folder(scratch: str, family: str, settings: _Config, shape: list[int], dropout: float) -> Path:
    """A config with the tiny tokenizer, whose tokens are letters, and data that fills `shape`."""
    folder = Path(gather(tempfile.mkdtemp(dir=scratch))[0])
    if dist.get_rank() == 0:
        make_tiny_model(family, folder, dropout)
        if settings is not None:
            tiny = transformers.AutoConfig.from_pretrained(folder).to_dict()
            same = {k: x for k, x in tiny.items() if "drop" in k or k.endswith("token_id")}
            transformers.AutoConfig.for_model(family, **same | settings).save_pretrained(folder)
        letters = random.Random(0).choices(string.ascii_lowercase * 2 + " " * 9, k=2 * shape[1])
        row = json.dumps(dict.fromkeys(["text", "summary"], "".join(letters)))
        (folder / "data.jsonl").write_text(f"{row}\n" * shape[0] * dist.get_world_size() * _STEPS)
    gather(None)
    return folder


def _train(family: str, folder: Path, shape: list[int], flags: str) -> list[_Result]:
    """The script as it is, but for the last save. Returns the log."""
    data, out = str(folder / "data.jsonl"), Path(gather(tempfile.mkdtemp(dir=folder))[0])
    argv = [
        "--model",
        str(folder),
        "--train-data",
        data,
        "--val-data",
        data,
        "--output-dir",
        str(out),
    ]
    flags += f" --batch-size {shape[0]} --max-length {shape[1]} --no-run_validation"
    flags += f" --max-target-length {shape[2]} --rouge-examples 0" * (family == "t5")
    with patch.object(Bookkeeper, "save_and_export"):
        _script(family).main(argv + flags.split())
    gather(None)
    return [json.loads(line) for path in out.glob("metrics.jsonl") for line in path.open()]


def _script(family: str) -> Any:
    return importlib.import_module(SCRIPTS[family].removesuffix(".py"))


def parity(scratch: str, family: str, settings: _Config, shape: list[int]) -> _Result:
    """Our sharded bf16 steps against the stock model in fp32, on the same batches."""
    device, folder = _device(), _folder(scratch, family, settings, shape, 0.0)
    torch.manual_seed(0)
    plain = _AUTO[family].from_config(transformers.AutoConfig.from_pretrained(folder))
    plain.save_pretrained(folder)  # Only rank 0 writes.
    gather(None)
    script = _script(family)
    with patch.object(script, "summed_loss", wraps=script.summed_loss) as calls:
        flags = "--precision bf16 --max-steps 3 --lr 1e-4 --lr-schedule constant --weight-decay 0"
        log = _train(family, folder, shape, flags)
    optimizer = torch.optim.AdamW(plain.to(device).parameters(), lr=1e-4, weight_decay=0)
    loss_gap = norm_gap = 0.0
    for entry, call in zip(log, calls.call_args_list, strict=True):
        batches = gather(_stock_inputs(call.args[1]))
        total = sum(_stock_total(plain, batch, device) for batch in batches)
        loss: Any = total / sum((batch["labels"] != IGNORE).sum().item() for batch in batches)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        loss_gap = max(loss_gap, abs(entry["loss"] / loss.item() - 1))
        norm_gap = max(norm_gap, abs(entry["grad_norm"] / norm - 1))
    notes = f"loss within {loss_gap:.2%}, gradient norm within {norm_gap:.1%}"
    return {"passed": loss_gap < 0.005 and norm_gap < 0.1, "notes": notes}


def _stock_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    names = "input_ids", "attention_mask", "decoder_input_ids"
    inputs = {name: x.cpu() for name in names if (x := getattr(batch, name)) is not None}
    labels = torch.full_like(inputs.get("decoder_input_ids", inputs["input_ids"]), IGNORE)
    return inputs | {"labels": labels.flatten().put(batch.positions.cpu(), batch.targets.cpu())}


def _stock_total(model: Any, batch: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    inputs = {name: tensor.to(device) for name, tensor in batch.items()}
    labels = inputs.pop("labels")
    return F.cross_entropy(model(**inputs).logits.flatten(0, 1), labels, reduction="sum")


def our_speed(scratch: str, family: str, settings: _Config, shape: list[int]) -> _Result:
    device, folder = _device(), _folder(scratch, family, settings, shape, 0.1)
    log = _train(family, folder, shape, f"--from-scratch --max-steps {_STEPS}")[_WARM_UP:]
    result = {key: median(x.get(key, 0) for x in log) for key in ("tokens_per_second", "mfu")}
    return result | {"peak": log[-1]["peak_memory_bytes"] * (device.type == "cuda")}


def stock_speed(scratch: str, family: str, settings: _Config, shape: list[int]) -> _Result:
    """The stock model and loss under the same FSDP and optimizer, with its batch ready made."""
    device, folder = _device(), _folder(scratch, family, settings, shape, 0.1)
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    with device:
        model = _AUTO[family].from_config(config).train()
        ids = torch.randint(5, 90, shape[:2])
        labels = torch.randint(5, 90, (shape[0], shape[2])) if family == "t5" else ids
    blocks = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    mesh = make_mesh(device, dist.get_world_size())
    for unit in [*blocks, model]:
        fully_shard(unit, mesh=mesh, mp_policy=choose_precision("auto", "fp32", device).policy())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    seconds = []
    for _ in range(_STEPS):
        started = time.perf_counter()
        (loss := model(input_ids=ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - started)
    tokens = (ids.numel() + labels.numel() * (family == "t5")) * dist.get_world_size()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
    return {"tokens_per_second": tokens / median(seconds[_WARM_UP:]), "peak": peak}


class _LiveBytes(TorchDispatchMode):
    """The most bytes that tensors hold at once. FSDP resizes storages, so each look asks anew."""

    def __init__(self) -> None:
        super().__init__()
        self.most = 0
        self._storages: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def begin(self, step: int) -> None:
        """At the second step, which has the optimizer's state from the start."""
        if step == 2:
            gc.collect()
            for x in gc.get_objects():
                if issubclass(type(x), torch.Tensor):
                    self._note(x._local_tensor if isinstance(x, DTensor) else x)
            self.__enter__()

    def _note(self, tensor: Any) -> None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            self._storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if not func.is_view:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                self._note(tensor)
            self.most = max(self.most, sum(x.nbytes() for x in self._storages.values()))
        return result


def planned_peak(
    scratch: str,
    family: str,
    settings: _Config,
    shape: list[int],
    flags: str = "",
    dropout: float = 0.1,
) -> _Result:
    """The planner's figure, against the peak of the second step."""
    device, folder = _device(), _folder(scratch, family, settings, shape, dropout)
    if "--lora-rank" in flags:
        config = transformers.AutoConfig.from_pretrained(folder)
        _AUTO[family].from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        gather(None)
    else:
        flags += " --from-scratch"
    with patch.object(advice, "peak", wraps=advice.peak) as calls:
        _train(family, folder, shape, f"{flags} --dry-run")
    planned = advice.peak(*calls.call_args.args).total()
    del calls
    live = _LiveBytes()
    seed_dropout = utils.run.seed_dropout

    def begin_step(seed: int, step: int) -> None:
        if device.type == "cpu":
            live.begin(step)
        seed_dropout(seed, step)

    with patch.object(utils.run, "seed_dropout", begin_step):
        log = _train(family, folder, shape, f"{flags} --max-steps 2")
    if device.type == "cpu":
        live.__exit__(None, None, None)
    measured = gather(live.most)[0] or log[-1]["peak_memory_bytes"]
    notes = f"planned {planned / 2**20:,.1f} MiB, {planned / measured - 1:+.1%} from the measured"
    return {
        "passed": abs(planned / measured - 1) <= 0.1,
        "peak": measured,
        "planned": planned,
        "notes": notes,
    }
