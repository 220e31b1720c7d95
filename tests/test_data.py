"""Users' files, as they really come."""

import csv
import gzip
import io
import json
import os
import random
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers

from harness import before, losses, read_log
from utils import data
from utils.data import corpus, formats, records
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
    files = records.find_files(str(source), config, split, "train", note)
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
    run = lab.run("t5", f"{flags} --train-split fit --val-split check")
    assert "8 training and 3 validation" in run.output
    lab.attempt("t5", flags).refused("['check', 'fit']", "--val-split")


def test_skips_and_guesses_are_said_aloud(tmp_path):
    notes, content = [], table([*PAIRS, ("", "x"), ("x", " ")]).encode("cp1252")
    assert read(saved(tmp_path, "a.csv", content), notes=notes) == PAIRS
    assert "Windows-1252" in notes[0] and "skipped 2 row(s)" in notes[1]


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
    before(records, "read_documents", lambda *_: reads.append(1))
    return reads


def test_data_is_tokenized_once_and_again_after_an_edit(lab):
    path = lab.write([*lab.train_rows, {"text": "aaaa", "summary": "b"}, {"text": "c"}])
    run = partial(
        lab.run, "t5", f"--train-data {path} --val-data {path} --max-steps 1", 3, probe=_count_reads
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
    run = lab.run("t5", f"--train-data {renamed} --text-column body --summary-column gist")
    assert "18 training and 1 validation" in run.output
    assert losses(run.out) == losses(lab.run("t5", f"--train-data {lab.train_data}").out)
