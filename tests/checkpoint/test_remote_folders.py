"""Run folders on a store that is named by its host, and that has folders which outlast their files, as HDFS has."""

import errno
import json
import os
import pickle
import re
import shutil
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_storage_options

import samerun
from samerun.checkpoint.store import Store
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from samerun.cli.report import report
from samerun.cli.train import train
from samerun.paths import as_path
from samerun.storage import objects, storage_of
from tests.checkpoint.cases import assert_same_folder, checkpoint, contents, entries, fit, state_of
from tests.ranks import on_ranks
from tests.tasks.test_hugging_face import TEMPLATE, load, save_model, sentences, write_records

START = "keeper://ada:hunter2@store.invalid:8020"
FROZEN = {"optimizer": {"lr": 0.01, "freeze": ["0.*"]}}


class Keeper(LocalFileSystem):
    """The local disk, for whoever names its host and password. It never removes a folder."""

    protocol = "keeper"

    def __init__(self, host=None, port=None, username=None, password=None, **options):
        if (host, port, username, password) != ("store.invalid", 8020, "ada", "hunter2"):
            raise ValueError(f"Cannot log in to keeper://{username}:{password}@{host}:{port}")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(str(path))["path"].rstrip("/") or "/"

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {key: value for key, value in infer_storage_options(path).items() if key not in ("path", "protocol")}

    def rmdir(self, path):
        pass


fsspec.register_implementation("keeper", Keeper)


def test_restart_after_a_prune_goes_on(tmp_path, caplog):
    settings = {"checkpoint": {"every": "1 step", "keep": 1}} | FROZEN
    fit(tmp_path / "local", **settings)
    fit(url := f"{START}{tmp_path}/run", stop_after="3 steps", **settings)
    (tmp_path / "run/checkpoints/frozen/frozen-unused.safetensors").touch()
    assert fit(url, **settings) == 3
    assert entries(tmp_path / "run") == ["frozen", *(f"step-0000000{step}" for step in (1, 2, 3, 4))]
    assert Store(as_path(url)).steps() == [4]
    assert len(contents(tmp_path / "run/checkpoints/frozen")) == 1
    assert_same_folder(url, tmp_path / "local")
    assert not caplog.records
    with pytest.raises(samerun.InputError, match="does not exist"):
        fit(tmp_path / "branch", resume={"path": f"{url}/checkpoints/step-00000002"}, **settings)


@pytest.mark.parametrize("is_truncated", [False, True], ids=["no manifest", "half a manifest"])
@pytest.mark.parametrize("step", [2, 4])
def test_resume_after_a_save_that_was_cut_short(step, is_truncated, tmp_path, caplog):
    fit(tmp_path / "local")
    fit(url := f"{START}{tmp_path}/run", stop_after=f"{step} steps")
    (tmp_path / f"run/checkpoints/.partial-0000000{step}").touch()
    manifest = checkpoint(tmp_path / "run", step) / "manifest.json"
    os.truncate(manifest, 100) if is_truncated else manifest.unlink()
    Store(as_path(url)).sweep()  # as a launch does that is killed before its own first save
    assert not contents(manifest.parent)
    assert fit(url) == step - 2
    assert_same_folder(url, tmp_path / "local")
    assert "damaged" not in caplog.text


def test_checkpoint_that_has_lost_only_its_manifest_is_damaged(tmp_path):
    fit(url := f"{START}{tmp_path}", stop_after="2 steps")
    (checkpoint(tmp_path, 2) / "manifest.json").unlink()
    before = contents(tmp_path / "checkpoints")
    with pytest.raises(samerun.CheckpointError, match=r"manifest\.json is missing"):
        fit(url)
    assert contents(tmp_path / "checkpoints") == before


def test_emptied_folders_take_a_new_run(tmp_path):
    checkpoint(tmp_path, 2).mkdir(parents=True)
    assert fit(f"{START}{tmp_path}") == 0


def test_ranks_reach_the_host(tmp_path):
    fit(tmp_path / "local", precision="fp64")
    url = f"{START}{tmp_path}/run"
    on_ranks(2, lambda _registered: fit(url, precision="fp64"), Keeper)
    assert_same_folder(url, tmp_path / "local", 1e-12)


