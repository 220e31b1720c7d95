"""An answer's targets are what a served model must write, for any template and any form of chat."""

import json
import re
import shutil
from datetime import date
from functools import cache, partial

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing

from harness import ROOT, losses, patch, read_log
from reference import AUTO
from test_checkpoints import assert_same_end, at
from test_data import _examples_of
from test_folder import _resume
from utils import data
from utils.data import _chats, instructions, records
from utils.errors import UserError

EOS = "<|endoftext|>"
TOKENS = ["<s>", "<end>", "<eot>", "<user>", "<tool>", "<think>", "</think>"]


def template(turn, prompt="a:", last=""):
    """`turn` is how message `m` is written."""
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% else %}" + last + "{% endif %}"


HEAD, BODY = "{{ m.role[0] }}:", "{{ m.content | trim }}"
PLAIN = template(HEAD + BODY + "<end>\n")
WITH_TOOLS = "{{ tools | tojson if tools }}" + template(
    HEAD
    + "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<end>"
)


def tokenizer_with(source, stops=(), bos=False):
    words = [*sorted(ByteLevel.alphabet()), EOS, "ĊĊ"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("Ċ", "Ċ")])
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": TOKENS[1:]})
    if bos:
        begin = TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
        tokenizer.backend_tokenizer.post_processor = begin
    tokenizer.chat_template = source
    tokenizer.model_stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
    return tokenizer


@cache
def chat_model(lab, source):
    """A base model: it stops only at its EOS."""
    folder, tokenizer = lab.new_path(), tokenizer_with(source)
    config = transformers.AutoConfig.from_pretrained(lab.folder / "gpt2", vocab_size=len(tokenizer))
    torch.manual_seed(0)
    AUTO["gpt2"].from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chat(*texts, **columns):
    roles = ["user", "assistant"] * len(texts)
    messages = [
        text if isinstance(text, dict) else {"role": role, "content": text}
        for role, text in zip(roles, texts, strict=False)
    ]
    return {"messages": messages, **columns}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def marked(tmp_path):
    """The examples of rows or of a file, as text with the targets in brackets."""

    def read(rows, tokenizer, limit=999, notes=None):
        path = rows
        if isinstance(rows, list):
            path = tmp_path / "rows.jsonl"
            path.write_text("\n".join(map(json.dumps, rows)))
        note = ([] if notes is None else notes).append
        files = records.read_documents([path], (None,), note, others=_chats.FORMS)
        return [_marked(x, tokenizer) for x in instructions.rows(files, tokenizer, limit, note)]

    return read


def _marked(example, tokenizer):
    pieces = [
        tokenizer.decode([token]) if label < 0 else f"«{tokenizer.decode([label])}»"
        for token, label in zip(example["input_ids"], example["labels"], strict=True)
    ]
    return "".join(pieces).replace("»«", "")


