"""The data files of ``autotp train``."""

import csv
import gzip
import io
import json
import tracemalloc
from unittest import mock

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from testbed.models import make_tokenizer

import autotp
from autotp.cli import data
from autotp.cli.data import json_files, reading, tables


@given(
    st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_json_lines_as_people_save_them(tmp_path_factory, texts, newline, encoding, escaped):
    path = tmp_path_factory.getbasetemp() / "data.JSONL"
    path.write_bytes(newline.join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts).encode(encoding))
    assert list(data.passages(data.Source(path))) == [(text, True, None, "document") for text in texts]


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
        (b'{"text": "a", "text": "b"}', "'text' twice"),
        (b'{"text": "a", "Text": "b"}', "differ only in their letter case"),
        (b'{"text": "good", "Label": 1}', "leave out 'label'.*--field text"),
        (b'{"question": "2+2?", "answer": 4}', "leave out 'answer'"),
        (b'{"prompt": "a", "completion": "b", "label": false}', "leave out 'label'"),
        (b'{"prompt": "a", "chosen": "b", "rejected": "c"}', "'chosen', 'rejected'.*--field prompt,chosen"),
        (b'{"messages": [], "images": ["a.png"]}', "leave out 'images'"),
        (b'{"prompt": "a", "completion": "b"}\n' + b'{"prompt": "a", "completion": ""}\n' * 2, "2 with no answer"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "data.json", "data.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    records = [{"text": "word " * 400}] * 5000
    forms = {"data.json": json.dumps(records), "data.csv": "text\n" + ("word " * 400 + "\n") * 5000}
    (tmp_path / name).write_text(forms.get(name, "\n".join(map(json.dumps, records))))
    source = data.Source(tmp_path / name)
    tracemalloc.start()
    data.require_text(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 2


def test_a_short_file_repeats(tmp_path):
    (tmp_path / "data.txt").write_bytes(b"\xef\xbb\xbf\r\na\r\nb\r\n")
    source = data.Source(tmp_path / "data.txt", None, make_tokenizer())
    tokens = data.TokenStream(source)
    assert tokens.take(2, 3).ids.tolist() == [[97, 10, 98], [128, 97, 10]]
    assert data.TokenStream(source, tokens.position).take(1, 3).ids.tolist() == [[98, 128, 97]]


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
        pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / name)
    assert [passage.text for passage in data.passages(data.Source(tmp_path / name))] == TEXTS


@pytest.mark.parametrize("name", ["cut.json", "rows.parquet", "rows.jsonl.gz"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text('[{"text": "a"}, {"te')
    with pytest.raises(autotp.UsageError, match=f"cannot read the data file .*{name}"):
        data.require_text(data.Source(tmp_path / name))


CELLS = st.text('ab ,;"\t\né0', min_size=1, max_size=6).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3),
    st.sampled_from([(".csv", ","), (".csv", ";"), (".csv", "\t"), (".tsv", "\t"), (".TSV", ",")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("prompt", "completion"), ("Prompt", "COMPLETION ")]),
    st.sampled_from([[], [[]], [["", ""]]]),
)
def test_tables_as_spreadsheets_save_them(tmp_path_factory, pairs, kind, quoting, header, empty):
    path, text = tmp_path_factory.getbasetemp() / f"table{kind[0]}", io.StringIO()
    csv.writer(text, delimiter=kind[1], quoting=quoting).writerows([*empty[:1], header, *empty, *pairs, *empty])
    path.write_bytes(text.getvalue().encode("utf-8-sig"))
    found = [(each.text, each.answers[0].start) for each in data.passages(data.Source(path))]
    assert found == [(question + answer, len(question)) for question, answer in pairs]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,completion\nHi, who?,A bot\n2+2?,4\n", "line 2: it has 3 cells, and the header has 2"),
        ("prompt,completion\na,b\nc\n", "line 3: it has 1 cells"),
        ("text\nWell, it is late.\n", "line 2: it has 2 cells.*quotes"),
        ("Export\nprompt,completion\na,b\n", "no title above"),
        ("Export,\nprompt,completion\na,b\n", "line 2: this looks like a header"),
        ("Export\n\ntext\na\n", "line 3: this looks like a header"),
        ("text\na\ntext\nb\n", "line 3: this looks like a header"),
        ("It was late.\nWe went.\n", "may be a title or a first text"),
        ('text\n"never closed\nb\n', "line 2: unexpected end.*quote"),
        ("text,text\na,b\n", "same name"),
        ("word " * 20_000 + "\nb\n", "its header has over"),
    ],
    ids=range(11),
)
def test_a_bad_table_is_named(tmp_path, content, message):
    (tmp_path / "data.csv").write_text(content)
    with pytest.raises(autotp.UsageError, match=message):
        data.require_text(data.Source(tmp_path / "data.csv"))


@pytest.mark.parametrize(
    ("content", "answers"),
    [('prompt, completion\nq, a\nq, " b, c"\n', ["a", " b, c"]), ("prompt,completion\nq, a\n", [" a"])],
)
def test_a_space_after_the_separator_is_dropped_if_the_header_has_one(tmp_path, content, answers):
    (path := tmp_path / "data.csv").write_text(content)
    assert [row["completion"] for _, row in tables.text_rows(path, ",")] == answers


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "data.tsv").write_text("text\nWell, it is late.\nYes; go.\n")
    assert [each.text for each in data.passages(data.Source(tmp_path / "data.tsv"))] == [
        "Well, it is late.",
        "Yes; go.",
    ]


ANSWERS = st.sampled_from(["2", "0.50", "0.333333333333", "1e3", '"2024-01-05"', "true", '"a\\u00e9 ]\\\\"'])


@given(st.lists(ANSWERS, min_size=1, max_size=5), st.sampled_from(["", "\n  "]), st.integers(1, 40))
def test_an_array_gives_the_text_of_the_same_lines(tmp_path_factory, answers, space, block):
    folder = tmp_path_factory.getbasetemp()
    records = [f'{{"prompt": "x=", "completion": {answer}}}' for answer in answers]
    (folder / "same.jsonl").write_text("\n".join(records))
    (folder / "same.json").write_text(f"{space}[{space}{f',{space}'.join(records)}{space}]{space}")
    expected = ["x=" + (json.loads(answer) if answer.startswith('"') else answer) for answer in answers]
    with mock.patch.object(json_files, "_BLOCK", block):
        for name in ("same.jsonl", "same.json"):
            assert [each.text for each in data.passages(data.Source(folder / name))] == expected


LONG = {
    "data.txt": "a " * 600,
    "data.jsonl": json.dumps({"text": "a " * 600}),
    "data.json": json.dumps([{"text": "b"}, {"text": "a " * 600}]),
    "cut.json": '[{"text": "' + "a " * 6000,
    "data.csv": "text\nb\n" + "a " * 600,
    "lines.tsv": 'text\n"' + "a\n" * 600 + '"',
    "data.parquet": None,
}


@pytest.mark.parametrize("name", LONG)
def test_the_limit_holds_in_every_format(tmp_path, monkeypatch, name):
    for module in (reading, json_files, tables):
        monkeypatch.setattr(module, "MAX_LINE", 1000)
    if LONG[name]:
        (tmp_path / name).write_text(LONG[name])
    else:
        pyarrow.parquet.write_table(pyarrow.table({"text": ["b", "a " * 600]}), tmp_path / name)
    with pytest.raises(autotp.UsageError, match="longer than the limit of 1,000"):
        data.require_text(data.Source(tmp_path / name))
