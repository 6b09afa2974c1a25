"""Config files as people write and save them."""

import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import samerun
from samerun.cli.code import bind_arguments
from samerun.cli.schema import schema
from samerun.config.duration import Duration
from samerun.config.files import ConfigSource, as_data, as_yaml
from tests.commands import ROOT

YAML_TEXT = """\
task: tâche.py:make
task_args: {rate: 1e-4, country: no}

duration: 10 steps
batch:
  size: 8
optimizer:
  lr: 1e-4
  args: {tiny: 1e-8}
init: {path: ../weights.pt}
"""
TOML_TEXT = """\
task = "tâche.py:make"
task_args = {rate = 1e-4, country = "no"}
duration = "10 steps"

[batch]
size = 8
[optimizer]
lr = 1e-4
args.tiny = 1e-8
[init]
path = "../weights.pt"
"""
JSON_TEXT = json.dumps(YAML(typ="safe").load(YAML_TEXT), indent="\t", ensure_ascii=False)


def load(folder, name, content, *overrides):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ConfigSource(path, overrides).load()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML_TEXT), ("a.TOML", TOML_TEXT), ("a.json", JSON_TEXT)])
def test_every_format_and_way_of_saving_gives_the_same_settings(name, text, encoding, newline, tmp_path):
    config = load(tmp_path, name, text.replace("\n", newline).encode(encoding))
    assert config.task == f"{tmp_path}/tâche.py:make"
    assert config.task_args == {"rate": 1e-4, "country": "no"}
    assert (config.optimizer.lr, config.optimizer.args, config.batch.size) == (1e-4, {"tiny": 1e-8}, 8)
    assert (config.run_dir, config.init.path) == (tmp_path / "runs" / "a", tmp_path.parent / "weights.pt")


def test_overrides_are_yaml_and_their_paths_start_here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    overrides = "optimizer.lr=3e-4", "ema.decay=0.9", "optimizer.freeze=*head*", "run_dir=2024", "task_args.n=[1, 2]"
    config = load(tmp_path, "a.yaml", YAML_TEXT, *overrides)
    assert (config.optimizer.lr, config.ema.decay, config.optimizer.freeze) == (3e-4, 0.9, ["*head*"])
    assert (config.run_dir, config.task_args["n"]) == (tmp_path / "here" / "2024", [1, 2])


def test_resolved_config_reads_back_as_itself(tmp_path):
    config = load(tmp_path, "a.yaml", YAML_TEXT)
    config.run_dir.mkdir(parents=True)
    assert as_data(load(config.run_dir, "config.yaml", as_yaml(config))) == as_data(config)


SHORT = "task: t.py:make\nduration: 10 steps\nbatch: {size: 8}\n"


def test_words_are_read_in_any_spelling_and_the_users_text_stays_text(tmp_path):
    text = SHORT + (
        "compile: yes\nprecision: BF16\ndata: {shuffle: No, on_error: Skip}\nschedule: {name: Cosine}\n"
        "parallel: {activation_checkpointing: on, param_dtype: FP16}\nresume: {accept_changes: yes}\n"
        "optimizer: {freeze: no, args: {amsgrad: no}}\nphases: {no: {clip: {mode: AGC, value: 1}}}\n"
        "log: {mlflow: {experiment: no}, wandb: {name: no}}\ntask_args: {a: no, b: BF16}\n"
    )
    config = load(tmp_path, "a.yaml", text, "tf32=off", "batch.micro=Auto")
    assert (config.compile, config.tf32, config.data.shuffle, config.resume.accept_changes) == (
        True,
        False,
        False,
        True,
    )
    assert (config.precision, config.parallel.param_dtype, config.data.on_error) == ("bf16", "fp16", "skip")
    assert (config.batch.micro, config.randomness, config.schedule.name) == ("auto", "sample", "cosine")
    assert (config.parallel.activation_checkpointing, config.optimizer.args) == (True, {"amsgrad": False})
    assert config.recipe_of("no").clip.mode == "agc"
    assert (config.optimizer.freeze, config.log.mlflow.experiment, config.log.wandb) == (["no"], "no", {"name": "no"})
    assert config.task_args == {"a": "no", "b": "BF16"}


def test_a_task_argument_is_a_flag_only_where_the_function_says_so(tmp_path):
    def make(country: str, anything, pretrained: bool | None = None, augment=True):
        pass

    config = load(tmp_path, "a.yaml", SHORT + "task_args: {country: no, anything: no, pretrained: yes, augment: no}")
    arguments, recorded = bind_arguments(make, config, ConfigSource(tmp_path / "a.yaml"))
    assert arguments == recorded == {"country": "no", "anything": "no", "pretrained": True, "augment": False}


@pytest.mark.parametrize(("text", "seconds"), [("30 min", 1800), ("5 mins", 300), ("2h", 7200), ("90 s", 90)])
def test_units_of_time_may_be_short(tmp_path, text, seconds):
    config = load(tmp_path, "a.yaml", f"{SHORT}checkpoint: {{every: {text}}}")
    assert Duration.parse(config.checkpoint.every).seconds == seconds


@pytest.mark.parametrize(
    ("text", "amounts"),
    [("10.000 steps", [10_000, 10]), ("1.500 epochs", [1500, 1.5]), ("2.125 samples", [2125, 2.125])],
)
def test_a_point_that_may_mark_thousands_is_refused_with_both_readings(tmp_path, text, amounts):
    with pytest.raises(samerun.InputError, match=r"a\.yaml:2: duration .* thousands or decimals") as error:
        load(tmp_path, "a.yaml", SHORT.replace("10 steps", text))
    offered = [load(tmp_path, "a.yaml", SHORT, f"duration={way}").duration for way in str(error.value).split('"')[1::2]]
    assert [Duration.parse(way).amount for way in offered] == amounts


