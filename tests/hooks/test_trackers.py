"""`log.mlflow` on a local store and `log.wandb` offline, read back as each tracker stores them."""

import json
import logging
import shutil
import signal
import socket
import struct
import threading
from contextlib import contextmanager

import pytest

import samerun
from samerun.cli.report import report
from samerun.cli.train import train_from
from samerun.config.files import ConfigSource
from tests.commands import Command, wait_until
from tests.optim.probes import tiny_task
from tests.runs import logged, make_trainer

TASK = """
import os, signal, time
from pathlib import Path
import samerun
from tests import toys

def task():
    return toys.tied_task(randomness=True)

class Hook(samerun.Hook):
    def after_step(self, event):
        if str(event.step) == os.environ.get("KILL_AT"):
            os.killpg(0, signal.SIGKILL)
        while event.step == 5 and Path(os.environ.get("WAIT_WHILE", "/absent")).exists():
            time.sleep(0.05)

    def after_eval(self, event):
        event.log("val/odd name?", event.step)

    def after_save(self, event):
        pass

def stopper():
    return samerun.EarlyStopping(patience=1, min_delta=100)
"""
SETTINGS = {
    "task": "task.py:task",
    "hooks": ["task.py:Hook"],
    "run_dir": "run",
    "duration": "12 steps",
    "batch": {"size": 4},
    "eval": {"every": "3 steps"},
    "checkpoint": {"every": "4 steps"},
}


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def write(folder, **log):
    (folder / "task.py").write_text(TASK)
    (folder / "run.json").write_text(json.dumps(SETTINGS | {"log": {"every": "1 step"} | log}))
    return folder / "run.json"


def launch(config, *overrides, code=0, **environ):
    with Command("train", config, *overrides, environ=environ) as command:
        wait_until(lambda: not command.processes() and "step" in command.stdout + command.stderr)
        assert command.finish() == code
        return command.stderr


def curves(run_dir):
    found = {}
    for line in logged(run_dir):
        for name, value in line.items():
            found.setdefault(name, []).append((line["step"], value))
    return {name: points for name, points in found.items() if name != "step"}


