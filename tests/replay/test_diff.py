"""`samerun diff`, on real runs."""

import json
import shutil
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import PIL
import pytest
import torch

import samerun
from samerun.cli.train import train as train_command
from samerun.errors import InputError
from samerun.paths import as_path
from samerun.tools.diff.account import Account
from tests import toys
from tests.commands import Command
from tests.runs import logged, make_trainer, train

FIXTURES = Path(__file__).parent.parent / "fixtures"
SETTINGS = {"duration": "12 steps", "precision": "fp32", "eval": {"every": "5 steps"}}


class Nudge(samerun.Hook):
    """Changes one weight after step 7."""

    def __init__(self, by):
        self._by = by

    def after_step(self, event):
        if event.step == 7:
            event.model.norm.bias.data[0] += self._by


def run(run_dir, layout="single", hooks=(), task=None, **settings):
    train(task or toys.tied_task(randomness=True), layout, hooks, run_dir=run_dir, **SETTINGS | settings)
    return as_path(run_dir)


def diff(first, second):
    account = Account.of(first, second)
    return json.loads(json.dumps(account.as_json(), allow_nan=False)), str(account)


def listed(result, shapes_result=True):
    return {one["key"]: one["values"] for one in result["differences"] if one["shapes_result"] is shapes_result}