ASSISTANT = "m.role == 'assistant'"
TRAITS = {
    "plain": (PLAIN, [], ["u:q<end>\na:«x<end>»\nu:r<end>\na:«y<end>»"]),
    "no generation prompt": (
        template(HEAD + BODY + "<end>", prompt=""),
        [],
        ["u:q<end>«a:x<end>»u:r<end>«a:y<end>»"],
    ),
    "a channel opens each answer": (
        template(HEAD + "{{ '#final ' if " + ASSISTANT + " }}" + BODY + "<end>"),
        [],
        ["u:q<end>a:«#final x<end>»u:r<end>a:«#final y<end>»"],
    ),
    "only the last answer has a think block": (
        template(
            HEAD + "{{ '<think></think>' if loop.last and " + ASSISTANT + " }}" + BODY + "<end>"
        ),
        [],
        ["u:q<end>a:«<think></think>x<end>»", "u:q<end>a:x<end>u:r<end>a:«<think></think>y<end>»"],
    ),
    "the prompt opens the think block": (
        template(
            HEAD + "{{ '<think></think>' if " + ASSISTANT + " }}" + BODY + "<end>", "a:<think>"
        ),
        [],
        ["u:q<end>a:<think>«</think>x<end>»u:r<end>a:<think>«</think>y<end>»"],
    ),
    "only the prompt has an empty block": (
        template(HEAD + BODY + "<end>", prompt="a:<think></think>"),
        [],
        ["u:q<end>a:<think></think>«x<end>»", "u:q<end>a:x<end>u:r<end>a:<think></think>«y<end>»"],
    ),
    **{
        f"two closing tokens, stops {stops}": (
            template(HEAD + BODY + "<end><eot>"),
            stops,
            ["u:q<end><eot>a:«x<end><eot>»u:r<end><eot>a:«y<end><eot>»"],
        )
        for stops in ([], ["<eot>"])
    },
    "the chat ends in EOS, and the model stops before": (
        template(HEAD + BODY + "<end>", last="{{ eos_token }}"),
        ["<end>"],
        ["u:q<end>a:«x<end>»u:r<end>a:«y<end>»"],
    ),
    "the last answer has another closing token": (
        template(HEAD + BODY + "{{ '<eot>' if loop.last and " + ASSISTANT + " else '<end>' }}"),
        [],
        ["u:q<end>a:«x<eot>»", "u:q<end>a:x<end>u:r<end>a:«y<eot>»"],
    ),
    "marks leave out the closing token": (
        template(HEAD + "{% generation %}" + BODY + "{% endgeneration %}<end>"),
        [],
        ["u:q<end>a:«x<end>»u:r<end>a:«y<end>»"],
    ),
    "the next role ends the turn": (
        template("{{ 'a:' if " + ASSISTANT + " else '<user>' }}" + BODY),
        ["<user>"],
        ["<user>qa:«x<user>»ra:«y<user>»"],
    ),
    "no end token": (
        template(HEAD + BODY + ";\n"),
        [],
        [f"u:q;\na:«x;{EOS}»", f"u:q;\na:x;\nu:r;\na:«y;{EOS}»"],
    ),
    "it always opens the next answer": (
        template(HEAD + BODY + "<end>", prompt="<s>", last="<s>").replace(HEAD, "<s>"),
        [],
        ["<s>q<end><s>«x<end>»<s>r<end><s>«y<end>»"],
    ),
    "instructions move to the last message": (
        template("{{ '(rules)' if loop.last and m.role == 'user' }}" + HEAD + BODY + "<end>"),
        [],
        ["(rules)u:q<end>a:«x<end>»", "u:q<end>a:x<end>(rules)u:r<end>a:«y<end>»"],
    ),
}


@pytest.mark.parametrize(("source", "stops", "wanted"), TRAITS.values(), ids=TRAITS)
def test_the_targets_are_what_a_served_model_writes(marked, source, stops, wanted):
    assert marked([chat("q", " x ", "r", "y")], tokenizer_with(source, stops)) == wanted


def test_a_token_never_spans_the_end_of_the_prompt(marked):
    tokenizer = tokenizer_with(
        template("{{ m.role[0] }}\n{{ m.content }}<end>", prompt="a{{ '\n' }}")
    )
    assert len(tokenizer("\n\n").input_ids) == 1
    assert marked([chat("q", "\nx")], tokenizer) == ["u\nq<end>a\n«\nx<end>»"]


