"""Run folders on a real S3 server, which these tests start on loopback."""

import json
import os
import secrets
import signal
import socket
import sys
import time
from functools import partial

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save

import samerun
from benchmarks import s3
from samerun.checkpoint.store import Store
from samerun.paths import as_path
from samerun.storage import lock, objects
from tests import toys
from tests.checkpoint.cases import assert_same_folder, fit, state_of, trainer_in
from tests.commands import TORCHRUN, Command, wait_until
from tests.data import test_batch_samplers as samplers
from tests.engine import staged
from tests.ranks import Job, on_ranks
from tests.runs import assert_weights, logged, on_layout

FROZEN = {"optimizer": {"lr": 0.01, "freeze": ["0.*"]}}


@pytest.fixture(scope="module", autouse=True)
def address():
    with s3.server() as address, pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", {"use_listings_cache": False})
        yield address


@pytest.fixture
def url():
    return as_path(f"{s3.BUCKET}/runs [{secrets.token_hex(4)}]/é")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def copy(source, to):
    for key in source.fs.find(source.path):
        (file := to / key.removeprefix(f"{source.path}/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(source.fs.cat_file(key))
    return to


@pytest.mark.slow
def test_launched_ranks_resume_a_batch_sampler_as_in_a_local_folder(url, tmp_path):
    def run(run_dir, **more):
        return fit(run_dir, samplers.task(), precision="fp64", batch={"size": 2}, **more)

    run(tmp_path)
    run(text := str(url), stop_after="2 steps")
    assert samerun.launch(lambda: run(text, layout="ddp=2"), 2) == 2
    assert_same_folder(url, tmp_path, 1e-12)


@pytest.mark.slow
def test_run_resumes_across_layouts_as_in_a_local_folder(url, tmp_path):
    settings = {"precision": "fp64", "duration": "6 steps", "checkpoint": {"every": "1 step", "keep": 2}} | FROZEN
    fit(tmp_path, **settings)
    for step, layout in (2, "fsdp=2"), (4, "single"), (6, "zero=2"):
        on_layout(layout, partial(fit, str(url), layout=layout, stop_after=f"{step} steps", **settings))
    assert_same_folder(url, tmp_path, 1e-12)
    assert names(url / "checkpoints") == ["frozen", "step-00000005", "step-00000006"]
    last = json.loads((url / "checkpoints/step-00000006/manifest.json").read_text())
    assert names(url / "checkpoints/frozen") == sorted(name for name in last["files"] if name.startswith("frozen"))
    assert not list(tmp_path.cwd().glob("s3:*"))


@pytest.mark.slow
def test_run_moves_to_a_disk_and_back_and_feeds_other_runs(url, tmp_path):
    fit(tmp_path / "unbroken", **FROZEN)
    fit(url, stop_after="2 steps", **FROZEN)
    assert fit(copy(url, tmp_path / "moved"), **FROZEN) == 2
    assert fit(tmp_path / "fork", resume={"path": str(url)}, **FROZEN) == 2
    assert fit(url.with_name("fork"), resume={"path": f"{url}/checkpoints/step-00000002/"}, **FROZEN) == 2
    assert fit(url.with_name("up"), resume={"path": tmp_path / "unbroken/checkpoints/step-00000002"}, **FROZEN) == 2
    weights = trainer_in(url, **FROZEN).weights()
    (file := url.with_name("model.safetensors")).write_bytes(save(weights))
    for source in url, file:
        assert_weights(trainer_in(tmp_path / "tuned", init={"path": str(source)}, seed=5).weights(), weights)
    objects.object_storage("s3").remove(url)
    for run_dir in tmp_path / "moved", tmp_path / "fork", url.with_name("fork"), url.with_name("up"):
        assert_same_folder(run_dir, tmp_path / "unbroken")


@pytest.mark.slow
def test_commands_take_a_url(url, tmp_path):
    with staged.Stage(tmp_path).train("ddp=2", f"run_dir={url}", "hooks=[]") as command:
        assert command.finish() == 0
    with Command("eval", url, "--layout", "fsdp=2") as command:
        assert command.finish() == 0
        assert json.loads(command.stdout) == pytest.approx(logged(url)[-1], abs=1e-12)
    for arguments in ("export", url, tmp_path / "out.safetensors"), ("report", url, "-o", tmp_path / "out.html"):
        with Command(*arguments) as command:
            assert command.finish() == 0
    assert torch.equal(load_file(tmp_path / "out.safetensors")["norm.weight"], state_of(url)["weights/norm.weight"])
    assert "val/loss" in (tmp_path / "out.html").read_text()


@pytest.mark.slow
def test_passing_errors_are_retried(url, address, tmp_path):
    fit(tmp_path, **FROZEN)
    before = s3.fail_every(address, 7)
    try:
        fit(url, stop_after="2 steps", checkpoint={"keep": 1}, **FROZEN)
        fit(url, checkpoint={"keep": 1}, **FROZEN)
    finally:
        assert s3.fail_every(address, 0) - before > 10
    assert_same_folder(url, tmp_path)
    assert names(url / "checkpoints") == ["frozen", "step-00000004"]


def test_damage_is_set_aside_and_frozen_weights_are_written_again(url, tmp_path):
    fit(tmp_path, **FROZEN)
    fit(url, **FROZEN)
    url.fs.rm_file(f"{url}/checkpoints/step-00000004/manifest.json")
    next((url / "checkpoints/frozen").iterdir()).write_bytes(b"damaged")
    assert fit(url, **FROZEN) == 2
    assert_same_folder(url, tmp_path)
    assert "damaged-step-00000004" in names(url / "checkpoints")


def test_bad_urls_are_named(url):
    with pytest.raises(samerun.InputError, match="s3://absent/run, but there is no such bucket"):
        fit("s3://absent/run")
    with pytest.raises(samerun.InputError, match="does not exist"):
        fit(url, resume={"path": f"{url}-absent"})
    with pytest.raises(samerun.InputError, match="local folder"):
        fit(url, log={"tensorboard": True})
    (url.with_name("other") / "notes.txt").write_text("mine")
    with pytest.raises(samerun.InputError, match="no samerun run"):
        fit(url.with_name("other"))


def test_server_answers_others_during_a_stalled_upload_and_keeps_nothing_of_a_cut_one(address):
    """As S3 does. The tests below freeze and kill processes at any moment."""
    bucket = as_path(s3.BUCKET)
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as upload:
        upload.sendall(b"PUT /bucket/cut HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 8\r\n\r\nhalf")
        time.sleep(0.2)
        (bucket / "whole").write_bytes(b"whole")
        upload.shutdown(socket.SHUT_WR)
        assert upload.recv(12).endswith(b" 400")
    assert {"cut", "whole"} & set(names(bucket)) == {"whole"}


@pytest.mark.parametrize("layout", ["single", pytest.param("ddp=2", marks=pytest.mark.slow)])
def test_clients_follow_a_change_of_server(layout, url):
    """Other tests start their own, for this process and for the ranks that it keeps."""

    def found():
        return on_layout(layout, lambda: list(objects.object_storage("s3").names(url)))[0]

    (url / "first").write_text("")
    assert found() == ["first"]
    with s3.server():
        assert not found()
    assert found() == ["first"]


def hurry_leases():
    lock._SECONDS_BETWEEN_RENEWALS, lock._SECONDS_OF_SILENCE = 0.2, 3.0


@pytest.mark.slow
def test_of_launches_at_the_same_moment_one_gets_the_folder(url, tmp_path):
    def take():
        hurry_leases()
        storage = objects.object_storage("s3")
        storage.names(url)
        (tmp_path / f"ready-{os.environ['RANK']}").touch()
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 4)
        try:
            with lock.locked(url):
                wait_until(lambda: len(list(tmp_path.glob("refused-*"))) == 3, seconds=30)
                return True
        except lock.Locked:
            (tmp_path / f"refused-{os.environ['RANK']}").touch()
            return False

    assert sorted(on_ranks(4, take)) == [False, False, False, True]


@pytest.mark.slow
def test_live_launch_keeps_the_folder_and_one_that_was_frozen_writes_nothing_more(url, tmp_path):
    def first():
        hurry_leases()
        for step in trainer_in(url).steps():
            if step.number == 3:
                wait_until(lambda: Store(url).steps())
                (tmp_path / "waiting").touch()
                wait_until((tmp_path / "go on").exists)

    def second():
        hurry_leases()
        return fit(url)

    job = Job(1, first)
    wait_until((tmp_path / "waiting").exists)
    with pytest.raises(samerun.InputError, match="another run is using"):
        on_ranks(1, second)
    os.kill(job.processes[0].pid, signal.SIGSTOP)
    assert on_ranks(1, second) == [2]
    before = {key: url.fs.cat_file(key) for key in url.fs.find(url.path) if ".samerun.leases" not in key}
    os.kill(job.processes[0].pid, signal.SIGCONT)
    (tmp_path / "go on").touch()
    assert "taken over by another launch" in str(job.outcomes()[0])
    assert before == {key: url.fs.cat_file(key) for key in url.fs.find(url.path) if ".samerun.leases" not in key}


def wide_task():
    """Its saves take long enough to be met."""
    return toys.batchnorm_task(
        model=lambda: torch.nn.Sequential(*(torch.nn.Linear(*n) for n in [(5, 10**5), (10**5, 3)]))
    )


@pytest.mark.lengthy
def test_two_launchers_with_no_folder_in_common_are_killed_in_a_save_and_one_process_finishes(url, tmp_path):
    settings = staged.SETTINGS | {"task": f"{__name__}:wide_task", "duration": "12 steps", "optimizer": {"lr": 1e-5}}
    for name in "0", "1", "alone":
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.json").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def launcher(node):
        options = f"--nnodes=2 --node-rank={node} --master-addr=127.0.0.1 --master-port={port} --no-python".split()
        train = sys.executable, "-m", "samerun", "train", tmp_path / f"{node}/train.json", f"run_dir={url}"
        return Command(*options, *train, "layout=fsdp=2", module=TORCHRUN, environ={"GLOO_SOCKET_IFNAME": "lo"})

    def is_saving():
        """Whether a checkpoint after the first has files, and no manifest yet."""
        keys = url.fs.find((url / "checkpoints").path)
        newest = max((key.rpartition("/")[0] for key in keys if "/step-" in key), default="")
        return newest[-8:] > "00000002" and f"{newest}/manifest.json" not in keys

    with launcher(0) as first, launcher(1) as second:
        while True:
            first.wait_until(lambda: is_saving() or first.stdout.count("Finished"))
            assert "Finished" not in first.stdout
            processes = first.processes() + second.processes()
            for process in processes:
                process.suspend()
            time.sleep(0.2)
            if is_saving():
                break
            for process in processes:
                process.resume()
    for run_dir in url, tmp_path / "unbroken":
        with Command("train", tmp_path / "alone/train.json", f"run_dir={run_dir}") as command:
            assert command.finish() == 0
            assert ("resumed from" in command.stdout) == (run_dir is url)
    assert_same_folder(url, tmp_path / "unbroken", 1e-12)
    assert all(name.startswith("step-") for name in names(url / "checkpoints"))