def test_password_is_in_no_file_and_no_message(tmp_path, tmp_path_factory, capfd, caplog):
    config = tmp_path_factory.mktemp("project") / "train.yaml"
    config.write_text("{task: 'tests.toys:batchnorm_task', duration: 4 steps, batch: {size: 6}, optimizer: {lr: 0.01}}")
    train(config, [f"run_dir={START}{tmp_path}/run", "stop_after=2 steps"])
    train(config, [f"run_dir={START}{tmp_path}/branch", f"resume.path={START}{tmp_path}/run"])
    evaluate(branch := as_path(f"{START}{tmp_path}/branch"))
    report([branch], tmp_path / "report.html")
    with pytest.raises(samerun.CheckpointError, match="Cannot log in") as refusal:
        train(config, [f"run_dir=keeper://ada:hunter2@other.invalid:8020{tmp_path}/run"])

    shown = f"keeper://ada@store.invalid:8020{tmp_path}/run"
    output = "".join(capfd.readouterr())
    assert shown in output
    assert shown in (tmp_path / "branch/config.yaml").read_text()
    assert "hunter2" not in f"{output} {caplog.text} {refusal.value} {branch!r}"
    assert not [name for name, content in contents(tmp_path).items() if b"hunter2" in content]


def test_model_files_are_kept_there_and_an_export_replaces_only_its_own(tmp_path):
    base, out, url = save_model(tmp_path / "base"), tmp_path / "out", f"{START}{tmp_path}/run"
    data = str(write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(12)]))
    task_args = {"model": str(base), "data": data, "val_share": 0, "context": 48}
    settings = {"task": "language-model", "task_args": task_args, "duration": "2 steps", "batch": {"size": 2}}
    (config := tmp_path / "train.json").write_text(json.dumps(settings | {"optimizer": {"lr": 0.01}}))
    train(config, [f"run_dir={url}", "stop_after=1 step"])
    [kept] = (tmp_path / "run/model").iterdir()
    files = contents(base, "*.j*")
    assert contents(kept) == files
    export(as_path(url), out)
    train(config, [f"run_dir={url}"])

    os.truncate(kept / "tokenizer.json", 100)  # as a kill leaves it, here before the first checkpoint
    shutil.copytree(tmp_path / "run/model", tmp_path / "other/model")
    (tmp_path / "other/.samerun.leases").mkdir()
    train(config, [f"run_dir={START}{tmp_path}/other"])
    assert contents(tmp_path / "other/model" / kept.name) == files
    (kept / "tokenizer.json").write_bytes(files["tokenizer.json"])

    shutil.rmtree(base)
    export(as_path(url), out)
    model, tokenizer = load(out)
    assert tokenizer.chat_template == TEMPLATE
    [trained] = [tensor for name, tensor in state_of(url).items() if re.fullmatch("weights/.*model.norm.weight", name)]
    assert torch.equal(model.model.norm.weight, trained)
    with pytest.raises(samerun.InputError, match="no earlier export of this run"):
        export(as_path(f"{START}{tmp_path}/other"), out)


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/run", "s3://bucket/run?token=hunter2", "ftp://a:hunter2/x@b/c"]
)
def test_secret_that_fsspec_would_not_read_is_refused(url):
    with pytest.raises(samerun.InputError, match="password") as refusal:
        samerun.Config(run_dir=url, duration="1 step", batch={"size": 1}, optimizer={"lr": 1})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "options", "key"),
    [
        ("hdfs://host:8020/runs/a", {"host": "host", "port": 8020}, "/runs/a/checkpoints"),
        ("abfs://box@account.dfs.core.windows.net/runs/a", {"account_name": "account"}, "box/runs/a/checkpoints"),
    ],
)
def test_client_gets_the_host_and_the_text_keeps_it(url, options, key, monkeypatch):
    class Client:
        def __init__(self, _protocol, **given):
            self.cat_file = lambda path: (given, path)

    monkeypatch.setattr(fsspec, "filesystem", Client)
    folder = pickle.loads(pickle.dumps(Store(as_path(url).resolve()).folder))
    assert str(folder) == f"{url}/checkpoints"
    assert storage_of(folder).read(folder) == (options | {"use_listings_cache": False}, key)


@pytest.mark.parametrize("failures", [1, 1000])
def test_upload_is_retried_however_long_it_ran_but_not_for_ever(failures, tmp_path, monkeypatch):
    attempts, put_file = [], Keeper.put_file

    def put_slowly(client, source, key):
        attempts.append(key)
        if len(attempts) <= failures:
            time.sleep(0.1)
            raise OSError(errno.ECONNRESET, "Connection reset")
        put_file(client, source, key)

    monkeypatch.setattr(objects, "_SECONDS_OF_RETRIES", 0.05)
    monkeypatch.setattr(Keeper, "put_file", put_slowly)
    if failures == 1:
        fit(f"{START}{tmp_path}")
        assert attempts[0] == attempts[1]
        assert Path(attempts[0]).exists()
    else:
        with pytest.raises(samerun.CheckpointError, match="Connection reset"):
            fit(f"{START}{tmp_path}")
