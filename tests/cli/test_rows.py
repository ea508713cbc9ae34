"""The rows of ``autotp train`` are what the model will see in use."""

import json

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from testbed import compare
from testbed.models import make_tokenizer

import autotp
from autotp.cli import data, steps
from autotp.cli.data import documents
from autotp.cli.packing import keeps_documents_apart

END = 128


def source(folder, records, tokenizer=None):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    return data.Source(folder / "rows.jsonl", None, tokenizer or make_tokenizer())


def pairs(*lengths):
    """Records of that many tokens, with the end token."""
    return [{"prompt": "Q" + "q" * (length - 3), "completion": "a"} for length in lengths]


def texts_of(rows):
    return [
        bytes(ids[:length]).replace(b"\x80", b".").decode() for ids, length in zip(rows.ids, rows.lengths, strict=True)
    ]


@given(st.lists(st.integers(3, 14), min_size=1, max_size=8), st.integers(1, 3), st.booleans())
def test_a_record_with_a_prompt_is_never_cut(tmp_path_factory, lengths, rows, packs):
    records = source(tmp_path_factory.getbasetemp(), pairs(*lengths, 5))
    found = [text for batch in data.batches(records, None, rows, 12, packs) for text in texts_of(batch)]
    expected = [f"{each['prompt']}a" for each in pairs(*lengths, 5) if len(each["prompt"]) <= 10]
    assert sorted("".join(found).split(".")[:-1]) == sorted(expected)
    assert all(text[:1] in "Q" and text[-1:] in "." and (packs or text.count(".") <= 1) for text in found)
    stream = data.TokenStream(records, packs=packs)
    stream.take(rows, 12)
    again = data.TokenStream(records, stream.position, packs=packs)
    assert texts_of(again.take(rows, 12)) == texts_of(stream.take(rows, 12))


def test_without_packing_each_text_begins_a_row(tmp_path):
    records = source(tmp_path, [{"text": "abcde"}, {"text": "f"}])
    assert texts_of(data.TokenStream(records, packs=False).take(4, 4)) == ["abcd", "e.", "f.", "abcd"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [({"text": "b"}, "^b."), ({"text": "^b"}, "^b."), ({"prompt": "q", "completion": "a"}, "^qa.")],
)
def test_the_begin_token_is_added_where_the_tokenizer_adds_it(tmp_path, record, expected):
    tokenizer = make_tokenizer()
    begin = tokenizers.processors.TemplateProcessing(single="^ $A", special_tokens=[("^", ord("^"))])
    tokenizer.backend_tokenizer.post_processor = begin
    rows = data.TokenStream(source(tmp_path, [record], tokenizer)).take(1, len(expected))
    assert texts_of(rows) == [expected] and rows.labels[0, 0] == data.IGNORED


@given(st.text("ab ", min_size=1, max_size=200).filter(str.strip))
def test_a_long_text_in_parts_has_the_tokens_of_the_whole(tmp_path_factory, text):
    vocabulary = {"▁": 0, "a": 1, "b": 2, "▁a": 3, "ab": 4, "▁ab": 5}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a"), ("▁a", "b"), ("a", "b")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    records = source(tmp_path_factory.getbasetemp(), [{"text": text}], tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_PART", 16), patch.setattr(documents, "_MARGIN", 8)
        [document] = documents.documents(records, enumerate(records.entries()))
    assert document.ids.tolist() == tokenizer(text).input_ids


def test_the_survey_chooses_the_length_and_counts_what_is_left_out(tmp_path):
    records = [*pairs(*[100] * 200, 700, 5000), {"prompt": "q", "completion": None, "topic": "sums"}]
    survey = data.require_text(source(tmp_path, records))
    assert (survey.default_length(8192), survey.default_length(512), survey.default_length(100)) == (704, 128, 100)
    assert survey.describe(128).splitlines() == [
        "rows.jsonl: 'prompt' and 'completion' of 200 of 203 records, 20,000 tokens, of which 400 count."
        " Rows have 128.",
        "Left out: 2 longer than 128 tokens (the first is line 201); 1 with no text (the first is line 203).",
        "Fields that are not used: 'topic'.",
    ]
    with pytest.raises(autotp.UsageError, match=r"most of the 203 records.*202 longer than 64.*--seq-len 5000"):
        survey.require_enough(64)


@pytest.mark.parametrize(
    ("name", "packs"), [("llama", True), ("gpt2", True), ("mixtral", True), ("lfm2", False), ("bloom", False)]
)
def test_documents_have_the_loss_that_they_have_alone(tmp_path, name, packs):
    texts = ["one", "and two", "three more"]
    model = compare.build(name, vocab=129)[0].eval()
    each = [torch.tensor([[*text.encode(), END]]) for text in texts]
    alone = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in each) / sum(map(len, texts))
    engine, *_ = autotp.initialize(model=model, config={"train_batch_size": 1}, inductor=False)
    model._autotp.context.compiled = False
    assert keeps_documents_apart(engine) == packs
    rows = data.batches(source(tmp_path, [{"text": text} for text in texts]), None, 1, 32, packs)
    assert steps.evaluate(engine, rows) == pytest.approx(alone.item(), rel=1e-5)


def test_rows_are_dealt_so_that_hands_have_about_equally_many_tokens():
    lengths = torch.tensor([9, 8, 7, 6, 4, 3, 2, 1])
    ids = torch.arange(8)[:, None]
    hands = data.Rows(ids, ids, ids, lengths).dealt(2)
    assert [hand.ids.flatten().tolist() for hand in hands] == [[0, 3, 4, 7], [1, 2, 5, 6]]
    assert [int(hand.lengths.sum()) for hand in hands] == [20, 20]
