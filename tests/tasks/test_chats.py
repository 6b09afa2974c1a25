"""Chats under publishers' templates. The oracles are Transformers' rendering, and trl's own marks around answers."""

import json
import re
from datetime import datetime
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

from samerun import InputError
from samerun.tasks.language_model import export_folder, make_task
from tests.commands import output_of
from tests.tasks.templates import CALLS, CHATS, FIRST, FOLDER, NAMES, SECOND, TOOLS, encode, runs, tokenizer_for, turn
from tests.tasks.test_hugging_face import learned, load, save_model, save_tokenizer, write_records

SAMPLES = Path(__file__).parent / "samples"
PLAIN = "single", "several"
FIXED_DATE = datetime(2024, 7, 26)


def own_renderings(tokenizer, record):
    """Of the record as it is, with strings for nulls, and in parts: a template may take only one of these."""
    strings = [message | {"content": message["content"] or ""} for message in record["messages"]]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in strings]
    for messages in record["messages"], strings, parts:
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: FIXED_DATE):
                text = tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
        except Exception:
            continue
        yield text


def words(record, kind):
    return re.findall(rf"{kind}-[a-z]+", json.dumps(record))


def check(tokenizer, record):
    """Whether the record is trained on. It must then be right, and else have no whole rendering."""
    whole = [t for t in own_renderings(tokenizer, record) if all(word in t for word in words(record, "[AQ]"))]
    try:
        tokens, is_learned = encode(tokenizer, record)
    except InputError as error:
        assert re.search("chat template (refuses the record: .|leaves out the )", str(error))
        assert not [text for text in whole if "'text'" not in text]
        return False

    stretches, special = runs(tokenizer, tokens, is_learned), tokenizer.added_tokens_decoder
    text, last = tokenizer.decode(tokens), tokenizer.decode(tokens[-1:])
    opens_next_turn = last in ("<|user|>", "<|observation|>")  # on which GLM stops
    assert text in [own + stop for own in whole for stop in ("", last * opens_next_turn)]
    assert tokens == tokenizer(text, add_special_tokens=False)["input_ids"]
    answers = [text for is_answer, text in stretches if is_answer]
    messages = [message for message in record["messages"] if message["role"] == "assistant"]
    assert [sorted(words(answer, "A")) for answer in answers] == [sorted(words(m, "A")) for m in messages]
    for answer in answers:
        assert not words(answer, "Q")
        stop = tokenizer(answer.rstrip(), add_special_tokens=False)["input_ids"][-1]
        assert stop in special and special[stop].special and "start" not in special[stop].content, answer
    return True


@pytest.mark.slow
@pytest.mark.lengthy
def test_every_template_of_trl_is_right_or_refuses_with_the_reason():
    trained = dict.fromkeys(CHATS, 0)
    for name in NAMES:
        tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
        for case, record in CHATS.items():
            try:
                trained[case] += (is_trained := check(tokenizer, record))
                assert is_trained or case not in PLAIN
            except AssertionError as error:
                error.add_note(f"{name}, {case}")
                raise
    print(len(NAMES), trained)
    assert min(trained.values()) > len(NAMES) / 4


@pytest.mark.parametrize("name", ["llama3_2", "qwen2_5", "gemma3", "mistral", "phi4", "gptoss", "smollm2", "cohere"])
def test_the_mask_is_that_of_trls_generation_marks(name):
    marked = tokenizer_for((FOLDER / f"{name}_training.jinja").read_text())
    theirs = marked.apply_chat_template(FIRST + SECOND, return_dict=True, return_assistant_tokens_mask=True)
    ours = runs(marked, *encode(marked, {"messages": FIRST + SECOND}))
    expected = runs(marked, theirs["input_ids"], theirs["assistant_masks"])
    assert [text.strip() for is_answer, text in ours if is_answer] == [
        t.strip() for is_answer, t in expected if is_answer
    ]


def answers(name, record):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text() if name in NAMES else name)
    return [text for is_answer, text in runs(tokenizer, *encode(tokenizer, record)) if is_answer]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["A-one.<|im_end|>\n", "<think>\n\n</think>\n\nA-two.<|im_end|>\n"]),
        ("qwen3_thinking_2507", ["A-one.<|im_end|>\n", "\n</think>\n\nA-two.<|im_end|>\n"]),
        ("qwen3_5_nothink", ["A-one.<|im_end|>\n", "A-two.<|im_end|>\n"]),
        ("glm4_7", ["</think>A-one.<|user|>", "</think>A-two.<|user|>"]),
        ("llama3_1_v2", ["A-one.<|eot_id|>", "A-two.<|eot_id|>"]),
    ],
)
def test_templates_that_write_a_last_turn_otherwise(name, expected):
    assert answers(name, CHATS["several"]) == expected


