"""Each field that bears on an answer is used or refused. The oracle is the chat or prompt that the record means."""

import csv
import json
import re

import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task
from tests.tasks.templates import tokenizer_for, turn
from tests.tasks.test_hugging_face import save_model, write_records

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
ASK, SAY, SYSTEM = turn("user", "Q?"), turn("assistant", "A."), turn("system", "Be brief.")
AGAIN = [turn("user", "Sure?"), turn("assistant", "Yes.")]
PLAIN = {"prompt": "Q?", "completion": "A."}
METADATA = {"id": 7, "source": "web", "url": "https://a.example", "score": 0.5, "label": 0, "meta": {"input": "x"}}
DPO = {"dpo": {"beta": 0.1}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024, eos_token_id=257)
    (tokenizer := tokenizer_for(TEMPLATE)).save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture
def seen(model, tmp_path, caplog):
    """Each row's text with the part that is learned, for a file or a list of records. Nothing may be warned of."""
    folder, tokenizer = model

    def shown(row):
        text = tokenizer.decode(
            [*row["tokens"].tolist(), *(token for token in row["targets"][-1:].tolist() if token >= 0)]
        )
        return text, tokenizer.decode(row["targets"][row["targets"] >= 0])

    def rows(data, **arguments):
        data = write_records(tmp_path / "a.jsonl", data) if isinstance(data, list) else data
        task = make_task(model=folder, data=data, context=1024, packing=False, val_share=0, **arguments)
        assert not caplog.text or arguments.get("empty_answers") == "drop"
        samples = (task.train_data[index] for index in range(len(task.train_data)))
        return [shown(row) for sample in samples for row in (sample if "dpo" in arguments else [sample])]

    return rows


def chat(*messages, first=0):
    text = "".join(f"<|turn|>{message['role']}:{message['content']}<|end|>" for message in messages)
    return text, "".join(f"{m['content']}<|end|>" for m in messages[first:] if m["role"] == "assistant")


def test_fields_are_used_however_they_are_spelled(seen):
    with_input = chat(turn("user", "Q?\n\nfacts"), SAY)
    cases = [
        ({"Instruction": "Q?", "Input": "facts", "OUTPUT": "A."}, with_input),
        ({"instruction": "Q?", "context": "facts", "response": "A.", "category": "qa"}, with_input),
        ({"instruction": "Q?\n\nfacts", "context": "facts", "output": "A."}, with_input),
        ({"instruction": "Q?", "input": float("nan"), "output": "A."}, chat(ASK, SAY)),
        *(({key: "Be brief.", "messages": [ASK, SAY]}, chat(SYSTEM, ASK, SAY)) for key in ("System", "system_prompt")),
        ({"System Prompt": "Be brief.", "messages": [SYSTEM, ASK, SAY]}, chat(SYSTEM, ASK, SAY)),
        ({"Messages": [{"Role": "User", "Content": "Q?"}, turn(" ASSISTANT", "A.")]}, chat(ASK, SAY)),
        ({"messages": [turn("human", "Q?"), turn("model", "A.")]}, chat(ASK, SAY)),
        ({"conversations": [{"From": "Human", "Value": "Q?"}, {"from": "GPT", "value": "A."}]}, chat(ASK, SAY)),
        ({"messages": json.dumps([ASK, SAY])}, chat(ASK, SAY)),
        ({"text": None, "messages": [ASK, SAY]}, chat(ASK, SAY)),
        *(
            ({"messages": [ASK, SAY | switch, *AGAIN]}, chat(ASK, SAY, *AGAIN, first=2))
            for switch in ({"loss": False}, {"Weight": 0}, {"train": "false"}, {"masked": True})
        ),
        ({"messages": [ASK, SAY | {"loss": True}], "label": True, "weight": 1}, chat(ASK, SAY)),
    ]
    records, expected = zip(*cases, strict=True)
    assert seen(list(records)) == list(expected)


def test_metadata_and_repeats_need_no_setting(seen):
    records = [
        {"text": "All of it", "image": "a.png"} | METADATA | {"label": False},
        PLAIN | METADATA | {"context": "", "input": None, "question": "Q?"},
        {"messages": [ASK, SAY], "prompt": "Q? ", "answer": 42, "images": []} | METADATA,
    ]
    assert seen(records) == [("All of it<eos>", "ll of it<eos>"), ("Q?A.<eos>", "A.<eos>"), chat(ASK, SAY)]


