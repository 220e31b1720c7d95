"""All that knows of earlier releases. It turns their records into today's.

Up to version 2.0, a run recorded its flags, but not the files, columns and rows that it chose. So
its first resume chooses them once more, by the rules of its release, and then records them. To
change one of today's rules, move the old one here.
"""

import json
import os
import re
from datetime import date
from pathlib import Path
from typing import Any

from safetensors import safe_open

from utils.checkpoint import FULL_FILE, SafeReader
from utils.errors import UserError

from .data import columns, files
from .data.held_out import with_rows_held_out
from .data.reading import Row
from .data.rows import Form
from .data.sources import Choice, DataFile, Selection, Sources
from .ranks import say
from .run.checkpoints import Manifest
from .run.record import Record

_TOKENS = "--train-data (as tokenized)"
_CHATS_OF_1_2 = "chats, as version 1.2 read them"
_DEFAULTS_OF_1_2 = {"allow_lossy_data": True, "export_dtype": "fp32", "language": "own"}
_SPLIT_WORDS_OF_1_2 = "train|training|validation|valid|val|dev|eval|evaluation|test|testing"


# What they wrote.


def record_of(saved: dict[str, Any]) -> Record:
    """`saved` is a run.json, or a checkpoint's manifest."""
    if saved.get("earlier_rules") is False:  # Version 2.0 began the run.
        return Record(saved["flags"], recall=_choose_as_2_0)
    flags = saved.get("flags") or _flags_in_identity(saved["run"])
    lacking = {name: value for name, value in _DEFAULTS_OF_1_2.items() if flags.get(name) is None}
    return Record(flags | lacking, recall=_choose_as_1_2)


def _flags_in_identity(identity: Manifest) -> dict[str, Any]:
    """Up to version 1.1, a checkpoint had no copy of the flags."""
    say(
        "warning: the run's run.json is not there. Each flag that is not given has its default, "
        "--lr too. Give all of the run's flags."
    )
    return {
        "global_batch_size": identity["--global-batch-size"],
        "max_length": identity["--max-length"],
    }


def with_losses(manifest: Manifest) -> Manifest:
    """Up to version 1.2, a checkpoint had one loss, whatever the validation data."""
    losses = {}
    if manifest.get("validation_loss") is not None:
        digest = manifest["run"].get("validation", {}).get("digest", "")
        losses[digest] = manifest["validation_loss"]
    return manifest | {"losses": losses}


def identity_of(folder: Path, saved: Manifest, now: Manifest) -> Manifest:
    """What `saved` lacks, or had in other terms, is taken from a run's identity `now`."""
    saved = dict(saved)
    if saved.get("LoRA") and now["LoRA"]:  # Up to version 1.2, it had a sample of each weight.
        saved["LoRA"] = {"all their values": now["LoRA"]["all their values"]} | saved["LoRA"]
    if now.get(_TOKENS, saved[_TOKENS]) != saved[_TOKENS] and _is_same_data(folder, saved, now):
        say(
            f"warning: version 1.1 or earlier wrote {folder}, and made other targets of the "
            "training data. The run goes on with the corrected targets, so its loss may jump."
        )
        if saved["--max-length"] == now["--max-length"]:
            saved[_TOKENS] = now[_TOKENS]
    return saved


def _is_same_data(folder: Path, saved: Manifest, now: Manifest) -> bool:
    """Versions up to 1.1 made other tokens of some data. Its name and size must be the same."""
    if "train" in saved:  # Which they did not write.
        return False
    name = saved.get("validation", {}).get("name", "")
    name = name if name.startswith("held out of ") else None
    if (folder.parent.parent / "run.json").is_file():
        name = json.loads((folder.parent.parent / "run.json").read_text())["flags"]["train_data"]
    is_text = now["train"]["kind"] in ("text", "pairs")
    size_then = int(saved[_TOKENS].split()[0])
    size_now = int(now[_TOKENS].split()[0]) if is_text else now["train"]["rows"]
    same_name = Path(name).name == Path(now["train"]["name"]).name if name else not is_text
    return same_name and abs(size_then - size_now) <= 1 + size_now / 10


def unused_tensors(folder: Path) -> set[str]:
    """Up to version 1.1, layers that never run got adapters too. Those never had a gradient."""
    if (folder / FULL_FILE).exists():
        names = safe_open(folder / FULL_FILE, "pt").keys()
    else:
        names = SafeReader(folder).tensors
    trained = {name.rpartition(".")[0] for name in names if name.startswith("optimizer.")}
    adapters = [name for name in names if name.startswith("model.") and ".lora_" in name]
    return {name for name in adapters if name.replace("model", "optimizer", 1) not in trained}


