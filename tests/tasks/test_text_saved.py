"""Folders that `save_to_disk` wrote, and Arrow files, give the rows of the same records in JSON Lines."""

import json
import shutil

import datasets
import pyarrow
import pyarrow.feather
import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task
from samerun.text.documents import Notes
from samerun.text.opening import DataFile
from samerun.text.records import Reading, read_documents


def records(name, count=6):
    return [{"text": f"{name} number {number} ü\n" * (number % 3 + 1), "id": number} for number in range(count)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else "".join(f"{json.dumps(one)}\n" for one in content))
    return path


def save(folder, *splits, shards=2):
    sets = {name: datasets.Dataset.from_list(records(name)) for name in splits}
    datasets.DatasetDict(sets).save_to_disk(folder, num_shards=dict.fromkeys(splits, shards))
    return folder


def rows(data, **arguments):
    """The training rows and the validation rows, each with their fingerprint."""
    task = make_task(data=data, context=32, **arguments)
    scored = task.val_data.values() if isinstance(task.val_data, dict) else filter(None, [task.val_data])
    return [
        (part.samerun_fingerprint, [part[index]["targets"].tolist() for index in range(len(part))])
        for part in (task.train_data, *scored)
    ]


@pytest.fixture
def plain(tmp_path):
    return lambda name: write(tmp_path / "plain" / f"{name}.jsonl", records(name))


@pytest.mark.parametrize("part", ["", "*", "*.arrow"])
def test_only_a_datasets_own_shards_are_read(tmp_path, plain, part):
    folder = tmp_path / "saved"
    datasets.Dataset.from_list(records("old")).save_to_disk(tmp_path / "old", num_shards=2)
    datasets.Dataset.from_list(records("new")).save_to_disk(folder, num_shards=3)
    shutil.copy(tmp_path / "old/data-00001-of-00002.arrow", folder)
    shutil.copytree(tmp_path / "old", folder / "sample")
    datasets.load_from_disk(folder).map(lambda record: {"text": "mapped"}).shuffle(0)
    assert len(list(folder.glob("cache-*.arrow"))) == 2
    assert rows(folder / part) == rows(plain("new"))


@pytest.mark.parametrize("part", ["", "*", "**/*.arrow"])
def test_a_dataset_dict_trains_on_train_and_scores_validation(tmp_path, plain, part):
    folder = save(tmp_path / "saved", "test", "validation", "train")
    assert rows(folder / part) == rows(plain("train"), val_data=plain("validation"))


def test_the_other_splits_of_a_dataset_dict_are_left_out(tmp_path, plain):
    save(tmp_path / "saved", "dev")  # an earlier save, whose folder stays
    folder = save(tmp_path / "saved", "train", "test", "unsupervised")
    assert rows(folder) == rows(plain("train"))
    assert rows(folder, val_data=folder / "test") == rows(plain("train"), val_data=plain("test"))


def test_a_dataset_dict_in_val_data_gives_its_validation_split(tmp_path, plain):
    folder = save(tmp_path / "saved", "train", "validation", "test")
    assert rows(folder, val_data=folder) == rows(plain("train"), val_data=plain("validation"))
    assert rows(folder, val_share=0.3) == rows(plain("train"), val_share=0.3)
    mixed = rows({folder: 2, plain("web"): 1}, val_data={"saved": folder})
    assert mixed == rows({plain("train"): 2, plain("web"): 1}, val_data={"saved": plain("validation")})


def test_a_lone_split_is_the_data_unless_it_is_for_testing(tmp_path, plain):
    assert rows(save(tmp_path / "one", "full")) == rows(plain("full"))
    with pytest.raises(InputError, match="has no split named train"):
        rows(save(tmp_path / "two", "test"))


def test_unclear_splits_are_refused_with_globs_that_work(tmp_path, plain):
    folder = save(tmp_path / "saved", "train_sft", "train_gen")
    with pytest.raises(InputError, match=r"no split named train.*train_sft \((.*?)\)") as refusal:
        rows(folder)
    assert rows(str(refusal.value).split("train_sft (")[1].partition(")")[0]) == rows(plain("train_sft"))
    with pytest.raises(InputError, match="no split named validation"):
        rows(plain("web"), val_data=save(tmp_path / "other", "train", "test"))
    write(tmp_path / "both/more.jsonl", records("more"))
    with pytest.raises(InputError, match=r"holds a DatasetDict and other data, such as .*more.jsonl"):
        rows(save(tmp_path / "both/saved", "train").parent)


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("train/data-00001-of-00002.arrow", None, "data-00001-of-00002.arrow is missing"),
        ("test/state.json", None, "test/state.json is missing"),
        ("train/state.json", 20, "state.json is not as save_to_disk writes it"),
        ("train/data-00001-of-00002.arrow", -40, "not an intact Arrow file"),
        ("train/data-00001-of-00002.arrow", 0, "not an intact Arrow file"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, kept, message):
    file = save(tmp_path / "saved", "train", "test") / name
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=message) as refusal:
        rows(tmp_path / "saved")
    assert refusal.value.setting == "task_args.data"


def test_arrows_file_format_is_read_too(tmp_path, plain):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records("many")), tmp_path / "a.arrow", chunksize=4)
    assert rows(tmp_path / "a.arrow") == rows(plain("many"))


@pytest.mark.parametrize("mixed_types", [None, "use_json"])
def test_chats_whose_messages_differ_in_their_keys_are_as_in_json_lines(tmp_path, mixed_types):
    calls = [{"type": "function", "function": {"name": name, "arguments": {name: 1}}} for name in "ab"]
    answers = [{"content": "Hello."}, *({"content": "", "tool_calls": [call]} for call in calls)]
    chats = [{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", **one}]} for one in answers]
    datasets.Dataset.from_list(chats, on_mixed_types=mixed_types).save_to_disk(tmp_path)

    def messages(path, kind):
        return [chat.messages for chat in read_documents(DataFile(path), kind, Reading(), Notes())]

    expected = messages(write(tmp_path / "chats.jsonl", chats), "jsonl")
    assert messages(tmp_path / "data-00000-of-00001.arrow", "arrow") == expected
