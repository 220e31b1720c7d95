"""Users' files, as they really come."""

import csv
import gzip
import io
import json
import os
import random
import re
import resource
import shutil
from functools import partial
from pathlib import Path

import datasets
import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers

import GPT2_training
from harness import ROOT, Ranks, before, losses, on_ranks, read_log
from reference import watch
from utils import data
from utils.data import corpus, formats, records
from utils.data.files import find_files
from utils.errors import UserError

PAIRS = [
    ("Café, “quoted”; and\na new line", 'He said "hi"'),
    ("None", "N/A"),
    ("1.50", "2024-01-02"),
]
ROWS = [{"text": text, "summary": summary} for text, summary in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("text", "summary"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def read(source, wanted=(None, None), config=None, split=None, notes=None):
    note = ([] if notes is None else notes).append
    files = find_files(str(source), config, split, "train", note)
    return [document[:2] for document in records.read_documents(files, wanted, note)]


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("my [data] *.CSV", table(quoting=csv.QUOTE_ALL)),
        ("a.csv", table(delimiter=";")),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.tsv", table(delimiter="\t")),
        ("a.txt", table(delimiter="\t").encode("utf-16")),
        ("a.csv", table().encode("utf-8-sig")),
        ("a.csv", table().encode("utf-16-be")),
        ("a.csv", table().encode("cp1252")),
        ("a.csv", table().replace("\n", "\r\n")),
        ("a.csv", "Our data, 2026\n\n" + table() + "\n,\n"),
        ("a.csv", table(header=(" Article", "HIGHLIGHTS "))),
        ("a.csv.gz", gzip.compress(table().encode())),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.json", JSONL.replace('"1.50"', "1.50")),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-16")),
        ("a.jsonl", JSONL.replace('"text"', '"Dialogue"')),
        ("a.jsonl", JSONL.replace('"He said \\"hi\\""', '["He said", "\\"hi\\""]')),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_file_reads_as_the_clean_one(tmp_path, name, content):
    assert read(saved(tmp_path, name, content)) == PAIRS


def test_typed_formats_and_folders(tmp_path):
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    pa.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "b.arrow")
    saved(tmp_path, "c.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes()))
    saved(tmp_path, "README.md", "About")
    assert read(tmp_path) == PAIRS * 3
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.take(1)).save_to_disk(tmp_path / "disk")
    assert read(tmp_path / "disk") == read(tmp_path / "disk" / "train") == PAIRS
    assert read(tmp_path / "disk", split="test") == PAIRS[:1]


def test_a_folder_s_splits_are_not_pooled(tmp_path):
    saved(tmp_path, "train.jsonl", JSONL)
    saved(tmp_path, "test.csv", table(PAIRS[:1]))
    assert read(tmp_path) == PAIRS
    assert read(tmp_path, split="test") == PAIRS[:1]
    with pytest.raises(UserError, match="no split 'validation'"):
        read(tmp_path, split="dev")


def test_an_arrow_file_that_nlp_wrote(tmp_path):
    # nlp 0.4.0 subclasses a pyarrow class that is gone, for tensor columns that text does not use.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pa, "PyExtensionType", pa.ExtensionType, raising=False)
        from nlp.arrow_writer import ArrowWriter

    writer = ArrowWriter(path=str(tmp_path / "wikihow-train.arrow"))
    for row in ROWS:
        writer.write(row)
    writer.finalize()
    assert read(tmp_path / "wikihow-train.arrow") == PAIRS


def test_a_hub_layout_with_config_and_splits(lab, tmp_path):
    card = "---\nconfigs:\n"
    for config, count in [("small", 4), ("large", 8)]:
        card += f"- config_name: {config}\n  data_files:\n"
        for split, rows in [("fit", lab.train_rows[:count]), ("check", lab.train_rows[:3])]:
            pa.parquet.write_table(
                pa.Table.from_pylist(rows), tmp_path / f"{config}-{split}.parquet"
            )
            card += f"  - split: {split}\n    path: {config}-{split}.parquet\n"
    saved(tmp_path, "README.md", card + "---\n")
    flags = f"--train-data {tmp_path} --val-data {tmp_path} --dataset-config large --max-steps 1"
    run = lab.train("t5", f"{flags} --train-split fit --val-split check")
    assert "8 training and 3 validation" in run.output
    lab.attempt("t5", flags).refused("['check', 'fit']", "--val-split")