@pytest.mark.parametrize("text", ["0.001 epochs", "1.5 epochs", "1.125 epochs", "1.024M samples", "12.500%"])
def test_plain_decimals_are_read(tmp_path, text):
    config = load(tmp_path, "a.yaml", f"{SHORT}eval: {{every: {text}}}\nclip: {{value: 1.000}}\nseed: 2.0")
    assert (config.eval.every, config.clip.value, config.seed) == (text, 1, 2)


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_dotted_keys_join_their_sections_and_the_users_keys_keep_their_dots(tmp_path, name):
    settings = {"task": "t.py:make", "duration": "1 step", "batch.size": 8, "batch": {"micro": 2}, "optimizer.lr": 1}
    settings |= {"init.path": "w.pt", "init.rename": {"a.b": "c"}, "task_args.data": {"a.jsonl": 3}}
    settings |= {"checkpoint": {"best.keep": 2}, "phases": {"v1.0": {"optimizer.lr": 2}}}
    config = load(tmp_path, name, json.dumps(settings), "optimizer.lr=3")
    assert (config.batch.size, config.batch.micro, config.optimizer.lr, config.checkpoint.best.keep) == (8, 2, 3, 2)
    assert (config.init.path, config.init.rename) == (tmp_path / "w.pt", {"a.b": "c"})
    assert (config.task_args, config.recipe_of("v1.0").optimizer.lr) == ({"data": {"a.jsonl": 3}}, 2)


@pytest.mark.parametrize(
    "override",
    ["task_args.a=" + "[" * 3000 + "]" * 3000, "seed=" + "{a: " * 3000, "task_args" + ".a" * 3000 + "=1"],
    ids=["list", "mapping", "key"],
)
def test_an_override_that_nests_too_deep_gets_a_short_message(tmp_path, override):
    with pytest.raises(samerun.InputError, match=r"^The override .{1,60} deeper than the 32 levels"):
        load(tmp_path, "a.yaml", SHORT, override)


LAUGHS = "a: &a [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '*a'] * 9)}]\n" for n in range(9)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML_TEXT.replace("size: 8", "size: 8\n  micro: 3"), "a.yaml:7: batch.micro is 3"),
        ("a.toml", TOML_TEXT.replace("lr =", "lrr ="), "a.toml:8: optimizer.lrr is not a setting"),
        ("a.yaml", YAML_TEXT + "duration: 1 step\n", 'a.yaml:11: found duplicate key "duration"'),
        ("a.json", '{"seed": 1,\n"seed": 2}', 'a.json:2: found duplicate key "seed"'),
        ("a.toml", "seed = 1\nseed = 2\n", "line 2"),
        ("a.yaml", YAML_TEXT.replace("  size", "\tsize"), "a.yaml:6: this line is indented with a tab"),
        ("a.yaml", "optimizer:\n  freeze: [*head]\n", "Put a pattern that starts with * in quotes"),
        ("a.json", '{"seed": 1,\n}', "a.json:"),
        ("a.yaml", YAML_TEXT.encode("latin-1"), "a.yaml:1: this is not UTF-8 text"),
        ("a.yaml", "seed: 1\n---\nseed: 2", "a.yaml:2: a second YAML document"),
        ("a.yaml", "", "holds no settings"),
        ("a.ini", YAML_TEXT, "ends in .yaml, .toml or .json"),
        ("a.yaml", "seed: !!python/object/apply:os.getcwd []", "a.yaml:1: could not determine a constructor"),
        ("a.yaml", "#" * 300_000, "larger than the 256 KiB"),
        ("a.yaml", "a: " + "[" * 50 + "]" * 50, "deeper than the 32 levels"),
        ("a.json", "[" * 100_000, "deeper than the 32 levels"),
        ("a.yaml", LAUGHS, "more than the 20 aliases"),
        ("a.yaml", "a: &a [*a]", "deeper than the 32 levels"),
        ("a.yaml", "? task_args" + ".a" * 3000 + "\n: 1", "deeper than the 32 levels"),
        ("a.yaml", SHORT + "batch.size: 4", "batch.size is set twice"),
        ("a.yaml", SHORT + "seed: 1\nbatch.micro: 3", "a.yaml:5: batch.micro is 3"),
        ("a.yaml", SHORT + "seed.a: 1\nseed: 1", "seed is no group of settings"),
        ("a.yaml", SHORT.replace("8", "2.000"), "Write 2000 or 2."),
        ("a.yaml", SHORT + "checkpoint: {every: 30m}", "m is no unit"),
        ("a.yaml", "```yaml\n" + SHORT + "```", "a.yaml:1: this line is Markdown"),
        ("a.toml", "seed = 1\ntask =\xa0'a'", "a.toml:2: this line has a no-break space"),
        ("a.json", '// mine\n{"seed": 1}', "JSON has no comments"),
    ],
    ids=range(27),
)
def test_broken_file_is_named_with_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(samerun.InputError) as error:
        load(tmp_path, name, content)
    assert message in str(error.value)


def test_schema_accepts_the_examples_and_finds_mistakes(capsys):
    schema()
    validator = jsonschema.Draft202012Validator(json.loads(capsys.readouterr().out))
    examples = [YAML(typ="safe").load(path) for path in (ROOT / "examples").rglob("*.yaml")]
    assert examples and all(map(validator.is_valid, examples))
    for mistake in ({"optimiser": {}}, {"batch": {"size": 0}}, {"precision": "fp8"}):
        assert not validator.is_valid(examples[0] | mistake)