def in_mlflow(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return run, {key: sorted((point.step, point.value) for point in points) for key, points in histories.items()}


def in_wandb(run_dir):
    return [record for path in sorted(run_dir.glob("wandb/offline-*/*.wandb")) for record in records_of(path)]


def records_of(path):
    """The file is a LevelDB log of protocol buffers, which the client has no reader for."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (room := -place % 2**15) in range(1, 7):
            place += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_curves(records, names):
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    return {name: [(row["_step"], row[name]) for row in rows if name in row] for name in names}


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_run_that_is_killed_twice_is_one_unbroken_curve(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    config = write(tmp_path, mlflow={"uri": uri, "experiment": "mine"}, wandb={"project": "mine", "mode": "offline"})
    launch(config, code=-signal.SIGKILL, KILL_AT="7")
    assert in_mlflow(uri)[0].info.status == "FAILED"
    launch(config, code=-signal.SIGKILL, KILL_AT="11")
    assert "log." not in launch(config, "data.workers=1")
    expected = curves(tmp_path / "run")

    run, found = in_mlflow(uri)
    assert (run.info.status, run.info.run_name, run.data.params["batch.size"]) == ("FINISHED", "run", "4")
    assert (run.data.params["data.workers"], run.data.tags["now.data.workers"]) == ("0", "1")
    assert [step for step, _ in found["speed/step_seconds"]] == [*range(1, 13)]
    assert {key: points for key, points in found.items() if not key.startswith("speed/")} == {
        name.replace("?", "_"): points for name, points in expected.items()
    }

    records = in_wandb(tmp_path / "run")
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) >= 3 and {(run.run_id, run.project) for run in runs} == {(runs[0].run_id, "mine")}
    assert values_of(runs[0].config.update)["batch"]["size"] == 4
    assert wandb_curves(records, expected) == expected


@pytest.mark.slow
def test_sharded_ranks_in_bf16_send_each_line_once(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    config = write(tmp_path, mlflow={"uri": uri, "experiment": "mine"}, wandb={"project": "mine", "mode": "offline"})
    sharded = "layout=fsdp=2", "precision=bf16", "batch.micro=2", "eval.micro=3", "eval.at_start=true"
    launch(config, *sharded, code=-signal.SIGKILL, KILL_AT="7")
    launch(config, *sharded)
    expected = curves(tmp_path / "run")
    assert [step for step, _ in expected["loss"]] == [*range(1, 13)]
    assert expected["val/odd name?"] == [(step, step) for step in (0, 3, 6, 9, 12)]

    found = in_mlflow(uri)[1]
    assert {name: found[name.replace("?", "_")] for name in expected} == expected
    assert wandb_curves(in_wandb(tmp_path / "run"), expected) == expected


@pytest.mark.slow
def test_a_store_that_comes_back_gets_all_lines(tmp_path):
    (obstacle := tmp_path / "store").touch()
    uri, waiting = f"sqlite:///{obstacle}/mlflow.db", tmp_path / "waiting"
    waiting.touch()
    config = write(tmp_path, mlflow={"uri": uri, "experiment": "mine"})
    with Command("train", config, environ={"WAIT_WHILE": str(waiting)}) as command:
        command.wait_until(lambda: "log.mlflow cannot send for now" in command.stderr)
        obstacle.unlink()
        waiting.unlink()
        assert command.finish() == 0
    assert in_mlflow(uri)[1]["loss"] == curves(tmp_path / "run")["loss"]
    train_from(ConfigSource(config, ["data.workers=1"]))  # which has nothing left to train
    assert "now.data.workers" not in in_mlflow(uri)[0].data.tags


@pytest.mark.lengthy
def test_a_server_that_never_answers_stops_no_step_and_a_later_launch_sends_all(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        config = write(tmp_path, mlflow={"uri": f"http://127.0.0.1:{server.getsockname()[1]}", "experiment": "mine"})
        assert "has not sent the whole log" in launch(config, no_proxy="127.0.0.1")
    launch(config, f"log.mlflow.uri={(uri := f'sqlite:///{tmp_path}/mlflow.db')}")
    assert len(points := curves(tmp_path / "run")["loss"]) == 12 and in_mlflow(uri)[1]["loss"] == points


def test_an_id_of_the_users_own_is_refused():
    with pytest.raises(samerun.InputError, match=r"log\.wandb\.id is set by samerun"):
        samerun.Config(duration="1 step", batch={"size": 1}, log={"wandb": {"id": "mine"}})


def test_an_argument_that_wandb_lacks_is_refused_without_its_value():
    with pytest.raises(samerun.InputError, match=r"log\.wandb\.projct is no argument.*Did you mean project"):
        make_trainer(tiny_task(), log={"wandb": {"projct": "mine"}})
    with pytest.raises(samerun.InputError, match=r"log\.wandb\.settings\.api_key") as error:
        make_trainer(tiny_task(), log={"wandb": {"api_key": KEY}})
    assert KEY not in str(error.value)
    make_trainer(tiny_task(), log={"wandb": {"save_code": False}})


@pytest.mark.slow
def test_a_copy_of_a_run_is_another_run_and_a_moved_one_is_the_same(tmp_path):
    def go_on(name, step):
        log = {"wandb": {"mode": "offline"}}
        make_trainer(
            tiny_task(), run_dir=tmp_path / name, log=log, duration="3 steps", stop_after=f"{step} steps"
        ).fit()
        return (tmp_path / name / "wandb-id.txt").read_text().split()[0]

    make_trainer(tiny_task(), run_dir=tmp_path / "first", duration="3 steps", stop_after="2 steps").fit()
    (tmp_path / "first" / "wandb-id.txt").write_text(f"{(first := 'a' * 32)}\n")  # as earlier releases wrote it
    assert go_on("first", 3) == first
    shutil.copytree(tmp_path / "first", tmp_path / "copy", symlinks=True)
    assert go_on("copy", 3) != first
    (tmp_path / "first").rename(tmp_path / "moved")
    assert go_on("moved", 3) == first


KEY = "0123456789abcdef" * 2 + "01234567"


@contextmanager
def mlflow_server(folder):
    """MLflow's own server on loopback. Yields its port, the passwords that it takes, and the paths asked of it."""
    from mlflow.server import app, handlers
    from werkzeug import Request, Response, serving

    passwords, paths = set(), []

    def guarded(environ, start_response):
        request = Request(environ)
        paths.append(request.path)
        is_known = request.authorization and request.authorization.password in passwords
        return (app if is_known else Response("Wrong password", 401))(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(handlers, "_tracking_store", None)
        handlers._get_tracking_store(f"sqlite:///{folder}/mlflow.db", str(folder / "artifacts"))
        server = serving.make_server("127.0.0.1", 0, guarded)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.port, passwords, paths
        finally:
            server.shutdown()


def files_with(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


FAILING_CLIENT = """
from pathlib import Path

def init(*arguments, **options):
    Path(__file__).with_suffix(".got").write_text(repr([arguments, options]))
    raise ConnectionError(f"cannot log in with {arguments or options['settings']}")

MlflowClient = Param = RunTag = init
"""


@pytest.mark.slow
def test_secrets_reach_the_clients_and_neither_the_run_folder_nor_the_report(tmp_path, monkeypatch, capfd):
    (clients := tmp_path / "clients" / "mlflow").mkdir(parents=True)
    for file in clients / "__init__.py", clients / "entities.py", clients.parent / "wandb.py":
        file.write_text(FAILING_CLIENT)
    monkeypatch.syspath_prepend(clients.parent)
    log = {"mlflow": {"uri": "http://me:hunter2@127.0.0.1:1"}, "wandb": {"settings": {"api_key": KEY}}}
    runs = [tmp_path / "runs" / name for name in ("tracked", "plain")]
    for run, settings in zip(runs, (log, {}), strict=True):
        make_trainer(tiny_task(), run_dir=run, log=settings, duration="1 step").fit()
    report(runs, tmp_path / "runs" / "report.html")

    assert files_with(clients.parent, "me:hunter2@") == [clients / "__init__.got"]
    assert files_with(clients.parent, KEY) == [clients.parent / "wandb.got"]
    assert runs[0] / "config.yaml" in files_with(tmp_path / "runs", "http://127.0.0.1:1")
    assert not files_with(tmp_path / "runs", "hunter2", KEY)
    output = "".join(capfd.readouterr())
    assert output.count("cannot log in with") == 2 and "hunter2" not in output and KEY not in output


@pytest.mark.slow
def test_one_run_on_a_server_across_a_new_password_until_it_stops_early(tmp_path):
    from mlflow import MlflowClient

    with mlflow_server(tmp_path) as (port, passwords, paths):
        config, store = write(tmp_path), f"sqlite:///{tmp_path}/mlflow.db"
        environ = {"MLFLOW_EXPERIMENT_ID": MlflowClient(store).create_experiment("mine"), "no_proxy": "127.0.0.1"}

        def launch_with(password, *overrides):
            uri = f"log.mlflow.uri=http://me:{password}@127.0.0.1:{port}"
            return launch(config, uri, f"hooks=[{tmp_path}/task.py:stopper]", *overrides, **environ)

        passwords.add("hunter2")
        output = launch_with("hunter2", "stop_after=4 steps")
        assert in_mlflow(store)[0].info.status == "KILLED"
        passwords ^= {"hunter2", "swordfish"}
        output += launch_with("swordfish")

    run, found = in_mlflow(store)
    assert run.info.status == "FINISHED" and [step for step, _ in found["loss"]] == [1, 2, 3, 4, 5, 6]
    assert not [path for path in paths if "history" in path]
    assert "hunter2" not in output and "swordfish" not in output
    assert not files_with(tmp_path, "hunter2", "swordfish")


@pytest.mark.slow
def test_no_secret_is_in_an_error_or_in_the_trackers_files(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2%21@127.0.0.1:{closed.getsockname()[1]}"
        wandb = {
            "mode": "offline",
            "settings": {"api_key": KEY, "base_url": uri},
            "config": {"hf_token": "hf_mine", "fold": 3},
        }
        config = write(tmp_path, mlflow={"uri": uri}, wandb=wandb)
        output = launch(config, no_proxy="127.0.0.1", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert "log.mlflow cannot send for now" in output and "***:***@127.0.0.1" in output and "hunter2" not in output
    assert files_with(tmp_path, "hunter2", KEY, "hf_mine") == [config]
    runs = [record.run for record in in_wandb(tmp_path / "run") if record.HasField("run")]
    assert values_of(runs[0].config.update)["fold"] == 3