def test_reasoning_that_the_template_would_cut_is_kept(marked):
    source = template(HEAD + "{{ m.content.split('</think>')[-1] }}<end>", prompt="a:<think>")
    found = marked([chat("q", "<think>hm</think>x")], tokenizer_with(source))
    assert found == ["u:q<end>a:<think>«hm</think>x<end>»"]
    with pytest.raises(UserError, match=r"line 1: .*ends in 'u:q<end>a:<think>'.*reasoning"):
        marked([chat("q", "x")], tokenizer_with(source))


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3.5}}}
CALL_AS_TEXT = CALL | {"function": {"name": "add", "arguments": '{"a": 2, "b": 3.5}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"minimum": 0}}}]
SYSTEM = says("system", "s")
USES_A_TOOL = chat("q", says("assistant", "", tool_calls=[CALL]), says("tool", "5.5"), "y")


def shared(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


FORMS = {
    "parts": (
        chat(says("user", [{"type": "text", "text": x} for x in "qr"]), "x"),
        chat("qr", "x"),
    ),
    "odd roles": (chat(says("Human", "q"), says("model", "x")), chat("q", "x")),
    "a number": (chat("q", says("assistant", 4)), chat("q", "4")),
    "system": (chat("q", "x", system="s"), chat(SYSTEM, says("user", "q"), says("assistant", "x"))),
    "sharegpt": (shared(("human", "q"), ("gpt", "x")), chat("q", "x")),
    "sharegpt with a call": (
        shared(
            ("human", "q"),
            ("function_call", json.dumps(CALL["function"])),
            ("observation", "5.5"),
            ("gpt", "y"),
        )
        | {"tools": json.dumps(TOOLS)},
        USES_A_TOOL | {"tools": TOOLS},
    ),
    "openai's call": (
        chat("q", says("assistant", None, tool_calls=[CALL_AS_TEXT]), says("tool", "5.5"), "y"),
        USES_A_TOOL,
    ),
    "alpaca": ({"instruction": "q", "input": "i", "output": "x"}, chat("q\n\ni", "x")),
    "alpaca with history": (
        {"instruction": "r", "input": "", "output": "y", "history": [["q", "x"]]},
        chat("q", "x", "r", "y"),
    ),
    "prompt and completion": (
        {"prompt": chat("q", "x", "r")["messages"], "completion": [says("assistant", "y")]},
        chat("q", says("assistant", "x", weight=0), "r", "y"),
    ),
}


@pytest.mark.parametrize(("row", "plain"), FORMS.values(), ids=FORMS)
def test_each_form_reads_as_its_plain_messages(marked, row, plain):
    assert marked([row], tokenizer_with(WITH_TOOLS)) == marked([plain], tokenizer_with(WITH_TOOLS))


def test_tools_calls_reasoning_and_weights_reach_the_template(marked):
    tokenizer = tokenizer_with(WITH_TOOLS)
    (text,) = marked([USES_A_TOOL | {"tools": TOOLS}], tokenizer)
    assert re.findall("«(.*?)»", text) == [json.dumps([CALL]) + "<end>", "y<end>"]
    stock = tokenizer.apply_chat_template(USES_A_TOOL["messages"], TOOLS, tokenize=False)
    assert re.sub("[«»]", "", text) == stock
    wrong, right = says("assistant", "5", weight=0), says("assistant", "4", reasoning_content="hm ")
    assert marked([chat("q", wrong, "r", right)], tokenizer) == [
        "u:q<end>a:5<end>u:r<end>a:«hm 4<end>»"
    ]
    switched = tokenizer_with("{{ mood }}" + PLAIN)
    assert marked([chat("q", "x", chat_template_kwargs={"mood": 7})], switched)[0][0] == "7"


@pytest.mark.parametrize("mixed_content", [False, True])
def test_a_trip_through_datasets_or_parquet_changes_nothing(marked, tmp_path, mixed_content):
    other = {"type": "function", "function": {"name": "neg", "arguments": {"c": "x"}}}
    rows = [
        USES_A_TOOL | {"tools": TOOLS},
        chat("q", says("assistant", "", tool_calls=[other]), system="s"),
        chat("q", says("assistant", "5", weight=0), "r", "y"),
    ]
    if mixed_content:
        rows = [FORMS["parts"][0], chat("q", "x")]
    tokenizer = tokenizer_with(WITH_TOOLS)
    wanted = marked(rows, tokenizer)
    loaded = datasets.load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), split="train")
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.to_json(tmp_path / "a.jsonl")
    loaded.save_to_disk(tmp_path / "disk")
    if not mixed_content:
        whole = [{"tools": None, "system": None} | row for row in rows]
        pa.parquet.write_table(pa.Table.from_pylist(whole), tmp_path / "b.parquet")
    for path in [*tmp_path.glob("[ab].*"), *tmp_path.glob("disk/*.arrow")]:
        assert marked(path, tokenizer) == wanted, path


@pytest.mark.parametrize(
    ("row", "source", "words"),
    [
        (chat("q", "x"), None, "no chat template. Pass --chat-template"),
        (chat("q", "x"), "{{ messages[0].content + 1 }}", "template fails: can only concatenate"),
        (chat("q", "x"), {"one": PLAIN, "other": PLAIN}, "template fails: .*no default"),
        (chat("q", "x"), template(HEAD + "<end>"), "leaves out an answer"),
        (chat("q", "x<end>y"), PLAIN, "an answer holds <end>"),
        (chat("q", says("assistant", "x", weight=0.5)), PLAIN, "weight 0.5"),
        (chat(says("user", [{"type": "image"}]), "x"), PLAIN, "part of type image"),
        (chat({"speaker": "user", "text": "q"}, "x"), PLAIN, '"role"'),
        (chat(SYSTEM, "x", system="other"), PLAIN, "system column and its system message differ"),
        (chat("q", "x", tools=[{"name": "\ud800"}]), WITH_TOOLS, "half of a"),
        ({"messages": "hello"}, PLAIN, "no JSON"),
        ({"prompt": None, "completion": "x"}, PLAIN, "no prompt"),
        ({"instruction": " ", "output": "x"}, PLAIN, "instruction is empty"),
    ],
)
def test_what_the_rule_cannot_take_is_refused_with_its_row(marked, row, source, words):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{words}"):
        marked([row], tokenizer_with(source))


def test_what_is_left_out_is_counted_and_named(marked):
    only_two_roles = "{% if m.role in ('user', 'assistant') %}" + HEAD + BODY + "<end>{% endif %}"
    rows = [
        chat("q", "x"),
        chat("q", "x", system="s", id=1),
        chat(says("narrator", "n"), says("user", "q"), says("assistant", "x"), system="s"),
        chat("q", says("assistant", "x", reasoning_content="hm")),
        USES_A_TOOL | {"tools": TOOLS},
    ]
    found = marked(rows, tokenizer_with(template(only_two_roles)), notes=(notes := []))
    assert found[-1] == "u:q<end>a:<end>a:«y<end>»"
    for words in [
        r"in 2 row\(s\), .* role 'system'; first in .*line 2",
        "role 'narrator'; first in .*line 3",
        "reasoning_content; first in .*line 4",
        "tool_calls",
        "the tools",
        r"\['id'\] are not used",
    ]:
        assert re.search(f"warning: .*{words}", "\n".join(notes)), words


def test_huge_chats_are_cut_without_reading_them_whole(marked, monkeypatch):
    tokenizer, notes, rendered = tokenizer_with(PLAIN), [], []
    render = tokenizer.apply_chat_template
    count = lambda messages, **x: rendered.append(len(messages)) or render(messages, **x)  # noqa: E731
    monkeypatch.setattr(tokenizer, "apply_chat_template", count)
    rows = [chat(*["q", "x"] * 1000), chat("q", "x" * 16_000_000), chat("q" * 16_000_000, "x")]
    many, long = marked(rows, tokenizer, limit=19, notes=notes)
    assert many.count("«x<end>»") == 2 and long == "u:q<end>\na:«" + "x" * 12 + "»"
    assert max(rendered) <= 6
    assert "3 were cut to --max-length, and 1 lost their whole answer" in notes[-1]


def test_prompts_train_on_their_completions_alone(marked):
    pairs = [
        ("a?", " yes"),
        ("<s>b", "c" + EOS),
        ("b" * 60, "cut short"),
        ("c" * 70, "x"),
        ("d", " "),
    ]
    rows, notes = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs], []
    found = marked(rows, tokenizer_with(None, bos=True), limit=64, notes=notes)
    assert found == [f"<s>a?« yes{EOS}»", f"<s>b«c{EOS}»", f"<s>{'b' * 60}«cut»"]
    assert "took 3 of 5 row(s); 1 had no answer" in notes[1]
    assert "2 were cut to --max-length, and 1 lost their whole answer" in notes[2]


