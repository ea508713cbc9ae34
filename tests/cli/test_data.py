"""The data files of ``autotp train``."""

import gzip
import json
import tracemalloc

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare
from testbed.models import make_tokenizer

import autotp
from autotp.cli import data, steps


@given(
    st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_json_lines_as_people_save_them(tmp_path_factory, texts, newline, encoding, escaped):
    path = tmp_path_factory.getbasetemp() / "data.JSONL"
    path.write_bytes(newline.join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts).encode(encoding))
    assert list(data.passages(data.Source(path))) == [(text, True, None) for text in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": \n', "line 2: not one JSON object"),
        (b'{"title": "a", "body": "a"}\n', "'title', 'body'.*--field"),
        (b'{"text": "a"}\n\n{"body": "a"}\n', "line 3: no field 'text'"),
        (b'{"text": 1}', "line 1: 'text' must be text"),
        (b'{"messages": [{"from": "human"}]}', 'line 1.*"role"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "line 1.*no chat template"),
        (b'{"id": "a1", "body": null}\n{"id": "a2", "body": "a"}', "'id', 'body'.*--field"),
        (b'{"prompt": "2+2?", "answer": 4}\n{"prompt": "a?", "answer": "b"}', "'prompt', 'answer'.*--field"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=["cut", "fields", "changed", "number", "role", "template", "null first", "number first", "nested", "utf-16"],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(autotp.UsageError, match=message):
        data.require_text(data.Source(tmp_path / "data.jsonl"))


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": 7, "content": "user: hi"}, None),
        ({"title": "x", "body": "user: hi"}, "body"),
        ({"source": "x", "messages": [{"role": "user", "content": "hi"}]}, None),
    ],
)
def test_other_fields_and_chats_equal_plain_text(tmp_path, record, field):
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    assert [each.text for each in data.passages(data.Source(tmp_path / "data.jsonl", field, tokenizer))] == ["user: hi"]


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    (tmp_path / name).write_text((json.dumps({"text": "word " * 200}) + "\n") * 10_000)
    source = data.Source(tmp_path / name, None, make_tokenizer())
    tracemalloc.start()
    data.require_text(source)
    data.Tokens(source).take(4, 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 2


def test_a_short_file_repeats(tmp_path):
    (tmp_path / "data.txt").write_bytes(b"\xef\xbb\xbf\r\na\r\nb\r\n")
    source = data.Source(tmp_path / "data.txt", None, make_tokenizer())
    tokens = data.Tokens(source)
    assert tokens.take(2, 3).ids.tolist() == [[97, 10, 98], [128, 97, 10]]
    assert data.Tokens(source, tokens.position).take(1, 3).ids.tolist() == [[98, 128, 97]]


TEXTS = ['He said "no", twice', "NA", "007 é"]
FILES = {
    "array.json": json.dumps([{"id": 1, "text": text} for text in TEXTS], indent=1).encode("utf-8-sig"),
    "rows [1].csv": 'id,text\r\n1,"He said ""no"", twice"\r\n2,NA\r\n3,007 é\r\n'.encode("utf-8-sig"),
    "sheet.CSV": 'id;body\n1;"He said ""no"", twice"\n2;NA\n3;007 é\n'.encode(),
    "rows.tsv.gz": gzip.compress('text\tn\n"He said ""no"", twice"\t1\nNA\t2\n007 é\t3\n'.encode()),
    "a::b.jsonl.gz": gzip.compress("\n".join(json.dumps({"text": text}) for text in [*TEXTS, None]).encode()),
    "rows.parquet": None,
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(tmp_path, name):
    if FILES[name]:
        (tmp_path / name).write_bytes(FILES[name])
    else:
        datasets.Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / name)
    assert [passage.text for passage in data.passages(data.Source(tmp_path / name))] == TEXTS


@pytest.mark.parametrize("name", ["cut.json", "rows.parquet", "rows.jsonl.gz"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text('[{"text": "a"}, {"te')
    with pytest.raises(autotp.UsageError, match=f"cannot read the data file .*{name}"):
        data.require_text(data.Source(tmp_path / name))


TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
USER, ASSISTANT = ({"role": role, "content": "a"} for role in ("user", "assistant"))


@pytest.mark.parametrize(
    ("record", "text", "counted"),
    [
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT]}, "user:a;assistant:a;" * 2, "a;a;"),
        (
            {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
            "user:q;assistant:r;",
            "r;",
        ),
        ({"messages": [USER, ASSISTANT | {"content": [{"type": "text", "text": "b"}]}]}, "user:a;assistant:b;", "b;"),
        ({"instruction": "q", "input": "i", "output": "r"}, "user:q\n\ni;assistant:r;", "r;"),
        ({"prompt": "2+2=", "completion": 4}, "2+2=4", "4"),
        ({"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]}, "user:a;assistant:a;" * 2, "a;"),
    ],
    ids=["messages", "ShareGPT", "parts", "Alpaca", "completion", "chat completion"],
)
def test_only_answers_count(tmp_path, record, text, counted):
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE
    rows = data.Tokens(data.Source(tmp_path / "data.jsonl", None, tokenizer)).take(1, len(text) + 1)
    assert rows.ids.tolist() == [[*text.encode(), tokenizer.eos_token_id]]
    assert rows.labels[rows.labels != data.IGNORED].tolist() == [*counted.encode(), tokenizer.eos_token_id]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_packed_documents_have_the_loss_that_they_have_alone(tmp_path, name):
    texts = ["one", "and two", "three more"]
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    model = compare.build(name, vocab=129)[0].eval()
    documents = [torch.tensor([[*text.encode(), 128]]) for text in texts]
    alone = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents) / sum(map(len, texts))
    engine, *_ = autotp.initialize(model=model, config={"train_batch_size": 1}, inductor=False)
    model._autotp_context.compiled = False
    packed = data.batches(data.Source(tmp_path / "data.jsonl", None, make_tokenizer()), None, 1, 32)
    assert steps.evaluate(engine, packed) == pytest.approx(alone.item(), rel=1e-5)
