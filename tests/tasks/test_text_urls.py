"""Data at a URL gives the run of the same files on a disk. Every server is on loopback."""

import base64
import gzip
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from benchmarks import s3
from samerun import InputError
from samerun.data.origins import origins_of
from samerun.tasks import image_classifier
from samerun.tasks.language_model import make_task
from tests.commands import Command, output_of
from tests.runs import logged
from tests.tasks.servers import Hub, serving
from tests.tasks.test_text_saved import records, rows, save, write

PASSWORD, TOKEN = "hunter2pass", "hunter2token"


@pytest.fixture(autouse=True)
def only_loopback(tmp_path, monkeypatch):
    find = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        assert host == "127.0.0.1"
        return find(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setattr("tenacity.nap.time", type("NoWaiting", (), {"sleep": lambda _: None}))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def web(site):
    with serving(site) as server:
        yield server


@pytest.fixture
def hub(site, monkeypatch):
    with serving(site, Hub) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


@pytest.fixture(scope="module")
def bucket():
    with s3.server():
        yield fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture(params=["http", "hf", pytest.param("s3", marks=pytest.mark.slow)])
def publish(request, site):
    """Puts a folder of `site / "owner"` on a server, and gives its URL."""
    server = request.getfixturevalue({"http": "web", "s3": "bucket", "hf": "hub"}[request.param])

    def publish(folder):
        for file in (files := [path for path in folder.rglob("*") if path.is_file()]):
            if time.time() - file.stat().st_mtime < 60:
                settle(file)
        if request.param != "s3":
            return f"{server.url if request.param == 'http' else 'hf://datasets'}/owner/{folder.name}"
        url = f"{s3.BUCKET}/{site.parent.name}/{folder.name}"
        server.pipe({f"{url}/{file.relative_to(folder)}": file.read_bytes() for file in files})
        return url

    return publish


def settle(file, ages=iter(range(10**6, 0, -1))):  # noqa: B008
    """A web server tells a change by the time, which has to be a few seconds past."""
    os.utime(file, (time.time() - next(ages),) * 2)
    return file


def write_parquet(path, name):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records(name)), path)


def refusal(data, **arguments):
    with pytest.raises(InputError) as raised:
        rows(data, **arguments)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


def test_a_sample_names_its_url_and_line(site, publish):
    write(site / "owner/all/a.jsonl", '\n{"text": "first"}\n')
    url = f"{publish(site / 'owner/all')}/a.jsonl"
    [origin] = origins_of(make_task(data=url, context=16, val_share=0).train_data, 0)
    assert str(origin) == f'{url}:2  "first"'


def test_files_folders_and_globs_give_the_rows_of_those_on_a_disk(site, publish):
    root = site / "owner/all"
    for name in "a/b.jsonl", "a/b/c d é.jsonl", "a/b-1.jsonl", "a/.hidden.jsonl", "books [en]/e.jsonl", "f.jsonl":
        write(root / name, records(name))
    for name in "train", "dev", "test":
        write(root / f"splits/{name}.jsonl", records(name))
    write(root / "a/README.md", "About the data.")
    write(root / "g.csv", "id;text\r\n1;first\r\n2;second\r\n")
    write(root / "h.txt", "A plain text. " * 9)
    write_parquet(root / "i.parquet", "parquet")
    (root / "j.jsonl.gz").write_bytes(gzip.compress(b'{"text": "compressed"}\n'))
    np.save(root / "k.npy", np.arange(99))
    save(root / "saved", "train", "validation", "test")
    url = publish(root)

    def cases(top):
        for name in "a", "a/", "a/*.jsonl", "a/**/*.jsonl", "a/b*", "books [en]", "splits", "saved", "saved/train":
            yield {"data": f"{top}/{name}"}
        yield {"data": [f"{top}/{name}" for name in ("f.jsonl", "g.csv", "h.txt", "i.parquet", "j.jsonl.gz", "k.npy")]}
        yield {"data": [f"{top}/f.jsonl", f"{top}/f.*", root / "g.csv"]}
        named = {"one": f"{top}/g.csv", "two": [f"{top}/i.parquet", root / "h.txt"]}
        yield {"data": {f"{top}/f.jsonl": 3, root / "a": 1, f"{top}/saved": 2}, "val_data": named}

    for remote, local in zip(cases(url), cases(root), strict=True):
        assert rows(**remote) == rows(**local), remote