# How they chose.


def _choose_as_2_0(sources: Sources) -> Choice:
    choice: Choice = {}
    for role in sources.roles:
        paths = files.Files([], split_of_rows=None)
        if sources.of(role)[0]:
            taken = [Path(file.path) for other in choice.values() for file in other.files]
            paths = files.choose_files(sources, role, taken)
        choice[role] = columns.select(paths, sources, role)
    if not sources.validation:
        choice["train"] = with_rows_held_out(choice["train"], sources)
    return choice


def _choose_as_1_2(sources: Sources) -> Choice:
    """No row was left out for its mark, examples were held out evenly, and steps were sorted."""
    choice: Choice = {}
    for role in sources.roles:
        samples = [columns.sample_of(path, sources) for path in _files_of_1_2(sources, role)]
        fitting = [sample for sample in samples if sample.fits]
        kind = "pairs" if len(sources.columns) == 2 else "text"
        if fitting:
            kind = fitting[0].fits[0].kind
        elif samples:
            raise UserError(f"{sources.name_of(role)} lacks the run's columns. Check the path.")
        chosen = [columns.data_file(sample, sample.fits[0]) for sample in fitting]
        choice[role] = Selection(
            asked=sources.asked(role),
            kind=_CHATS_OF_1_2 if kind == "chats" else kind,
            files=list(map(_without_packing, chosen)) if kind == "ids" else chosen,
            left_out=[],
            held_out=[] if sources.validation else "spaced",
            by_length=True,
            notes=[],
        )
    return choice


def _without_packing(file: DataFile) -> DataFile:
    kept = [name for name in file.columns if name not in ("position_ids", "seq_lengths")]
    return file._replace(columns=kept)


def _files_of_1_2(sources: Sources, role: str) -> list[Path]:
    paths, split = sources.of(role)
    chosen = []
    for path in filter(files.names_its_own_splits, paths):
        chosen += files.files_by_datasets(path, sources.config, split, role)
    local = [path for path in paths if not files.names_its_own_splits(path)]
    if not local:
        return chosen
    found = files.data_among(files.list_files(local), local)
    marks = _marks_of_1_2(found)
    splits = set(marks.values())
    is_ambiguous = None in splits or len(splits) == 1
    if split == "all" or splits == {None} or (is_ambiguous and split is None) or len(found) == 1:
        return chosen + found
    wanted = files.split_named(split or role)
    return chosen + [file for file in found if marks[file] == wanted]


def _marks_of_1_2(found: list[Path]) -> dict[Path, str | None]:
    """Each file's split, by the innermost part of its path that names just one."""
    base = Path(os.path.commonpath([file.parent for file in found]))
    marks: dict[Path, str | None] = dict.fromkeys(found)
    for file in found:
        for part in file.relative_to(base).parts:
            words = re.findall(
                f"(?<![a-z])({_SPLIT_WORDS_OF_1_2}|heldout|holdout)(?![a-z])", part.lower()
            )
            named = set(map(files.split_named, words))
            if len(named) == 1:
                marks[file] = named.pop()
    return marks


# How they read chats.


def form_of(kind: str) -> Form:
    if kind != _CHATS_OF_1_2:
        raise UserError(f"the run's record has data of the unknown kind {kind!r}. Mend run.json.")
    from .chats.form import make_form  # Only a run on chats needs that folder.

    return make_form(_read_chat_as_1_2, _tokenize_chat_as_1_2)


def _read_chat_as_1_2(row: Row, names: list[str]) -> Any:
    """A text was never taken for the JSON of messages, and tools were passed on as they were."""
    from .chats import messages

    if names == ["prompt", "completion"]:
        prompt, completion = (row.get(name) for name in names)
        turns = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion or ""},
        ]
        if isinstance(prompt, str) and isinstance(completion, str | None):
            answers = [1] if (completion or "").strip() else []
            return messages.Chat(turns, answers, settings={}, uses_template=False)
        for name, turn in zip(names, turns, strict=True):
            if isinstance(row.get(name), str):
                row = row | {name: [turn]}
    chat = messages.read_chat(row, names)
    if tools := messages.tools_of(row):
        chat.settings["tools"] = tools
    return chat


def _tokenize_chat_as_1_2(tokenizer: Any, chat: Any, limit: int, today: date | None) -> Any:
    """A chat ended with its first example that was too long."""
    from .chats.templates import tokenize_row

    found = tokenize_row(tokenizer, chat, limit, today)
    for number, example in enumerate(found.examples, start=1):
        if len(example.input_ids) > limit:
            del found.examples[number:]
            break
    return found
