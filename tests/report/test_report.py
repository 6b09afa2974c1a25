"""`samerun report`, as text and in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from array import array
from dataclasses import replace

import pytest

import samerun
from samerun.cli.report import report
from samerun.tools.report.curves import Curve, Run
from samerun.tools.report.page import thinned
from tests import toys
from tests.methods.subjects import Gan
from tests.runs import logged, train

ODD_RUN, ODD_METRIC = "<img src=x onerror=alert(1)> $é$", "<b>$size$</b>"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One with a skipped step, a resume and odd names, and a plain one."""
    folder, data = tmp_path_factory.mktemp("runs"), toys.points(500)
    data.tensors[0][50, 0] = float("nan")

    def criterion(output, target):
        return {"loss": toys.functional.cross_entropy(output, target), ODD_METRIC: output.abs().mean()}

    settings = {"data": {"shuffle": False}, "eval": {"every": "5 steps"}, "batch": {"size": 12}}
    for stop in ("12 steps", None):
        train(
            toys.batchnorm_task(train_data=data, criterion=criterion),
            run_dir=folder / ODD_RUN,
            stop_after=stop,
            **settings,
        )
    train(toys.batchnorm_task(), run_dir=folder / "plain", schedule={"name": "cosine"}, **settings)
    return [folder / ODD_RUN, folder / "plain"]


def test_curves_are_the_log_with_its_skips_and_resumes(runs):
    run = Run.read(runs[0], "")
    assert (run.skipped, run.resumes) == ([5], [12])
    assert list(run.curves["val/loss"].values) == [line["val/loss"] for line in logged(runs[0]) if "val/loss" in line]
    assert list(run.curves["val/loss"].steps) == [5, 10, 15, 20]


def test_page_has_every_chart_keeps_names_as_text_and_refers_to_nothing(runs, tmp_path):
    report(runs, tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert [html.unescape(title) for title in re.findall("<figcaption>(.*?)</figcaption>", page)] == [
        *("Loss", "val/loss", f"val/{ODD_METRIC}", ODD_METRIC),
        *("Learning rate", "Weight decay", "Gradient norm", "Norm of the update", "Samples a second"),
        *("FLOP/s of a rank", "Peak memory of a rank, in bytes"),
    ]
    assert html.escape(ODD_RUN) in page
    assert not re.search(r"<(img|script|link|b)\b|href=\"[^#]|url\([^#]", page)


def test_long_curve_is_thinned_without_losing_a_spike():
    values = [1.0] * 100_000
    values[31_337] = 9.0
    steps, kept = thinned(Curve(array("d", range(100_000)), array("d", values)))
    assert len(steps) <= 2002 and steps[kept.argmax()] == 31_337 and steps[-1] == 99_999


def test_broken_line_is_named_but_a_line_being_written_is_not(tmp_path, caplog):
    line = json.dumps({"step": 1, "loss": 2.0}) + "\n"
    (tmp_path / "metrics.jsonl").write_text(line + line[:9])
    assert list(Run.read(tmp_path, "").curves["loss"].values) == [2.0]
    assert not caplog.text
    (tmp_path / "metrics.jsonl").write_text(line + line[:9] + '\n{"step": 2, "loss": 1, "lr": "x"}\n' + line)
    assert list(Run.read(tmp_path, "").curves["loss"].values) == [2.0, 2.0]
    assert "metrics.jsonl:2, 3:" in caplog.text
    (tmp_path / "metrics.jsonl").write_text(line[:9] + "\n")
    with pytest.raises(samerun.InputError, match=r"metrics.jsonl:1"):
        report([tmp_path], tmp_path / "out.html")
    with pytest.raises(samerun.InputError, match="no run folder"):
        report([tmp_path / "absent"], tmp_path / "out.html")


PROBE = """<iframe id=page width=1200 height=900></iframe><pre id=seen></pre><script>
page.onload = () => { const all = selector => [...page.contentDocument.querySelectorAll(selector)];
  const shown = selector => all(selector).filter(node => node.getBoundingClientRect().height > 3).length;
  seen.textContent = JSON.stringify({charts: shown("figure > svg"), skips: shown("[id=skipped] use"),
    resumes: shown("[id=resumes] path"), names: all("#runs td:first-child").map(cell => cell.innerText.slice(2)),
    injected: all("img, b").length}) };
page.srcdoc = PAGE;
</script>"""


@pytest.mark.browser
def test_browser_draws_the_charts_and_marks(runs, tmp_path):
    report(runs, tmp_path / "out.html")
    source = json.dumps((tmp_path / "out.html").read_text()).replace("<", "\\u003c")
    (tmp_path / "probe.html").write_text(PROBE.replace("PAGE", source))
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or "google-chrome"
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}", *offline]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    result = subprocess.run(
        [chromium, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()], capture_output=True, text=True
    )
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', result.stdout)[1]))
    assert seen == {"charts": 11, "skips": 11, "resumes": 11, "names": [ODD_RUN, "plain"], "injected": 0}


def cells(page, table):
    rows = re.search(f'<table id="{table}">(.*?)</table>', page)[1].split("<tr>")[1:]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in re.split("<t[hd]>", row)[1:]] for row in rows]


def test_settings_that_differ_are_listed(runs, tmp_path):
    report(runs, tmp_path / "out.html")
    assert cells((tmp_path / "out.html").read_text(), "settings")[1:] == [["schedule.name", "constant", "cosine"]]


def test_spikes_are_marked_and_listed_with_their_command(runs, tmp_path):
    for name, steps in ("mine", "[]"), ("listed", "[4-6]"):
        shutil.copytree(runs[0], tmp_path / name)
        (tmp_path / name / "config.yaml").write_text(f"task: some.py:task\nskip: {{steps: {steps}}}")
    report([*runs, tmp_path / "mine", tmp_path / "listed"], tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert [row[1:] for row in cells(page, "spikes")[1:]] == [
        ["5", "loss is not finite", "trainer.replay(5)"],
        ["5", "loss is not finite", f"samerun replay {tmp_path}/mine --step 5"],
    ]
    assert page.count('id="spike-marks"') == 2 * page.count("<figure>")


def test_each_phase_and_named_set_has_its_curves(tmp_path):
    task = Gan.task()
    train(
        replace(task, val_data={name: [*task.val_data] for name in ("near", "far")}),
        run_dir=tmp_path,
        duration="2 steps",
    )
    report([tmp_path], tmp_path / "out.html")
    page, phases = (tmp_path / "out.html").read_text(), ("critic", "generator")
    scores = [f"val/{name}/{phase}/loss" for name in ("near", "far") for phase in phases]
    titles = re.findall("<figcaption>(.*?)</figcaption>", page)
    assert titles[:8] == [*(f"Loss of {p}" for p in phases), *scores, *(f"Learning rate of {p}" for p in phases)]
    assert not [title for title in titles if title.endswith(("skipped", "_min", "beta2"))]
    last = dict(zip(*cells(page, "runs"), strict=True))
    assert last[f"Last {scores[2]}"] == f"{logged(tmp_path)[-1][scores[2]]:.5g}"
