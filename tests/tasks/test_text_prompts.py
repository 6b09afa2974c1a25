"""Prompts, completions and chats as records: which fields are read, and which tokens are learned."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task

QUESTION, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def targets(data, context=8, **arguments):
    return [
        row["targets"].tolist() for row in make_task(data=data, context=context, val_share=0, **arguments).train_data
    ]


@pytest.mark.parametrize("names", [("prompt", "completion"), ("question", "answer")])
@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_only_the_completion_and_its_end_are_targets(tmp_path, ending, names):
    path, record = tmp_path / f"data.{ending}", {names[1]: "ab", "id": "1", names[0]: "é"}
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        path.write_text(json.dumps(record) if ending == "jsonl" else f"{';'.join(record).title()}\nab;1;é", "utf-8")
    text_field = None if "prompt" in names else list(names)
    assert targets(path, 6, text_field=text_field) == [[-100, -100, 97, 98, 256, -100]]


def test_a_long_prompt_is_refused_dropped_or_cut_as_asked(tmp_path, caplog):
    path = tmp_path / "data.jsonl"
    records = [{"prompt": "12", "completion": "abc"}, {"prompt": "123456789", "completion": "a"}, {"text": "long"}]
    path.write_text("".join(json.dumps(record) + "\n" for record in [*records, {"prompt": "1", "completion": "z"}]))
    fitting, pieces = [[-100, 122, 256]], [[*b"long"], [256]]
    for _ in "made", "cached":
        caplog.clear()
        with pytest.raises(InputError, match=r"2 record\(s\) with a prompt .* longest has 11: .*data\.jsonl:2"):
            targets(path, 4)
        assert len(targets(path, 11, packing=False)) == 4
        assert not caplog.text
        assert targets(path, 4, packing=False, overlong="drop") == fitting
        assert targets(path, 4, packing=False, overlong="cut") == [[-100, -100, 97, 98], *pieces, *fitting]
        assert "1 record(s) are longer than context, 4 tokens, and are cut" in caplog.text
        assert "1 record(s) are longer than context, 4 tokens, and are dropped, as no answer is left" in caplog.text
    old = [[-100, -100, 97, 98], [99, 256], [-100, 97, 256], *pieces, *fitting]
    assert targets(path, 4, packing=False, defaults="v0.1") == old


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "p"}, "has no key 'completion', only 'prompt'"),
        ({"prompt": "p", "completion": None}, "'completion' is null"),
        ({"prompt": "p", "completion": "c", "text": "pc"}, "Set task_args.text_field to text or [prompt, completion]"),
        ({"prompt": [QUESTION], "completion": "a"}, "'completion' is a string, not a list of messages"),
        ({"messages": "[]"}, "not a list of messages"),
        ({"messages": [{"who": "human", "value": "q"}]}, "messages[0] is no message"),
        ({"messages": [QUESTION, ANSWER | {"content": None}]}, "'messages[1].content' is null"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "messages[1].weight is 0.5"),
        ({"messages": [QUESTION | {"content": [{"type": "image"}]}, ANSWER]}, "only text is read"),
        ({"messages": [QUESTION, ANSWER | {"tool_calls": [{}]}]}, "no list of named functions"),
        ({"messages": [QUESTION, ANSWER], "tools": "search"}, "'tools' is no list of named functions"),
        ({"messages": [QUESTION]}, "nothing to learn"),
        ({"messages": [QUESTION, ANSWER]}, "the built-in model has no chat template"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "fine"}}\n{json.dumps(record)}')
    with pytest.raises(InputError, match=r"data\.jsonl:2: ") as caught:
        targets(tmp_path / "data.jsonl")
    assert message in str(caught.value)


@pytest.mark.parametrize("text_field", [[], ["a"], ["a", "a"]])
def test_text_field_is_one_name_or_two(text_field):
    with pytest.raises(InputError, match="Give one name, or two"):
        make_task(context=8, text_field=text_field)