@pytest.mark.parametrize(
    ("record", "extra"),
    [
        (PLAIN, {"Input": "facts"}),
        (PLAIN, {"system_prompt": "Be brief."}),
        (PLAIN, {"label": False}),
        (PLAIN, {"weight": 0}),
        ({"messages": [ASK, SAY]}, {"context": "facts"}),
        ({"messages": [ASK, SAY]}, {"images": ["a.png"]}),
        ({"messages": [ASK, SAY]}, {"Label": "False"}),
        ({"messages": [SYSTEM, ASK, SAY]}, {"system": "Be long."}),
        ({"messages": [ASK, SAY, AGAIN[0]]}, {"response": "Yes."}),
        ({"instruction": "Q?", "input": "facts", "output": "A."}, {"Input": "other facts"}),
        ({"prompt": "Q?", "chosen": "A.", "rejected": "B."}, {"system": "Be brief."}),
    ],
)
def test_a_field_that_would_not_be_read_is_refused_until_it_is_ignored(seen, record, extra):
    [name], arguments = extra, DPO if "chosen" in record else {}
    with pytest.raises(InputError, match=rf"(?si)a\.jsonl:1: the record has '{name}'.*task_args\.ignore_fields"):
        seen([record | extra], **arguments)
    assert seen([record | extra], ignore_fields=[name], **arguments) == seen([record], **arguments)


def test_the_settings_that_a_refusal_offers_work(seen):
    def offered(record, **arguments):
        with pytest.raises(InputError) as caught:
            seen([record], **arguments)
        return re.search(r"\[(\w+(, \w+)+)\]", str(caught.value))[1].split(", ")

    record = {"question": "Q?", "context": "facts", "answer": "A."}
    fields = offered(record, text_field=["question", "answer"])
    assert seen([record, record | {"context": None}], text_field=fields) == [
        ("facts\n\nQ?A.<eos>", "A.<eos>"),
        ("Q?A.<eos>", "A.<eos>"),
    ]
    for record in {"text": "Q?", "completion": "A."}, {"prompt": "Q?", "text": "A."}:
        assert seen([record], text_field=offered(record)) == [("Q?A.<eos>", "A.<eos>")]
        assert seen([record], text_field="text") == seen([{"text": record["text"]}])
    record = {"text": "### Q? ### A.", "instruction": "Q?", "output": "A."}
    offered(record)
    assert seen([record], ignore_fields="text") == [chat(ASK, SAY)]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"mask": True}, "mask is True"),
        ({"loss_scale": 2}, "loss_scale is 2"),
        ({"train": True}, "not the assistant's"),
    ],
)
def test_a_switch_on_a_message_that_cannot_be_followed_is_refused(seen, extra, message):
    with pytest.raises(InputError, match=message):
        seen([{"messages": [ASK | extra, SAY]}])


@pytest.mark.parametrize(
    ("record", "kept"),
    [
        (PLAIN | {"completion": " "}, ("Q? <eos>", " <eos>")),
        ({"instruction": "Q?", "output": ""}, chat(ASK, turn("assistant", ""))),
    ],
)
def test_an_empty_answer_is_refused_dropped_or_kept(seen, caplog, record, kept):
    with pytest.raises(InputError, match=r"a\.jsonl:2: the record has an empty answer"):
        seen([PLAIN, record])
    assert seen([record], empty_answers="keep") == seen([record], defaults="v0.1") == [kept]
    assert seen([PLAIN, record], empty_answers="drop") == [("Q?A.<eos>", "A.<eos>")]
    assert "1 record(s) have an empty answer" in caplog.text


def test_an_answer_to_a_null_instruction_is_refused(seen):
    with pytest.raises(InputError, match="'instruction' is null"):
        seen([{"instruction": None, "input": "", "output": "A."}])
    assert seen([{"instruction": None, "input": "Q?", "output": "A."}]) == [chat(ASK, SAY)]


def test_a_stored_run_reads_records_as_v0_1_did(seen, tmp_path):
    """The expected values are those that the release gives."""
    as_typed = [turn("human", "Q?"), turn("model", "A."), turn("narrator", "Later."), *AGAIN]
    cases = [
        (PLAIN | {"context": "facts"}, ("Q?A.<eos>", "A.<eos>")),
        ({"instruction": "Q?", "Input": "facts", "context": "facts", "output": "A."}, chat(ASK, SAY)),
        ({"messages": [ASK, SAY | {"loss": False}], "system_prompt": "Be brief."}, chat(ASK, SAY)),
        ({"messages": as_typed}, chat(*as_typed)),
        ({"prompt": repr([ASK]), "completion": repr([SAY])}, (f"{[ASK]}{[SAY]}<eos>", f"{[SAY]}<eos>")),
    ]
    records, expected = zip(*cases, strict=True)
    assert seen(list(records), defaults="v0.1") == list(expected)

    (table := tmp_path / "a.csv").write_text("Instruction,Input,Context,Output\nQ?,facts,more,A.")
    assert seen(table, defaults="v0.1") == [chat(turn("user", "Q?\n\nfacts"), SAY)]

    pair = {"prompt": "Q?", "chosen": [ASK, SAY, *AGAIN], "rejected": [ASK, turn("assistant", "No."), *AGAIN]}
    assert seen([pair], defaults="v0.1", **DPO) == [chat(*pair[key], first=3) for key in ("chosen", "rejected")]