def test_each_of_three_turns_is_learned_with_its_end(tmp_path):
    template, chat = (SAMPLES / "last_turn.jinja").read_text(), {"messages": FIRST + SECOND + FIRST}
    assert answers(template, chat) == ["A-one.<done>", "A-two.<done>", "A-one.<eos>"]
    save_tokenizer(folder := save_model(tmp_path / "model", max_position_embeddings=256), template)
    [(_, text)] = learned(folder, write_records(tmp_path / "a.jsonl", [chat]), 256)
    assert text == "A-one.<done>A-two.<done>A-one.</s>"


def test_the_date_is_fixed():
    tokenizer = tokenizer_for((FOLDER / "llama3_2.jinja").read_text())
    assert tokenizer.decode(encode(tokenizer, CHATS["single"])[0]) == tokenizer.apply_chat_template(
        FIRST, tokenize=False, date_string="26 Jul 2024"
    )


def test_arguments_that_are_json_text_are_not_encoded_twice():
    call = CALLS[0] | {"function": {"name": "tide", "arguments": '{"port": "A-port"}'}}
    record = {"tools": json.dumps(TOOLS), "messages": [FIRST[0], turn("assistant", None, tool_calls=[call])]}
    assert answers("qwen2_5", record) == answers("qwen2_5", CHATS["last call"])


@pytest.mark.parametrize("content", ["user", "assistant", "<", "<b>", "think", " A-one. \n", ""])
def test_an_answer_may_look_like_its_template(content):
    chat = {"messages": [FIRST[0], turn("assistant", content), *SECOND]}
    assert answers("qwen3_thinking_2507", chat)[0] == f"{content}<|im_end|>\n"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("qwen"), max_position_embeddings=2048, eos_token_id=257)
    tokenizer_for((FOLDER / "qwen3.jinja").read_text()).save_pretrained(folder)
    return folder


def rendered(folder, messages, **options):
    return load(folder)[1].apply_chat_template(messages, tokenize=False, **options).removesuffix("\n")


@pytest.mark.parametrize("as_parquet", [False, True])
def test_tools_nulls_parts_and_weights(qwen, tmp_path, as_parquet):
    path = SAMPLES / "tools.jsonl"
    first, second = map(json.loads, path.read_text().splitlines())
    second["messages"][0]["content"] = "3 + 3?"
    if as_parquet:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([first, second]), path := tmp_path / "a.parquet")
    first["messages"][1]["content"], thought = "", "<think>\n\n</think>\n\n"
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call><|im_end|>\n'
    assert learned(qwen, path, 2048) == [
        (rendered(qwen, first["messages"], tools=first["tools"]), f"{call}{thought}At 14:05.<|im_end|>\n"),
        (rendered(qwen, second["messages"]), f"{thought}Six.<|im_end|>\n"),
    ]


def test_sharegpt_and_alpaca_are_chats(qwen):
    chats = [
        [turn("system", "Answer briefly."), turn("user", "Capital of Peru?"), turn("assistant", "Lima.")],
        [turn("user", "2 + 2?"), turn("assistant", "Four.")],
        [turn("user", "Add these.\n\n12 and 19"), turn("assistant", "31")],
        [turn("user", "Name a colour."), turn("assistant", "Teal.")],
    ]
    seen = [text for text, _ in learned(qwen, [SAMPLES / "sharegpt.json", SAMPLES / "alpaca.json"], 2048)]
    assert seen == [rendered(qwen, chat) for chat in chats]


def test_thoughts_that_a_template_drops_from_the_past_are_counted(qwen, tmp_path, caplog):
    chat = {"messages": [FIRST[0], FIRST[1] | {"reasoning_content": "Hm"}, *SECOND]}
    for _ in "made", "cached":
        caplog.clear()
        learned(qwen, write_records(tmp_path / "a.jsonl", [CHATS["single"], chat, chat]), 2048)
        assert re.search(r"2 chat\(s\) have reasoning in earlier turns.*a\.jsonl:2", caplog.text)


