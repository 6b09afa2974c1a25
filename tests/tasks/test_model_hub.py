"""`revision` and `chat_template`, and a hub that serves files but lists none. The tests run that hub themselves."""

import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants

from samerun import InputError
from samerun.cli.export import export
from samerun.hf.source import ModelSource
from tests.checkpoint.cases import assert_same_folder
from tests.runs import logged
from tests.tasks.test_hugging_face import CHAT, TEMPLATE, load, save_model, save_tokenizer, write_records
from tests.tasks.test_model_files import COMMITS, launch  # noqa: F401
from tests.tasks.test_pretrained_weights import assert_same

BRANCHES = {"main": COMMITS[0], "v2": COMMITS[1]}
OTHER_TEMPLATE = "the " + TEMPLATE


class Files(SimpleHTTPRequestHandler):
    """Serves /some/model/resolve/REVISION/FILE from a folder for each commit."""

    commit = None

    def translate_path(self, path):
        revision, _, file = path.removeprefix("/some/model/resolve/").partition("/")
        self.commit = BRANCHES.get(revision, revision) if revision in (*BRANCHES, *COMMITS) else None
        return super().translate_path(f"/{self.commit}/{file}")

    def send_response(self, code, message=None):
        super().send_response(code, message)
        if self.commit:
            self.send_header("X-Repo-Commit", self.commit)
            self.send_header("ETag", hashlib.sha1(f"{self.commit}{self.path.rpartition('/')[2]}".encode()).hexdigest())
        if code == 404 and self.path.startswith("/some/model/resolve/"):
            self.send_header("X-Error-Code", "EntryNotFound" if self.commit else "RevisionNotFound")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_model(tmp_path / "served" / COMMITS[0])
    model, _ = load(second := save_model(tmp_path / "served" / COMMITS[1], hidden_act="relu", initializer_range=0.1))
    (second / "model.safetensors").unlink()
    model.save_pretrained(second, max_shard_size="30KB")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(endpoint))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield tmp_path / "served"
        server.shutdown()


@pytest.mark.parametrize(("revision", "commit"), [(None, COMMITS[0]), ("v2", COMMITS[1]), (COMMITS[1], COMMITS[1])])
def test_a_revision_is_loaded_from_a_hub_that_lists_no_files_and_then_offline(hub, revision, commit, monkeypatch):
    model, tokenizer = load(hub / commit)
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        source = ModelSource("some/model", {}, revision)
        assert (source.files.commit, source.config.hidden_act) == (commit, model.config.hidden_act)
        assert source.files.contents == ModelSource(hub / commit, {}).files.contents
        assert source.tokenizer().chat_template == tokenizer.chat_template
        assert_same({name: weight.read() for name, weight in source.weights().items()}, model.state_dict())


def test_a_revision_that_cannot_apply_is_refused(hub):
    with pytest.raises(InputError, match=r"Revision Not Found"):
        ModelSource("some/model", {}, "v3")
    with pytest.raises(InputError, match=r"revision applies only to a model on the hub"):
        ModelSource(hub / COMMITS[0], {}, "v2")


def test_a_run_of_a_revision_exports_that(hub, launch, tmp_path):  # noqa: F811
    run = launch("run", "task_args.model=some/model", "task_args.revision=v2", "optimizer.lr=0")
    export(run, tmp_path / "out")
    assert_same(load(tmp_path / "out")[0].state_dict(), load(hub / COMMITS[1])[0].state_dict())


def test_a_template_comes_from_a_file_a_folder_or_the_hub(hub, tmp_path):
    save_tokenizer(base := save_model(tmp_path / "base"), {"default": OTHER_TEMPLATE, "tool_use": OTHER_TEMPLATE})
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    for source in tmp_path / "own.jinja", tmp_path / "own.json", hub / COMMITS[0], "some/model":
        assert ModelSource(base, {}, chat_template=source).tokenizer().chat_template == TEMPLATE
    assert ModelSource("some/model", {}, chat_template=base).tokenizer().chat_template == load(base)[1].chat_template

    (tmp_path / "broken.jinja").write_text("{% for m in messages %}")
    (tmp_path / "plain.txt").write_text("chatml")
    save_tokenizer(tmp_path / "bare", None)
    for source, problem in [
        (tmp_path / "broken.jinja", "cannot be read: Unexpected end of template"),
        ("absent.jinja", "cannot be read: .*No such file"),
        ("other/model", "cannot be read: .*on the Hub"),
        (tmp_path / "plain.txt", "has no template"),
        (tmp_path / "bare", "has no template"),
    ]:
        with pytest.raises(InputError, match=rf"chat_template is .*, which {problem}"):
            ModelSource(base, {}, chat_template=source)


def test_a_template_among_a_processors_files_is_the_models(tmp_path):
    (save_model(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert ModelSource(tmp_path, {}).tokenizer().chat_template == TEMPLATE


@pytest.mark.slow
def test_a_run_keeps_its_template_and_exports_it(launch, tmp_path):  # noqa: F811
    (tmp_path / "base/chat_template.jinja").unlink()
    write_records(tmp_path / "data.jsonl", [{"messages": CHAT}] * 4)
    with pytest.raises(InputError, match=r"Set task_args.chat_template"):
        launch("refused", "task_args.context=64")
    save_tokenizer(save_model(tmp_path / "chat"))
    expected = launch("expected", "task_args.context=64", "task_args.model=" + str(tmp_path / "chat"))

    (file := tmp_path / "own.jinja").write_text(TEMPLATE)
    settings = json.loads((tmp_path / "train.json").read_text())
    settings["task_args"] |= {"chat_template": "own.jinja", "context": 64}
    (tmp_path / "train.json").write_text(json.dumps(settings))
    unbroken = launch("unbroken")
    assert logged(unbroken) == logged(expected)
    launch("run", "stop_after=1 step")
    file.unlink()
    assert_same_folder(run := launch("run"), unbroken)
    export(run, tmp_path / "out")
    model, tokenizer = load(tmp_path / "out")
    assert (tokenizer.chat_template, model.generation_config.eos_token_id) == (TEMPLATE, [1, 4])

    (tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    other = f"task_args.chat_template={tmp_path}/other.jinja"
    export(launch("next", other, f"init.path={run}"), tmp_path / "next-out")
    assert load(tmp_path / "next-out")[1].chat_template == OTHER_TEMPLATE