@pytest.mark.parametrize("spell", [json.dumps, repr], ids=["json", "pandas"])
def test_chats_in_the_cells_of_a_table_are_chats(seen, tmp_path, spell):
    def table(**cells):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([cells, [c if isinstance(c, str) else spell(c) for c in cells.values()]])
        return tmp_path / "a.csv"

    assert seen(table(messages=[ASK, SAY], tools=[])) == [chat(ASK, SAY)]
    assert seen(table(prompt=[ASK], completion=[SAY])) == [chat(ASK, SAY)]
    assert seen(table(talk=[ASK, SAY]), text_field="talk") == [chat(ASK, SAY)]
    assert seen(table(prompt="Q?", chosen=[SAY], rejected=[AGAIN[1]]), **DPO) == [chat(ASK, SAY), chat(ASK, AGAIN[1])]
    staff = [{"name": "Ann", "role": "cook"}]
    assert seen(table(prompt="Q?", completion=staff))[0][1] == f"{spell(staff)}<eos>"
    with pytest.raises(InputError, match="'chosen' starts as a list of messages"):
        seen(table(prompt="Q?", chosen=spell([SAY])[:-4], rejected="B."), **DPO)


def calling(name, argument, value):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    tool = {"type": "function", "function": {"name": name, "parameters": schema}}
    return {"messages": [ASK, turn("assistant", "", tool_calls=[call])], "tools": [tool]}


def test_tools_that_went_through_a_table_are_as_they_were(seen, tmp_path):
    import datasets
    import pyarrow

    records = [calling("forecast", "town", "Oslo"), calling("timer", "minutes", None)]
    expected = seen(records)
    assert expected[1][1] == '{"name": "timer", "arguments": {"minutes": null}}<|end|>'
    table = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "datasets"))
    table.to_parquet(tmp_path / "a.parquet")
    assert seen(tmp_path / "a.parquet") == expected
    assert seen(padded := pyarrow.Table.from_pylist(records).to_pylist()) == expected
    assert '"town": null' in seen(padded, defaults="v0.1")[1][1]


@pytest.mark.parametrize(
    ("start", "chosen", "rejected"),
    [
        ([ASK], [SAY, *AGAIN], [turn("assistant", "No."), *AGAIN]),
        ([ASK, SAY, AGAIN[0]], [AGAIN[1]], [turn("assistant", "No.")]),
        ([turn("assistant", "Hello."), ASK], [SAY], [turn("assistant", "No."), *AGAIN]),
    ],
    ids=["first answer", "last answer", "greeting"],
)
def test_all_answers_of_a_pair_count_after_the_shared_start(seen, start, chosen, rejected):
    whole = {"chosen": start + chosen, "rejected": start + rejected}
    records = [{"prompt": start, "chosen": chosen, "rejected": rejected}, whole]
    records += [whole | {"prompt": prompt} for prompt in (start, "Q?", None)]
    expected = [chat(*start, *answer, first=len(start)) for answer in (chosen, rejected)]
    assert seen(records, **DPO) == expected * len(records)


def test_a_pair_needs_a_prompt_or_a_shared_start(seen):
    texts = {"chosen": "Human: Hi. Assistant: Hello", "rejected": "Human: Hi. Assistant: Hmm"}
    assert seen([texts], **DPO) == [(f"{text}<eos>", f" {text.split()[-1]}<eos>") for text in texts.values()]
    for record in {"chosen": "Yes", "rejected": "No"}, {"chosen": [SAY], "rejected": [AGAIN[1]]}:
        with pytest.raises(InputError, match="the pair has no 'prompt'"):
            seen([record | {"ask": "Q?"}], **DPO)
    with pytest.raises(InputError, match="has 'prompt', which the model would not see"):
        seen([{"prompt": [SYSTEM, ASK], "chosen": [ASK, SAY], "rejected": [ASK, AGAIN[1]]}], **DPO)