def test_a_sentencepiece_completion_gains_no_space(tmp_path):
    words = ["<unk>", "<s>", "</s>", "▁", *"A:Lima", "▁L"]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "L")])
    for prompt, completion in [("A: ", "Lima"), ("A:", " Lima"), ("A:", "Lima")]:
        rows = iter([("line 1", [("prompt", prompt), ("completion", completion)])])
        file = records.Other(tmp_path, ["prompt", "completion"], set(), rows)
        (example,) = instructions.rows([file], tokenizer, 99, print)
        assert (
            tokenizer.decode(example["input_ids"], skip_special_tokens=True) == prompt + completion
        )


def test_each_text_starts_with_one_bos():
    tokenizer = tokenizer_with(None, bos=True)
    documents = [data.Document("ab"), data.Document("<s>c")]
    (block,) = data.pack(documents, tokenizer, 99, tokenizer.eos_token_id, data.frame(tokenizer)[0])
    assert tokenizer.decode(block) == f"<s>ab{EOS}<s>c{EOS}"


def test_masks_of_ready_tokens_are_obeyed_wherever_they_stand(lab):
    (folder := lab.new_path()).mkdir()
    rows = [
        {"input_ids": [1, 2, 3]},
        {"input_ids": [4, 5, 6], "completion_mask": [0, 0, 1]},
        {"input_ids": [7, 8, 9, 0], "labels": [-100, 8, 9, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [10, 11], "labels": [-100, -100]},
    ]
    shutil.copy(lab.write([rows[0]] * 300 + rows[1:]), folder / "a.jsonl")
    last = {"input_ids": [12, 13, 14], "assistant_masks": [False, True, False]}
    pa.parquet.write_table(pa.Table.from_pylist([last]), folder / "b.parquet")
    examples, run = _examples_of(lab, "gpt2", folder, "--batch-size 999 --no-run_validation")
    assert examples[299:] == [
        ([1, 2, 3], [2, 3, -100]),
        ([4, 5, 6], [-100, 6, -100]),
        ([7, 8, 9], [8, 9, -100]),
        ([12, 13, 14], [13, -100, -100]),
    ]
    assert "1 had no target" in run.output
    lab.attempt("gpt2", f"--train-data {lab.write(rows[-1:] * 3)}").refused("3 had no target")


def test_examples_are_shown_with_their_targets(lab):
    def shown(family, rows, flags=""):
        path = lab.write(rows)
        flags += f" --train-data {path} --val-data {path} --max-steps 0 --show-examples 1"
        return lab.train(family, flags, ranks=1).output

    output = shown("gpt2", [chat("q", "yes"), chat("r", "no")], f"--model {chat_model(lab, PLAIN)}")
    assert "\nu:q<end>\na:[[yes<end>]]\n" in output and "Example 2" not in output
    assert "Targets: 33.3% of the tokens (7 of 21 in all)" in output
    assert f"\na[[b{EOS}]]\n" in shown("gpt2", [{"text": "ab"}])
    output = shown("t5", [{"text": "a b", "summary": "c"}])
    assert "\na b</s>\n[[c</s>]]\n" in output and "truncated 0 of 1 examples" in output
    assert re.search(
        r"\[\[ ?\[MASK\] -> a\]\]", shown("bert", [{"text": "a " * 99}], "--max-length 99")
    )
    assert "Example 1" not in lab.train("t5", "--max-steps 0", ranks=1).output


def test_a_base_model_becomes_a_chat_model_that_stops(lab, tmp_path):
    (tmp_path / "mine.jinja").write_bytes(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"))
    path = lab.write([shared(("human", letter), ("gpt", "yes")) for letter in "abcdefgh"])
    flags = f"--model {chat_model(lab, None)} --chat-template {tmp_path}/mine.jinja --lr 0.03"
    flags += f" --train-data {path} --val-data {path} --batch-size 8 --max-steps 40 --sample z"
    run = lab.run("gpt2", flags, ranks=1)
    assert run.output.endswith("u:z<end>\na:yes<end>\n")
    model = AUTO["gpt2"].from_pretrained(run.out / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.out / "model")
    question = tokenizer.apply_chat_template(
        [says("user", "y")], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**question, max_new_tokens=30)[0]).endswith("a:yes<end>")
    lab.attempt("gpt2", f"--chat-template {tmp_path}/none").refused("cannot read a template")


def _on_another_day(_):
    class Later(date):
        today = partial(date, 2031, 5, 6)

    patch.setattr("utils.run.settling.date", Later)
    patch.setattr("utils.data._templates.date", Later)
    patch.setattr("utils.data.tokens.date", Later)
    patch.setattr(datasets.config, "HF_DATASETS_CACHE", f"{datasets.config.HF_DATASETS_CACHE}/new")


def test_a_resume_has_the_template_and_its_date_from_the_record(lab, tmp_path):
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps({"chat_template": "{{ strftime_now('%d %b %Y') }}" + PLAIN}))
    path = lab.write([chat(row["summary"][:5], "x") for row in lab.train_rows])
    flags = f"--model {chat_model(lab, None)} --train-data {path} --max-steps 4 --save-every 2"
    whole = lab.run("gpt2", f"{flags} --chat-template {config} --show-examples 1")
    assert date.today().strftime("%d %b %Y") in whole.output
    config.unlink()
    resumed = lab.run("gpt2", f"{flags} --resume {at(whole.out, 2)}", probe=_on_another_day)
    assert_same_end(resumed.out, whole.out, first=3)
    other_day = f"--template-date 2020-01-02 --output-dir {lab.new_path()}"
    _resume(at(whole.out, 2), other_day).refused("as tokenized")


def test_a_chat_checkpoint_of_f2729d3_goes_on_with_a_warning(lab):
    """Never regenerate these files: they stand for the checkpoints that users hold."""
    fixture = ROOT / "tests" / "fixtures" / "format-1" / "chat"
    flags = f"--model {fixture}/model --train-data {fixture}/data.jsonl --max-steps 4"
    run = lab.train("gpt2", f"{flags} --resume {fixture}/checkpoint")
    assert "goes on with the corrected targets" in run.output
    assert [entry["step"] for entry in read_log(run.out)] == [3, 4] and len(losses(run.out)) == 2
    lab.attempt("gpt2", f"{flags} --resume {fixture}/checkpoint --seed 2").refused("--seed was 1")