def test_a_file_is_downloaded_again_only_when_it_has_changed(site, publish, caplog):
    def downloads(url):
        caplog.clear()
        with caplog.at_level("INFO", "samerun"):
            found = rows(url)
        assert found == rows(root)
        return [line.rpartition("/")[2] for line in caplog.messages if line.startswith("Downloading")]

    root = site / "owner/changing"
    for name in "train-1", "train-2", "test":
        write(root / f"{name}.jsonl", records(name))
    assert downloads(url := publish(root)) == ["train-1.jsonl.", "train-2.jsonl."]
    assert downloads(url) == []
    write(root / "train-2.jsonl", records("train-3"))  # of the same size
    assert downloads(publish(root)) == ["train-2.jsonl."]


def test_a_message_names_the_url_and_what_is_wrong(site, publish):
    write(site / "owner/faulty/train.jsonl", '{"text": "a"}\n{"text"\n')
    url = publish(site / "owner/faulty")
    assert refusal(url).startswith(f"{url}/train.jsonl:2: the line is not JSON")
    assert refusal(f"{url}/trian.jsonl") == f"{url}/trian.jsonl does not exist. Did you mean train.jsonl?"
    assert refusal(f"{url}/*.csv").startswith(f"No files are found at {url}/*.csv.")
    assert "Both data and val_data take in" in refusal([f"{url}/*", __file__], val_data=f"{url}/train.jsonl")


@pytest.mark.parametrize("has_time", [False, True], ids=["no validator", "just written"])
def test_a_change_is_noticed_where_the_server_cannot_tell_it(site, web, has_time):
    file = site / "a.jsonl"
    if not has_time:
        web.intercept = lambda request: request.answer(body=file.read_bytes(), Content_Length=None)
    for name in "one", "two":
        os.utime(write(file, records(name)), (2**32,) * 2)
        assert rows(f"{web.url}/a.jsonl") == rows(file)


def test_a_url_that_is_signed_again_is_the_same_file(site, web):
    file, asked = write(site / "a.jsonl", records("a")), []

    def signed_for_get(request):
        asked.append(request.command)
        return request.answer(403) if request.command == "HEAD" else request.answer(body=file.read_bytes(), ETag='"1"')

    web.intercept = signed_for_get
    assert rows(f"{web.url}/a.jsonl?X-Amz-Date=1&X-Amz-Signature=a") == rows(file)
    asked.clear()
    assert rows(f"{web.url}/a.jsonl?X-Amz-Date=2&X-Amz-Signature=b") == rows(file)
    assert asked == ["HEAD", "GET"]  # for its headers alone


