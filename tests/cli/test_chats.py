"""Every part of a chat reaches the model or is named, and only the answers count."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from testbed.models import make_tokenizer

import autotp
from autotp.cli import data

HEADING = "{% if add_generation_prompt %}assistant:{% endif %}"
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}" + HEADING
FULL = (
    "{% for t in tools or [] %}tools:{{ t.function | tojson }};{% endfor %}{% for m in messages %}{{ m.role }}:"
    "{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %};{% endfor %}" + HEADING
)
USER, ASSISTANT = ({"role": role, "content": "a"} for role in ("user", "assistant"))
TOOL = {"name": "f"}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}


def source(folder, record, template, field=None):
    (folder / "chat.jsonl").write_text(json.dumps(record))
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return data.Source(folder / "chat.jsonl", field, tokenizer)


def shown(source):
    """The text, with what counts in brackets."""
    [(text, _, answers, _)] = data.passages(source)
    for answer in reversed(answers):
        text = f"{text[: answer.start]}[{text[answer.start : answer.stop]}]{text[answer.stop :]}"
    return text


def sharegpt(**turns):
    return [{"from": role, "value": value} for role, value in turns.items()]


RECORDS = {
    "messages": ({"messages": [USER, ASSISTANT] * 2}, "user:a;assistant:[a;]" * 2),
    "ShareGPT": ({"conversations": sharegpt(human="q", gpt="r")}, "user:q;assistant:[r;]"),
    "letter case": (
        {"Messages": [{"Role": "Human", "Content": "q"}, {"role": "MODEL", "text": "r"}], "System": "s"},
        "system:s;user:q;assistant:[r;]",
    ),
    "parts": (
        {"messages": [USER, ASSISTANT | {"content": [{"type": "text", "text": "b"}, {"type": "text", "value": "c"}]}]},
        "user:a;assistant:[bc;]",
    ),
    "as text": ({"messages": json.dumps([USER, ASSISTANT])}, "user:a;assistant:[a;]"),
    "weights": (
        {"messages": [USER | {"loss_weight": 0.0}, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"weight": 1}]},
        "user:a;assistant:a;user:a;assistant:[a;]",
    ),
    "Alpaca": (
        {"instruction": "q", "input": "i", "output": "r", "system": "s", "history": [["h", "g"]]},
        "system:s;user:h;assistant:[g;]user:q\n\ni;assistant:[r;]",
    ),
    "completion": ({"prompt": "2+2=", "completion": 4, "system": "s"}, "s\n\n2+2=[4]"),
    "chat completion": (
        {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
        "user:a;assistant:a;user:a;assistant:[a;]",
    ),
    "reasoning": ({"messages": [USER, ASSISTANT | {"reasoning_content": "hm"}]}, "user:a;assistant:[(hm)a;]"),
    "reasoning beside": ({"prompt": "q", "completion": "r", "reasoning": "hm"}, "user:q;assistant:[(hm)r;]"),
    "a call without content": (
        {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": [TOOL]},
        'tools:{"name": "f"};user:a;assistant:[f{"x": 1};]',
    ),
    "ShareGPT's calls": (
        {
            "conversations": sharegpt(human="q", function_call=json.dumps(CALL["function"]), observation="o", gpt="r"),
            "tools": json.dumps([TOOL]),
        },
        'tools:{"name": "f"};user:q;assistant:[f{"x": 1};]tool:o;assistant:[r;]',
    ),
}


@pytest.mark.parametrize("name", RECORDS)
def test_all_of_a_record_is_shown_and_only_answers_count(tmp_path, name):
    record, expected = RECORDS[name]
    assert shown(source(tmp_path, record, FULL)) == expected
    text = expected.replace("[", "").replace("]", "")
    rows = data.TokenStream(source(tmp_path, record, FULL)).take(1, len(text) + 1)
    counted = "".join(part.partition("]")[0] for part in expected.split("[")[1:])
    assert rows.ids.tolist() == [[*text.encode(), 128]]
    assert rows.labels[rows.labels != data.IGNORED].tolist() == [*counted.encode(), 128]


WITHOUT_THOUGHTS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (RECORDS["ShareGPT's calls"][0], PLAIN, "drops a tool call in message 2, and the tools"),
        (RECORDS["reasoning"][0], PLAIN, "drops the reasoning in message 2"),
        (RECORDS["letter case"][0], PLAIN.replace("in messages", "in messages if m.role != 'system'"), "by the system"),
        ({"messages": [USER, ASSISTANT | {"content": "<think>hm</think>b"}]}, WITHOUT_THOUGHTS, "a part of message 2"),
        ({"messages": [USER, {"role": "oracle", "content": "b"}]}, PLAIN, "the role 'oracle'"),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, PLAIN, "the weight 0.5"),
        ({"messages": [USER | {"content": [{"type": "image", "value": "a.png"}]}]}, PLAIN, "not text"),
        ({"messages": [USER]}, PLAIN, "1 with no answer.*--loss-on all"),
        ({"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}}, PLAIN, "cannot set chat_template"),
    ],
    ids=range(9),
)
def test_what_would_be_lost_is_named(tmp_path, record, template, message):
    with pytest.raises(autotp.UsageError, match=message):
        data.require_text(source(tmp_path, record, template))


def test_preferences_are_refused_with_a_remedy_that_works(tmp_path):
    chosen, rejected = sharegpt(gpt="b") + sharegpt(gpt="c")
    record = {"conversations": sharegpt(human="q"), "chosen": chosen, "rejected": rejected}
    with pytest.raises(autotp.UsageError, match=r"'chosen', 'rejected'.*--field conversations,chosen\."):
        data.require_text(source(tmp_path, record, PLAIN))
    assert shown(source(tmp_path, record, PLAIN, "conversations,chosen")) == "user:q;assistant:[b;]"
    whole = {"prompt": "q", "chosen": sharegpt(human="q", gpt="b"), "rejected": sharegpt(human="q", gpt="c")}
    assert shown(source(tmp_path, whole, PLAIN, "prompt,chosen")) == "user:q;assistant:[b;]"


def test_a_template_may_take_arguments_as_text(tmp_path):
    record, expected = RECORDS["a call without content"]
    for written in ("{{ c.function.arguments }}", "{{ '' + c.function.arguments }}"):
        assert shown(source(tmp_path, record, FULL.replace("{{ c.function.arguments | tojson }}", written))) == expected


def test_the_templates_own_marks_are_followed(tmp_path):
    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}"
    template = PLAIN.replace("{{ m.content }}", marked + "{{ m.content }}{% endif %}")
    assert shown(source(tmp_path, RECORDS["messages"][0], template)) == "user:a;assistant:[a];" * 2
    assert shown(source(tmp_path, RECORDS["weights"][0], template)) == "user:a;assistant:a;user:a;assistant:[a];"


# Each with how it writes a question and an answer, given whether they are the chat's last.
ENDED = PLAIN.replace(";", "<end>")
TEMPLATES = {
    PLAIN: lambda q, r, last: f"user:{q};assistant:[{r};]",
    ENDED.replace("{{ m.content }}", "{% if loop.last and m.role != 'user' %}(){% endif %}{{ m.content }}"): (
        lambda q, r, last: f"user:{q}<end>assistant:[{'()' * last}{r}<end>]"
    ),
    ENDED.replace(
        "{{ m.role }}:", "{{ m.role }}:{% if loop.index == (messages | length + 1) // 2 * 2 - 1 %}S{% endif %}"
    ): (lambda q, r, last: f"user:{'S' * last}{q}<end>assistant:[{r}<end>]"),
}
WORDS = st.sampled_from(["b", "cc", "b d"])


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=9), st.sampled_from(list(TEMPLATES)))
def test_the_answers_of_long_chats_are_found(tmp_path_factory, exchanges, template):
    turns = [turn for question, answer in exchanges for turn in sharegpt(human=question, gpt=answer)]
    expected = [TEMPLATES[template](*each, number == len(exchanges)) for number, each in enumerate(exchanges, 1)]
    assert shown(source(tmp_path_factory.getbasetemp(), {"messages": turns}, template)) == "".join(expected)


def test_the_work_is_linear_in_the_turns(tmp_path):
    def rendered_messages(turns):
        chats = source(tmp_path, {"messages": [USER, ASSISTANT] * turns}, PLAIN)
        stock = chats.tokenizer.apply_chat_template
        with mock.patch.object(chats.tokenizer, "apply_chat_template", side_effect=stock) as apply:
            assert shown(chats) == "user:a;assistant:[a;]" * turns
        return sum(len(call.args[0]) for call in apply.call_args_list)

    assert rendered_messages(200) < 11 * rendered_messages(20)