def rewrite(run_dir, step, name, change):
    lines = logged(run_dir)
    line = next(line for line in lines if line["step"] == step)
    line[name] = change(line[name])
    (run_dir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return run(tmp_path_factory.mktemp("diff") / "base")


def test_a_run_that_was_stopped_and_logged_otherwise_is_the_same(base, tmp_path):
    class Clock(samerun.Hook):
        def after_step(self, event):
            event.log("id", id(self))

    first = run(tmp_path / "a", hooks=[Clock()], stop_after="4 steps", log={"every": "3 steps"})
    result, text = diff(base, first)
    assert (result["first_step"], result["compared_steps"], result["last_steps"]) == (None, 4, [12, 4])
    assert "end at steps 12 and 4" in text

    clocks = Clock(), Clock()
    run(first, hooks=clocks[:1], eval={"every": "3 steps"}, checkpoint={"keep": 1})
    result, text = diff(first, run(tmp_path / "b", hooks=clocks[1:]))
    assert (result["differences"], result["first_step"], result["bit_for_bit"]) == ([], None, True)
    assert "same bits in the 12 steps" in text


@pytest.mark.parametrize("layout", ["ddp=2", pytest.param("tp=2", marks=pytest.mark.lengthy)])
def test_it_sees_through_a_layout(base, tmp_path, layout):
    result, text = diff(base, other := run(tmp_path, layout))
    assert logged(other) != logged(base)
    assert (result["first_step"], result["blind_from"], listed(result)) == (None, None, {})
    assert listed(result, False)["layout"] == ["single", layout]
    assert "no more than rounding" in text


def test_it_names_another_release_of_pillow(base, tmp_path, monkeypatch):
    installed = PIL.__version__
    monkeypatch.setattr(PIL, "__version__", "99.0")
    result, _ = diff(base, run(tmp_path))
    assert listed(result, False)["versions.PIL"] == [installed, "99.0"]


@pytest.mark.lengthy
def test_bf16_under_fsdp(tmp_path):
    first, second = (run(tmp_path / name, name, precision="bf16") for name in ("single", "fsdp=2"))
    assert diff(first, second)[0]["first_step"] is None
    nudged = run(tmp_path / "nudged", hooks=[Nudge(30.0)], precision="bf16")
    assert diff(second, nudged)[0]["first_step"] == 8


@pytest.mark.parametrize(("layout", "by"), [("single", 1e-6), ("ddp=2", 1e-2)])
def test_one_changed_weight_is_found_at_its_step(base, tmp_path, layout, by):
    result, text = diff(base, other := run(tmp_path, layout, [Nudge(by)]))
    assert (result["first_step"], listed(result)) == (8, {})
    lines = [next(line for line in logged(one) if line["step"] == 8) for one in (base, other)]
    assert result["first_gap"]["values"] == [line[result["first_gap"]["name"]] for line in lines]
    assert "trainer.replay(8)" in text


def test_exact_runs_are_held_to_the_bit_across_layouts(tmp_path):
    first = run(tmp_path / "a", exact=True)
    assert diff(first, run(tmp_path / "b", "ddp=2", exact=True))[0]["first_step"] is None
    assert diff(first, run(tmp_path / "c", "ddp=2", [Nudge(1e-6)], exact=True))[0]["first_step"] == 8


def test_runs_stay_apart_by_rounding_after_one_was_on_another_layout(base, tmp_path):
    for layout, steps in ("single", 3), ("ddp=2", 6), ("single", 12):
        run(tmp_path, layout, stop_after=f"{steps} steps")
    result, text = diff(base, tmp_path)
    assert logged(tmp_path)[-2] != logged(base)[-2]
    assert (result["first_step"], result["bit_for_bit"]) == (None, False)
    assert 'layout: "single" against "ddp=2", in steps 4 to 6' in text


@pytest.mark.parametrize(
    ("settings", "key", "values", "step"),
    [
        ({"optimizer": {"lr": 0.0101, "weight_decay": 0.1}}, "optimizer.lr", [0.01, 0.0101], 1),
        ({"seed": 1}, "seed", [0, 1], 1),
        ({"skip": {"steps": [9]}}, "skip.steps", [[], [9]], 9),
        ({"precision": "fp64"}, "precision", ["fp32", "fp64"], None),
    ],
)
def test_a_setting_is_listed_and_found(base, tmp_path, settings, key, values, step):
    result, _ = diff(base, run(tmp_path, "ddp=2", **settings))
    assert (listed(result), result["first_step"]) == ({key: values}, step)


def test_another_size_of_evaluation_only_rounds(base, tmp_path):
    result, _ = diff(base, run(tmp_path, eval={"every": "5 steps", "micro": 7}))
    assert (result["first_step"], listed(result), listed(result, False)) == (None, {}, {"eval.micro": [None, 7]})


def test_a_branch_differs_from_where_it_was_changed(tmp_path):
    parent = run(tmp_path / "parent", checkpoint={"every": "6 steps"})
    resume = {"path": next((parent / "checkpoints").glob("*6")), "accept_changes": True, "optimizer": False}
    result, text = diff(parent, run(tmp_path / "branch", resume=resume, clip={"value": 0.01}))
    assert listed(result) == {"resume.optimizer": [True, False], "clip.value": [None, 0.01]}
    assert {one["from_step"] for one in result["differences"]} == {7}
    assert result["first_step"] == 8
    assert "clip.value: not set against 0.01, from step 7" in text


def test_a_changed_sample_is_listed_and_found(tmp_path):
    sequences = toys.Sequences(200)
    data = torch.utils.data.TensorDataset(sequences.tokens, sequences.targets)
    first = run(tmp_path / "a", task=toys.tied_task(train_data=data), data={"shuffle": False})
    sequences.tokens[12 * 4 + 5] = 0
    result, _ = diff(first, run(tmp_path / "b", "ddp=2", task=toys.tied_task(train_data=data), data={"shuffle": False}))
    assert result["first_step"] == 5
    values = listed(result)["train_data"]
    assert values[0] != values[1]


def test_other_initial_weights_and_another_model_are_listed(base, tmp_path):
    assert [*listed(diff(base, run(tmp_path / "a", init={"path": base}))[0])] == ["init.path"]
    first, second = listed(diff(base, run(tmp_path / "b", task=toys.tied_task(True, depth=4)))[0])["model"]
    assert "modules.blocks.3.up" in second.keys() - first.keys()


@pytest.mark.lengthy
def test_phases(tmp_path):
    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    phases = {"head": samerun.Phase(loss, ["norm.*"]), "body": samerun.Phase(loss, ["blocks.*", "embedding.*"])}
    task = toys.tied_task(phases=phases, criterion=None, val_data=None)
    settings = {"task": task, "eval": {}, "phases": {"body": {"every": "3 steps"}}}
    first = run(tmp_path / "a", **settings)
    assert diff(first, run(tmp_path / "b", "ddp=2", **settings))[0]["first_step"] is None
    result, _ = diff(first, run(tmp_path / "c", "ddp=2", [Nudge(0.1)], **settings))
    assert (result["first_step"], result["first_gap"]["name"]) == (8, "head/loss")


@pytest.mark.parametrize(("name", "step"), [("experts", None), ("dense", 8)])
def test_a_model_with_experts_has_room_for_a_flip_of_its_router(tmp_path, name, step):
    def task():
        return toys.batchnorm_task(model=lambda: torch.nn.Sequential(OrderedDict({name: torch.nn.Linear(5, 3)})))

    first, second = run(tmp_path / "a", task=task()), run(tmp_path / "b", task=task(), exact=True)
    rewrite(second, 8, "loss", lambda loss: loss * 1.0002)
    assert diff(first, second)[0]["first_step"] == step


@pytest.mark.parametrize(("skip", "step"), [({}, 6), ({"spikes": 6}, None)])
def test_it_says_that_it_is_blind_once_rounding_may_have_tipped_a_skip(tmp_path, skip, step):
    first, second = run(tmp_path / "a", skip=skip), run(tmp_path / "b", skip=skip, exact=True)
    rewrite(second, 6, "skipped", lambda _: True)
    result, text = diff(first, second)
    assert (result["first_step"], result["blind_from"]) == (step, None if step else 7)
    assert ("comparison is blind" in text) == (step is None)
    assert "skipped is false against true" in text


def test_a_run_that_is_training_and_has_no_checkpoint(base, tmp_path):
    trainer = make_trainer(toys.tied_task(randomness=True), run_dir=tmp_path, log={"every": "2 steps"}, **SETTINGS)
    compared = []
    for _ in trainer.steps():
        if trainer.step in (1, 4):
            result, _ = diff(base, tmp_path)
            compared.append((result["differences"], result["first_step"], result["compared_steps"] >= 4))
    assert compared == [([], None, False), ([], None, True)]


def test_garbled_and_partial_lines_are_passed_over(base, tmp_path):
    other = shutil.copytree(base, tmp_path / "copy")
    lines = (other / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[1:3] = b"\0\xff\n", b'{"step": 3, "samples": 36, "loss": "high"}\n'
    (other / "metrics.jsonl").write_bytes(b"".join(lines) + b'{"step": 13, "sam')
    result, _ = diff(base, other)
    assert (result["first_step"], result["compared_steps"]) == (None, 11)


def test_a_run_at_a_url(base):
    result, text = diff(base, run("memory://diff/run", hooks=[Nudge(0.1)]))
    assert (result["differences"], result["first_step"]) == ([], 8)
    assert "memory://diff/run" in text


def test_a_long_log_is_not_held_in_memory(base, tmp_path):
    other = shutil.copytree(base, tmp_path / "copy")
    first = logged(base)[0]
    (other / "metrics.jsonl").write_text("".join(json.dumps(first | {"step": n}) + "\n" for n in range(1, 3001)))
    tracemalloc.start()
    result, _ = diff(other, other)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["compared_steps"] == 3000
    assert peak < (other / "metrics.jsonl").stat().st_size / 2


def test_what_earlier_releases_stored():
    runs = [*FIXTURES.glob("run-v*/run"), *FIXTURES.glob("defaults-v0.1/runs-v2/*")]
    assert len(runs) > 4
    for first in runs:
        for second in runs:
            result, _ = diff(first, second)
            assert first != second or (result["differences"], result["first_step"]) == ([], None)
    assert listed(diff(FIXTURES / "run-v2/run", FIXTURES / "run-v3/run")[0]) == {"defaults": ["v0.1", "v0.2"]}


def test_a_folder_that_is_no_run(base, tmp_path):
    with pytest.raises(InputError, match="is no run folder"):
        diff(base, tmp_path)


def test_the_command_writes_nothing_and_runs_no_code(tmp_path):
    runs = [shutil.copytree(FIXTURES / name / "run", tmp_path / name) for name in ("run-v1", "run-v3")]
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with Command("diff", *runs, "--json") as command:
        assert command.finish() == 0
        assert json.loads(command.stdout)["first_step"] == 1
    with Command("diff", *runs) as command:
        assert command.finish() == 0
        assert f"samerun replay {runs[1]} --step 1" in command.stdout
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_an_auto_layout_that_a_release_did_not_record_is_no_difference(tmp_path):
    project = shutil.copytree(FIXTURES / "defaults-v0.1", tmp_path / "project")
    train_command(project / "text.yaml", [f"run_dir={tmp_path / 'new'}", "defaults=v0.1"])
    assert "layout" not in listed(diff(project / "runs-v2/text", tmp_path / "new")[0])