def test_an_index_page_gives_only_what_lies_in_its_folder(site, web):
    links = (
        "?C=N;O=D",
        "../",
        "/",
        "#top",
        "/data/a.jsonl",
        "./b.jsonl",
        "a.jsonl",
        "/other.jsonl",
        "//elsewhere/data/c",
    )
    write(site / "data/index.html", "<html>" + "".join(f'<a class="x" href="{link}">x</a>' for link in links))
    files = [write(site / f"data/{name}.jsonl", records(name)) for name in "ab"]
    assert rows(f"{web.url}/data/?token={TOKEN}") == rows(files)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"status": 404}, "does not exist"),
        ({"status": 403}, "the server refuses it (403)"),
        ({"status": 302, "Location": "/a.txt"}, "redirects without end"),
        ({"status": 503}, "the server answers 503"),
        ({"body": b"\n<!DOCTYPE html><title>Log in</title>", "Content_Type": "text/html"}, "gives an HTML page"),
        ({"body": b"The first half", "Content_Length": 99, "ETag": '"1"'}, "the download was cut short"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_behind(site, web, tmp_path, answer, message):
    url = f"{web.url.replace('//', f'//ada:{PASSWORD}@')}/a.txt?token={TOKEN}"
    web.intercept = lambda request: request.answer(**answer)
    assert refusal(url).startswith(f"{web.url}/a.txt ")
    assert message in refusal(url)
    assert not [path for path in tmp_path.glob("cache/downloads/*") if path.suffix != ".lock"]


@pytest.mark.parametrize("length", [None, 999], ids=["without a length", "with one"])
def test_a_download_that_is_cut_once_is_tried_again(site, web, length):
    file, cuts = settle(write(site / "a.txt", "abc" * 333)), [b"abc"]
    web.intercept = lambda it: it.command == "GET" and cuts and it.answer(body=cuts.pop(), Content_Length=length)
    assert rows(f"{web.url}/a.txt") == rows(file)
    assert not cuts


def test_a_file_that_changes_during_its_download_is_refused(site, web):
    file = settle(write(site / "a.jsonl", records("a")))
    web.intercept = lambda request: request.command == "GET" and not settle(write(file, records("b")))
    assert "changed while it was being read" in refusal(f"{web.url}/a.jsonl")


def test_a_url_that_cannot_be_used_is_refused(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}/a.jsonl"
        assert f"http://{place} cannot be read: Cannot connect" in refusal(f"http://{TOKEN}@{place}?sig={TOKEN}")
        for mark in "/?#":
            assert "percent-encode" in refusal(f"http://127.0.0.1:{PASSWORD}{mark}{PASSWORD}@{place}")
        assert "Give it as a string" in refusal(Path(f"http://ada:{PASSWORD}@{place}"))
        assert "chained URLs" in refusal(f"zip://a.jsonl::http://ada:{PASSWORD}@{place}")
        assert "differ only in a password" in refusal({f"http://{place}?key={key}": 1 for key in (TOKEN, PASSWORD)})
        assert "fsspec knows no nothing://" in refusal("nothing://a")
        monkeypatch.setitem(sys.modules, "aiohttp", None)
        assert 'pip install ".[http]"' in refusal(f"http://{place}?sig={TOKEN}")


def test_a_file_url_is_a_path(site):
    assert rows(write(site / "a.jsonl", records("a")).as_uri()) == rows(site / "a.jsonl")


@pytest.mark.parametrize("url", [f"s3://ada:{PASSWORD}@bucket/images", Path(f"http://127.0.0.1/a.tar?sig={TOKEN}")])
def test_the_image_classifier_says_that_it_reads_no_urls(url):
    with pytest.raises(InputError, match="this task reads no URLs") as raised:
        image_classifier.make_task(data=url, model="resnet18")
    assert "hunter2" not in str(raised.value)


SHARDS = [f"{split}-00000-of-00001.parquet" for split in ("train", "validation", "test", "unsupervised")]
BY_SPLIT = "[{split: train, path: N/train-*}, {split: validation, path: N/validation-*}, {split: test, path: N/test-*}]"
TWO = [f"{{config_name: {name}, data_files: {BY_SPLIT.replace('N', name)}}}" for name in ("en", "fr")]
IN_TWO = [f"{name}/{shard}" for name in ("en", "fr") for shard in SHARDS]
REPOSITORIES = {
    "no card": ([], ["train.parquet", "valid.parquet", "test.parquet"], None),
    "shards": ([], [f"data/{shard}" for shard in SHARDS], None),
    "one config": (TWO[1:], IN_TWO, None),
    "a default": ([TWO[0], TWO[1].replace("fr,", "fr, default: true,")], IN_TWO, None),
    "a named config": (TWO, IN_TWO, "fr"),
    "a data_dir": (
        ["{config_name: one, data_dir: en}", "{config_name: two, data_dir: fr}"],
        IN_TWO[:1] + IN_TWO[4:7],
        "two",
    ),
    "names that mislead": (
        ["{config_name: x, data_files: [{split: train, path: [b.parquet, dev.*]}, {split: validation, path: a.*}]}"],
        ["a.parquet", "b.parquet", "c.parquet", "dev.parquet"],
        "x",
    ),
}


def repository(site, configs, files):
    root = site / "owner/set"
    write(
        root / "README.md", f"---\nlicense: mit\nconfigs: [{', '.join(configs)}]\n---\nAbout." if configs else "About."
    )
    for name in ".gitattributes", "figure.png", "make.py", "LICENSE":
        write(root / name, "No data.")
    for name in files:
        write_parquet(root / name, name)
    return root


@pytest.mark.parametrize(("configs", "files", "config"), REPOSITORIES.values(), ids=REPOSITORIES)
def test_a_repository_gives_the_splits_of_load_dataset(site, tmp_path, monkeypatch, hub, configs, files, config):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    loaded = datasets.load_dataset(str(repository(site, configs, files)), config, cache_dir=tmp_path / "datasets")
    train, val = (write(tmp_path / f"{name}.jsonl", loaded[name].to_list()) for name in ("train", "validation"))
    assert rows(f"hf://datasets/owner/set/{config or ''}") == rows(train, val_data=val)
    assert not [name for name in hub.downloads if name.startswith(("test", "unsupervised", "figure"))]


@pytest.mark.parametrize(
    ("configs", "files", "rest", "message"),
    [
        (TWO, IN_TWO, "", "has the configs en, fr. Add one's name, as in hf://datasets/owner/set/en."),
        (TWO, IN_TWO, "/de", "has no file, folder or config 'de'. Its configs are en, fr."),
        (TWO, IN_TWO[:4], "/fr", "hf://datasets/owner/set/fr cannot be read: it does not exist"),
        (TWO, IN_TWO[:1], "/en", "names en/validation-*, but no data files are there"),
        ([], [f"data/train_{kind}-00000-of-00001.parquet" for kind in ("sft", "gen")], "", "no split named train"),
        ([], [], "", "No data files of a known format are found"),
        (["{config_name: a, filters: [[id, '>', 2]]}"], SHARDS, "", "sets filters for the config a"),
        (["{data_files: a}"], SHARDS, "", "README.md cannot be read"),
        ([], SHARDS, "s", "does not exist, or is private"),
        ([], SHARDS, "@v2", "Check the name and the revision"),
    ],
)
def test_an_unclear_repository_is_refused(site, hub, configs, files, rest, message):
    repository(site, configs, files)
    assert message in refusal(f"hf://datasets/owner/set{rest}")


def test_a_card_that_was_edited_on_windows_keeps_its_configs(site, hub):
    card = repository(site, TWO[1:], IN_TWO) / "README.md"
    card.write_text(card.read_text().replace("\n", " \r\n"), "utf-8-sig")
    assert rows("hf://datasets/owner/set") == rows(card.parent / IN_TWO[4], val_data=card.parent / IN_TWO[5])


@pytest.mark.parametrize("revision", ["main", "refs/convert/parquet"])
def test_a_revision_and_a_glob_choose_a_repositorys_files(site, hub, revision):
    root = repository(site, TWO, IN_TWO)
    assert rows(f"hf://datasets/owner/set@{revision}/*/train-*") == rows(root / "*/train-*")


def config_with(path, **task_args):
    task_args |= {"context": 16, "width": 8, "depth": 1, "heads": 2}
    settings = {"duration": "4 steps", "batch": {"size": 4, "micro": 2}, "log": {"every": "1 step"}, "exact": True}
    return write(path, json.dumps({"task": "language-model", "task_args": task_args} | settings))


@pytest.mark.slow
def test_two_ranks_download_once_resume_and_keep_the_secrets_out(site, web, tmp_path):
    a, b, val = (settle(write(site / f"{name}.jsonl", records(name))) for name in ("a", "b", "val"))
    login = f"Basic {base64.b64encode(f'ada:{PASSWORD}'.encode()).decode()}"
    web.intercept = lambda it: (it.headers["Authorization"] != login or TOKEN not in it.path) and it.answer(401)
    url = f"{web.url.replace('//', f'//ada:{PASSWORD}@')}/{{}}.jsonl?token={TOKEN}".format
    output_of("train", config_with(tmp_path / "local.yaml", data={str(a): 3, str(b): 1}, val_data=str(val)))
    config, run = config_with(tmp_path / "remote.yaml", data={url("a"): 3, url("b"): 1}), tmp_path / "runs/remote"
    command = "train", config, f"task_args.val_data={url('val')}"

    def failing(*arguments):
        with Command(*arguments) as failed:
            assert failed.finish() == 2
            assert "hunter2" not in failed.stdout + failed.stderr
            return failed.stderr

    printed = output_of(*command, "--layout=ddp=2", "stop_after=2 steps") + output_of(*command)
    assert sorted(web.downloads) == ["a.jsonl", "b.jsonl", "val.jsonl"]
    assert logged(run) == logged(tmp_path / "runs/local")
    assert "A run folder keeps none" in failing("eval", run)
    printed += (scores := output_of("eval", run, f"task_args.val_data=[{url('val')}]"))
    assert f'"val/loss": {logged(run)[-1]["val/loss"]}' in scores
    assert "Give a plain number" in failing(*command, f"task_args.data={{'{url('a')}': many}}")
    settle(write(b, records("c")))
    assert "data" in failing(*command, "duration=6 steps", "resume.accept_changes=[duration]")
    assert "hunter2" not in printed
    stored = [path for folder in (run, tmp_path / "cache") for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]


@pytest.mark.lengthy
def test_the_command_reads_the_hub_at_hf_endpoint_on_two_ranks(site, hub, tmp_path):
    root = repository(site, TWO, IN_TWO)
    local = config_with(tmp_path / "local.yaml", data=str(root / IN_TWO[0]), val_data=str(root / IN_TWO[1]))
    output_of("train", local)
    config = config_with(tmp_path / "hub.yaml", data="hf://datasets/owner/set/en")
    environ = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-m", "samerun", "train", config, "--layout=ddp=2"], env=environ, check=True)
    assert logged(tmp_path / "runs/hub") == logged(tmp_path / "runs/local")
    assert sorted(hub.downloads) == ["README.md", *SHARDS[:2]]


@pytest.mark.lengthy
def test_eval_takes_the_datas_url_again_with_a_new_token(site, web, tmp_path):
    settle(write(site / "a.jsonl", records("a", 20)))
    web.intercept = lambda request: TOKEN not in request.path and request.answer(401)
    url, run = f"{web.url}/a.jsonl?token={TOKEN}", tmp_path / "runs/a"
    assert f"Downloading {web.url}/a.jsonl.\n" in output_of("train", config_with(tmp_path / "a.yaml", data=url))
    assert f'"val/loss": {logged(run)[-1]["val/loss"]}' in output_of("eval", run, f"task_args.data={url}-new")