def test_skips_and_guesses_are_said_aloud(tmp_path):
    notes, content = [], table([*PAIRS, ("", "x"), ("x", " ")]).encode("cp1252")
    assert read(saved(tmp_path, "a.csv", content), notes=notes) == PAIRS
    assert "1 of 1 file" in notes[0] and "Windows-1252" in notes[1] and "--encoding" in notes[1]
    assert "skipped 2 row(s)" in notes[2] and "a.csv: 5 row(s)" in notes[3]
    assert "took 3 of 5 row(s)" in notes[4]


def test_a_tsv_whose_quotes_are_text(tmp_path):
    path = saved(tmp_path, "a.tsv", 'text\tsummary\n"Hi," I said\ta\n')
    assert read(path) == [('"Hi," I said', "a")]


def test_wikihow_is_cleaned_as_published(tmp_path):
    text = " Stir the pot.\n\n, Then wait until it boils over. "
    rows = [
        ("\nStir.,\nWait.", "Soup", text),
        ("A headline this long", "Soup", "for so little text"),
    ]
    path = saved(tmp_path, "wikihowAll.csv", table(rows, ("headline", "title", "text")))
    assert read(path) == [("Stir the pot.\n\n Then wait until it boils over.", "Stir.\nWait.")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "<!DOCTYPE html><p>text,summary", "line 1: this is an HTML page"),
        ("a.csv", "body,gist\na,b\n", r"\['body', 'gist'\].*--text-column"),
        ("a.csv", "text,summary\na,b\nc,d,e\n", "line 3: 3 cell"),
        ("a.csv", "text,summary\na,b\nc\nd,e\n", "line 3: 1 cell"),
        ("a.csv", 'text,summary\n"a\nb",c\n"d,e\nf,g\n', "line 4: .*quote"),
        ("a.csv", "text,Text,summary\na,b,c\n", "line 2: 2 columns are named"),
        ("a.csv", "text,summary\né,b\n".encode() + b"\xe9,c\n", "line 3: the encoding"),
        ("a.csv", b"PK\x03\x04\x00\x00\x01\x02\x03\x04", "binary"),
        ("a.csv.gz", gzip.compress(table().encode())[:-9], "Is it whole"),
        ("a.jsonl", JSONL + '{"text": "a"\n' + JSONL, "line 4: not valid JSON"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.jsonl", JSONL + '{"text": {"a": 1}}', "line 4: 'text' is not text"),
        ("a.jsonl", JSONL + '{"text": "\\ud83d"}', "line 4: .*half"),
        ("a.jsonl", '{"text": ' + "[" * 40 + "]" * 40 + "}", "nested"),
        ("a.jsonl", '{"text": ' + "[" * 10**6, "nested"),
        ("a.jsonl", '{"text": "' + "a" * 2**25, "over the limit"),
        ("a.csv", "text,summary\n" + "a" * 2**25, "over the limit"),
        ("a.json", '{"text": ["a", "b"], "summary": ["c", "d"]}', "one object of lists"),
        ("a.jsonl", '{"text": [101, 2023], "summary": "a"}', "not text.*input_ids"),
        ("a.tsv", 'text\tsummary\n"Go\ta\nlate\tb\n12"\tc\n', "line 2: a quote joins"),
        ("a.csv", "text,summary,\nHello, world,greeting\n", "line 2: 3 cell"),
        ("a.parquet", "text,summary", "Is it whole"),
        ("a.xlsx", "PK", "no known type"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_what_is_broken_is_named(tmp_path, name, content, words):
    with pytest.raises(UserError, match=f"{name}.*{words}"):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_come_back_unchanged(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(formats, "_BLOCK", chance.choice([32, 2**16]))
    pieces = [*",;\t|\"'\n\\ []{}", "é", "漢", "😀", "\u2028", "null", "1.0", "word", "x" * 2000]

    def cell():
        return "".join(chance.choices(pieces, k=chance.choice([1, 9, 2000]))) + "a"

    pairs = [(cell(), cell()) for _ in range(chance.randint(1, 9))]
    rows = [
        {"id": [n], "summary": summary, "text": text} for n, (text, summary) in enumerate(pairs)
    ]
    name, text = chance.choice(
        [
            ("a.csv", table(pairs, delimiter=chance.choice(",;\t|"))),
            ("a.json", json.dumps(rows, indent=chance.choice([None, 1]))),
            ("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)),
        ]
    )
    text = text.replace("\n", chance.choice(["\n", "\r\n", "\r"]))
    content = text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert read(saved(tmp_path, name, chance.choice([bytes, gzip.compress])(content))) == pairs


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_long_text_is_one_continuous_document(lab, tmp_path, name):
    text = "".join(random.Random(0).choices(["word", " ", "\n", "é", "  ", "."], k=150_000))
    path = saved(tmp_path, "a.txt", text.replace("\n", "\r\n"))
    documents = list(records.read_documents([path], (None,), print))
    assert len(documents) > 2
    assert all(piece.text[0].isspace() for piece in documents[1:])
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.folder / name)
    blocks = list(data.pack(documents, tokenizer, 500, end=1))
    assert {len(block) for block in blocks[:-1]} == {500}
    assert [x for block in blocks for x in block] == [
        *tokenizer(text, add_special_tokens=False).input_ids,
        1,
    ]


def test_the_built_in_corpus():
    assert len(list(corpus.summaries())) > 1000
    assert sum(len(document.text) for document in corpus.prose()) > 300_000


def _count_reads(_):
    reads = []
    before(records, "read_documents", lambda *_, **__: reads.append(1))
    return reads


def test_data_is_tokenized_once_and_again_after_an_edit(lab):
    path = lab.write([*lab.train_rows, {"text": "aaaa", "summary": "b"}, {"text": "c"}])
    run = partial(
        lab.train,
        "t5",
        f"--train-data {path} --val-data {path} --max-steps 1",
        3,
        probe=_count_reads,
    )
    cold, warm = run(), run()
    assert (cold.results, warm.results) == ([[1], [], []], [[], [], []])
    assert "skipped 1 row(s)" in warm.output
    was = path.stat()
    path.write_text(path.read_text().replace("aaaa", "zzzz"))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert read_log(run().out, "eval") != read_log(warm.out, "eval")


def test_column_flags_and_the_held_out_share(lab):
    renamed = lab.write([{"Body": row["text"], "gist": row["summary"]} for row in lab.train_rows])
    run = lab.train("t5", f"--train-data {renamed} --text-column body --summary-column gist")
    assert "18 training and 1 validation" in run.output
    assert losses(run.out) == losses(lab.train("t5", f"--train-data {lab.train_data}").out)


def _names(source, split=None, role="train", notes=None):
    note = ([] if notes is None else notes).append
    return [path.name for path in find_files(str(source), None, split, role, note)]


def test_a_folder_of_books_is_never_a_quiet_subset(tmp_path):
    books = ["emma.txt", "license-plates.txt", "the_night_train.txt"]
    for name in books:
        saved(tmp_path, name, "Once")
    assert _names(tmp_path) == _names(tmp_path / "*") == books
    notes = []
    assert _names(tmp_path, "train", notes=notes) == books[2:]
    assert "took 1 of 3 file(s)" in notes[-1]


def test_what_is_not_data_is_listed_and_links_are_followed(tmp_path):
    saved(tmp_path, "elsewhere/b.jsonl", JSONL)
    for name in ["Makefile", "CHANGELOG.md", "NOTES.md", "SHA256SUMS", "prepare.py"]:
        saved(tmp_path, f"data/{name}", "all:")
    saved(tmp_path, "data/a.jsonl", JSONL)
    saved(tmp_path, "data/state.json", '{"shard": 3}')
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    notes = []
    assert [text for text, _ in read(tmp_path / "data", (None,), notes=notes)] == [
        x for x, _ in PAIRS * 2
    ]
    assert "CHANGELOG.md, Makefile, NOTES.md, SHA256SUMS, prepare.py" in notes[0]
    assert "state.json: skipped" in notes[-2]


def test_a_folder_of_only_test_files_gets_a_warning(tmp_path):
    saved(tmp_path, "test.jsonl", JSONL)
    assert read(tmp_path, notes=(notes := [])) == PAIRS
    assert notes[0].startswith("warning") and "test.jsonl" in notes[0]


def test_a_saved_data_set_is_what_datasets_says(tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    for name in ("again", "gap"):
        whole.save_to_disk(tmp_path / name, num_shards=3)
    whole.take(1).save_to_disk(tmp_path / "again")
    assert read(tmp_path / "again") == PAIRS[:1]
    (tmp_path / "gap/data-00001-of-00003.arrow").unlink()
    with pytest.raises(UserError, match="not a whole saved data set"):
        read(tmp_path / "gap")


def test_one_file_has_no_splits(lab):
    flags = f"--train-data {lab.train_data} --val-data {lab.train_data} --train-split train"
    for split in ("test", "validation"):
        lab.attempt("t5", f"{flags} --val-split {split}").refused("has no splits")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_shards_by_pattern(tmp_path, suffix):
    for name, text in [("a.jsonl", JSONL), ("b.csv", table())]:
        with fsspec.open(tmp_path / f"{name}.{suffix}", "wb", compression="infer") as file:
            file.write(text.encode())
    assert read(tmp_path / f"*.{suffix}") == PAIRS * 2
    os.truncate(tmp_path / f"a.jsonl.{suffix}", 30)
    with pytest.raises(UserError, match="Is it whole"):
        read(tmp_path / f"a.jsonl.{suffix}")


def test_only_local_paths_and_patterns_that_match(tmp_path):
    for source, words in [
        ("s3://bucket/a.csv", "not a URL"),
        (tmp_path / "*.csv", "no data files"),
    ]:
        with pytest.raises(UserError, match=words):
            read(source)


def test_forms_that_were_once_misread(tmp_path):
    assert read(saved(tmp_path, "part-00000", JSONL), (None,)) == [(x, "") for x, _ in PAIRS]
    header = ("text", "summary", "notes\n(optional)")
    assert read(saved(tmp_path, "a.csv", table([(*x, "") for x in PAIRS], header))) == PAIRS
    far = pa.array([2**60] * 3, pa.timestamp("ms"))
    pa.parquet.write_table(pa.Table.from_pylist(ROWS).append_column("when", far), tmp_path / "a.pq")
    assert read(tmp_path / "a.pq") == PAIRS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16-le"])
def test_an_accent_beyond_the_sample_and_a_sample_cut_in_a_letter(tmp_path, encoding):
    for text in ["plain words\n" * 30_000 + "café", "x" + "é" * 600_000]:
        path = saved(tmp_path, "a.txt", text.encode(encoding))
        assert "".join(formats.read_text(path, print)) == text


def test_the_encoding_flag(lab):
    (path := lab.new_path(".csv")).write_bytes(table([("Паром", "Да")] * 2).encode("cp1251"))
    flags = f"--train-data {path} --val-data {path} --eval-only --rouge-examples 1"
    assert "--encoding" in lab.train("t5", flags, ranks=1).output
    assert "reference:  Да" in lab.train("t5", f"{flags} --encoding cp1251", ranks=1).output
    lab.attempt("t5", "--encoding klingon").refused("knows no encoding")


def _read_under_a_cap(path):
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    read(path, (None,))


def test_a_small_file_that_expands_is_refused_before_it_does(tmp_path):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 150), ["a" * 15_000_000])
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 2**25}
    pa.parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", **options)
    Ranks(1, _read_under_a_cap, tmp_path / "a.parquet").wait().refused("the limit of 32 MiB")


def test_escapes_in_data_do_not_reach_the_terminal(lab):
    path = lab.write([{"text": "a", "summary": "\x1b[31mred\x07"}] * 2)
    run = lab.train("t5", f"--val-data {path} --eval-only --rouge-examples 1", ranks=1)
    assert "\\x1b[31mred\\x07" in run.output and "\x1b" not in run.output


def _load(folder, path, tokenize=None, **changes):
    """Also returns how often the file was opened."""
    tokenizer, opened = transformers.AutoTokenizer.from_pretrained(folder), []
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    before(Path, "open", lambda file, *_, **__: opened.append(file == path))
    sources = data.Sources(str(path), str(path))
    splits = data.load_splits(
        sources, tokenizer, tokenize or GPT2_training.tokenize, max_length=900
    )
    return splits.train.to_list(), sum(opened)


def test_a_second_start_reads_nothing_and_a_damaged_cache_is_rebuilt(lab):
    path = lab.write([{"text": "a <|endoftext|> b"}])
    cache = Path(datasets.config.HF_DATASETS_CACHE, "fsdp_examples")
    was = set(cache.glob("*"))
    load = partial(on_ranks, 1, _load, lab.folder / "gpt2", path)
    ((rows, reads),) = load()
    assert reads > 0 and load() == [(rows, 0)]
    for file in set(cache.glob("*")) - was:
        for harm in (partial(os.truncate, length=20), os.remove):
            harm(file)
            assert load()[0][0] == rows
    split = partial(_load, split_special_tokens=True)
    assert on_ranks(1, split, lab.folder / "gpt2", path)[0][0] != rows


def _with_weights(documents, tokenizer, max_length):
    return ({"input_ids": [1, 2], "weights": [0.5, 1.5]} for _ in documents)


def test_a_list_of_floats_is_not_rounded(lab):
    ((rows, _),) = on_ranks(
        1, _load, lab.folder / "gpt2", lab.write([{"text": "a"}]), _with_weights
    )
    assert rows[0]["weights"] == [0.5, 1.5]


def test_the_held_out_rows_and_the_digest_are_those_of_the_release(lab):
    path = lab.write(lab.train_rows * 5)
    out = lab.train("t5", f"--train-data {path} --max-steps 0 --rouge-examples all").out
    rows = [json.loads(line)["row"] for line in (out / "predictions.jsonl").open()]
    assert rows == [23, 47, 71, 95]
    digest = json.loads((out / "run.json").read_text())["data"]["train_tokens"]
    assert digest == "91 examples, 2eb4e95286b4cdb5"


def test_a_hub_data_set_loads_offline_with_its_text_as_text(tmp_path, monkeypatch):
    saved(tmp_path, "mine/train.csv", table(PAIRS[:2]))
    saved(tmp_path, "mine/test.csv", table(PAIRS[1:2]))
    monkeypatch.chdir(tmp_path)
    datasets.load_dataset("mine", na_filter=False)  # As a run with a network leaves the cache.
    shutil.rmtree("mine")
    assert read("mine", split="test") == [("None", "N/A")]

    def script(*_, **__):
        raise RuntimeError("Dataset scripts are no longer supported, but found theirs.py")

    monkeypatch.setattr(datasets, "load_dataset_builder", script)
    with pytest.raises(UserError, match="scripts are no longer supported"):
        read("theirs")


def _examples_of(lab, family, path, flags=""):
    flags = f"--train-data {path} --val-data {path} --max-steps 1 --batch-size 99 {flags}"
    run = lab.train(family, flags, ranks=1, probe=watch)
    return sorted(
        (list(x["input_ids"]), list(x["labels"])) for x in run.results[0][0]["examples"]
    ), run


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_ready_tokens_train_as_they_are(lab, suffix):
    rows = [
        {
            "input_ids": [5, 6, 7, 8, 9, 10],
            "attention_mask": [1] * 6,
            "labels": [5, 6, 7, 8, 9, 10],
        },
        {"input_ids": [0, 11, 12, 13], "attention_mask": [0, 1, 1, 1], "labels": [0, 0, -100, 13]},
    ]
    path = lab.write(rows)
    if suffix == ".parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), path := lab.new_path(suffix))
    examples, run = _examples_of(lab, "gpt2", path, "--max-length 4")
    assert examples == [
        ([5, 6, 7, 8], [6, 7, 8, -100]),
        ([9, 10], [10, -100]),
        ([11, 12, 13], [-100, 13, -100]),
    ]
    assert "took 2 of 2 row(s) of ready tokens, and cut 1" in run.output
    examples, run = _examples_of(lab, "bert", path)
    assert sorted(len(ids) for ids, _ in examples) == [3, 6] and "labels are not used" in run.output


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([1, 257], "row 2: 257 is not among"),
        ([-1], "-1 is not"),
        ([1.5], "integers"),
        ("1 2", "integers"),
        (["\ud800"], "integers"),
    ],
)
def test_ready_tokens_are_checked(lab, ids, words):
    path = lab.write([{"input_ids": [1, 2]}, {"input_ids": ids}])
    lab.attempt("gpt2", f"--train-data {path}").refused(words)


def test_the_docs_recipe_for_ready_tokens(lab, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)[1]
    code = code.replace("openai-community/gpt2", str(lab.folder / "gpt2")).replace("1024", "32")
    saved(tmp_path, "shards/a.jsonl", lab.train_data.read_text())
    monkeypatch.chdir(tmp_path)
    exec(code.replace("num_proc=16", "num_proc=None"), {})
    ready, text = (_examples_of(lab, "gpt2", x)[0] for x in (tmp_path / "ids", lab.train_data))
    assert ready == text


def test_text_goes_before_tokens_unless_the_flag_says_otherwise(lab):
    path = lab.write([{"text": "abc", "input_ids": [5, 6]}])
    examples, run = _examples_of(lab, "gpt2", path)
    assert len(examples[0][0]) == 4 and "--text-column input_ids" in run.output
    assert _examples_of(lab, "gpt2", path, "--text-column input_ids")[0] == [([5, 6], [6, -100])]