@pytest.mark.parametrize(
    ("name", "case", "what"),
    [
        ("llama3", "tools", "tools"),
        ("lfm2_v3", "tools", r"tool call of message 2 \(assistant\)"),
        ("deepseek_r1_distill", "inline thoughts", "reasoning of message 2"),
    ],
)
def test_a_template_that_drops_a_part_is_an_error(name, case, what):
    with pytest.raises(InputError, match=f"leaves out the {what}"):
        answers(name, CHATS[case])


def test_rendered_text_has_one_start_and_one_end(tmp_path):
    records = [{"text": "<s>red</s>"}, {"text": "<s>red</s>\n"}, {"prompt": "<s>the", "completion": " cat</s>"}]
    assert learned(save_model(tmp_path / "model"), write_records(tmp_path / "a.jsonl", records)) == [
        ("<s>red", "red</s>"),
        ("<s>red</s>", "red</s>\n"),
        ("<s>the cat", " cat</s>"),
    ]


def test_an_export_stops_at_the_end_of_a_turn(tmp_path):
    folder = save_model(tmp_path / "base")
    model, tokenizer = load(folder)
    export_folder({"model": str(folder)}, model.state_dict(), tmp_path / "out")
    assert load(tmp_path / "out")[0].generation_config.eos_token_id == [1, tokenizer.convert_tokens_to_ids("<|end|>")]


def test_an_export_stops_after_a_call_too(tmp_path):
    folder = save_model(tmp_path / "base")
    (tokenizer := tokenizer_for((FOLDER / "gptoss.jinja").read_text())).save_pretrained(folder)
    export_folder({"model": str(folder)}, load(folder)[0].state_dict(), tmp_path / "out")
    stops = load(tmp_path / "out")[0].generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops[1:]) == ["<|return|>", "<|call|>"]


def test_a_template_that_ends_no_answer_with_a_special_token_gets_a_warning(tmp_path, caplog):
    template = (FOLDER / "qwen2_5.jinja").read_text()
    save_tokenizer(folder := save_model(tmp_path / "model", max_position_embeddings=2048), template)
    learned(folder, write_records(tmp_path / "a.jsonl", [CHATS["single"]]), 2048)
    export_folder({"model": str(folder)}, load(folder)[0].state_dict(), tmp_path / "out")
    assert "end their answer with no" in caplog.text and "ends an answer" in caplog.text


def test_an_unknown_role_is_refused_unless_the_template_names_it():
    template, chat = (SAMPLES / "last_turn.jinja").read_text(), {"messages": [*FIRST, turn("asistant", "x"), *SECOND]}
    with pytest.raises(InputError, match=r"the role 'asistant'.*Did you mean assistant"):
        answers(template, chat)
    assert answers(template + "{% set known = ['asistant'] %}", chat) == ["A-one.<done>", "A-two.<eos>"]


def test_openais_older_calls_are_calls():
    call, result = turn("assistant", None, function_call=CALLS[0]["function"]), turn("function", "Q-result")
    record = {"functions": [TOOLS[0]["function"]], "messages": [FIRST[0], call, result, FIRST[1]]}
    tokenizer = tokenizer_for((FOLDER / "qwen3.jinja").read_text())
    assert encode(tokenizer, record) == encode(tokenizer, CHATS["tools"])


def test_a_pair_is_dropped_whole(qwen, tmp_path, caplog):
    pairs = [{"prompt": "p", "chosen": "a", "rejected": answer} for answer in ("b" * 30, "c")]
    path = write_records(tmp_path / "a.jsonl", pairs)
    [rows] = make_task(model=qwen, data=path, context=16, val_share=0, dpo={"beta": 0.1}, overlong="drop").train_data
    assert [load(qwen)[1].decode(row["tokens"]) for row in rows] == ["pa", "pc"]
    assert "1 record(s) are longer than context" in caplog.text


def test_plan_shows_what_the_loss_counts(qwen, tmp_path):
    write_records(tmp_path / "a.jsonl", [CHATS["single"]])
    task_args = {"model": str(qwen), "data": {"a.jsonl": 1}, "context": 64, "val_share": 0}
    settings = {"task": "language-model", "task_args": task_args, "duration": "1 step", "batch": {"size": 1}}
    (tmp_path / "c.yaml").write_text(json.dumps(settings))
    output = output_of("plan", tmp_path / "c.yaml")
    assert r"Q-one?<|im_end|>\n<|im_start|>assistant\n«<think>\n\n</think>\n\nA-one.<|im_end|>\n»" in output
