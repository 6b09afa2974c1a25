"""`samerun.launch`, from a real notebook kernel, from a script, and on ranks that are already launched."""

import io
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import psutil
import pytest
import torch

import samerun
from samerun.engine import pickling
from tests.commands import wait_until
from tests.notebooks import Notebook
from tests.ranks import on_ranks

lengthy = [pytest.mark.slow, pytest.mark.lengthy]

DEFINITIONS = """
import os, sys, time, warnings
from dataclasses import dataclass
import torch, samerun
from torch import nn

@dataclass
class Sample:
    x: torch.Tensor
    y: torch.Tensor

class Net(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)

    def forward(self, x):
        return super().forward(x) * SCALE

SCALE = 1
torch.manual_seed(0)
inputs = torch.randn(16, 5).double()
targets = (inputs[:, 0] > 0).long()

def train(lr=0.1, steps=3, **settings):
    task = samerun.Task(
        model=Net,
        train_data=[*zip(inputs, targets)],
        collate=lambda samples: Sample(*torch.utils.data.default_collate(samples)),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch.x), batch.y),
    )
    optimizer = {"name": "sgd", "lr": lr, "momentum": 0}
    settings |= {"duration": f"{steps} steps", "batch": {"size": 16}, "optimizer": optimizer, "precision": "fp64"}
    trainer = samerun.Trainer(task, samerun.Config(**settings))
    trainer.fit()
    model = Net().double()
    model.load_state_dict(trainer.weights())
    return model

def check(model, lr):
    torch.manual_seed(0)
    plain = Net().double()
    optimizer = torch.optim.SGD(plain.parameters(), lr)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(inputs), targets).backward()
        optimizer.step()
    assert type(model) is Net
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-12, rtol=0)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def notebook(folder):
    with Notebook(folder) as notebook:
        # From here on a fork of the kernel would not be safe.
        output = notebook.run(f"{DEFINITIONS}\ncheck(train(), 0.1)")
        assert not output.error, output.traceback
        assert "step 3/3  loss" in output.text
        yield notebook


def run(notebook, cell, **options):
    output = notebook.run(cell, **options)
    kernel = psutil.Process(notebook.manager.provisioner.pid)
    assert not kernel.children()
    wait_until(lambda: [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == kernel.cwd()] == [kernel], 30)
    return output


def test_a_notebooks_function_trains_on_ranks_and_its_cell_shows_that(notebook):
    cell = """
def both():
    print("I am rank", os.environ["RANK"], "é")
    warnings.warn("Mind the gap")
    return train(0.1, data={"workers": 1}), train(0.2, layout="fsdp=2")

first, second = samerun.launch(both, 2)
check(first, 0.1), check(second, 0.2)
SCALE = 0
assert not first(inputs).any(), "the class no longer sees the notebook's variables"
SCALE = 1
"""
    output = run(notebook, cell)
    assert not output.error, output.traceback
    for text in "I am rank 0 é", "I am rank 1 é", "Mind the gap", "layout ddp=2", "layout fsdp=2", "step 3/3  loss":
        assert text in output.text
    assert "\x1b" not in output.text


def test_a_ranks_error_is_raised_in_the_cell_with_its_line(notebook):
    cell = """
class Mine(Exception):
    pass

def fail():
    if os.environ["RANK"] == "1":
        raise Mine("only " + "here")
    train()

try:
    samerun.launch(fail, 2)
except Mine as error:
    print(*error.__notes__)
"""
    output = run(notebook, cell)
    assert not output.error, output.traceback
    assert "Rank 1 failed" in output.text
    assert 'raise Mine("only " + "here")' in output.text


def test_interrupting_the_kernel_saves_and_stops_the_ranks(notebook, folder):
    output = run(notebook, "samerun.launch(lambda: train(steps=10**8, run_dir='run'), 2)", interrupt_at="loss")
    assert output.error == "Stopped"
    (saved,) = folder.glob("run/checkpoints/step-*")
    assert f"Stopped at step {int(saved.name.removeprefix('step-'))} " in output.text


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_second_interrupt_ends_ranks_that_ignore_the_first(notebook):
    cell = """
def stubborn():
    import signal
    signal.signal(signal.SIGINT, lambda *_: os.kill(kernel, signal.SIGINT))
    print("ready")
    time.sleep(400)

kernel = os.getpid()
samerun.launch(stubborn, 1)
"""
    assert run(notebook, cell, interrupt_at="ready").error == "KeyboardInterrupt"


SCRIPT = f"""{DEFINITIONS}
print("the script runs", flush=True)
for lr in 0.1, 0.2:
    check(samerun.launch(lambda: train(lr), 2), lr)
assert samerun.launch(lambda: os.environ["RANK"], 2) == "0"
"""


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_script_needs_no_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    text = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert (text.count("the script runs"), text.count("layout ddp=2")) == (1, 2)


def test_under_another_launcher_its_ranks_run_the_function_and_all_get_the_result(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("train(lr), 2", "train(lr), 8"))

    def rank():
        with redirect_stdout(io.StringIO()) as shown:
            runpy.run_path(str(script), run_name="__main__")
        return shown.getvalue()

    assert [text.count("layout ddp=2") for text in on_ranks(2, rank)] == [2, 0]


def test_killing_the_caller_leaves_no_process(tmp_path):
    script = "import samerun, time; samerun.launch(lambda: print('ready') or time.sleep(400), 2)"
    options = {
        "cwd": tmp_path,
        "stdout": subprocess.PIPE,
        "env": psutil.Process().environ() | {"TMPDIR": str(tmp_path)},
    }
    with subprocess.Popen([sys.executable, "-c", script], **options) as caller:
        try:
            assert [caller.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
            started = psutil.Process(caller.pid).children(recursive=True)
        finally:
            caller.kill()
    assert len(started) == 3
    wait_until(lambda: not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(tmp_path)], 30)


@pytest.mark.slow
@pytest.mark.lengthy
def test_one_process_from_any_thread_draws_the_random_numbers_of_a_plain_call():
    torch.manual_seed(3)
    expected = [torch.rand(2).tolist() for _ in range(2)]
    torch.manual_seed(3)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(samerun.launch, lambda: torch.rand(2), 1).result()
    assert [first.tolist(), torch.rand(2).tolist()] == expected


def raise_what_cannot_be_rebuilt():
    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(a + b)

    raise Odd("a", "b")


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: samerun.Config(duration="1 step", batch={"size": 0}), samerun.InputError, r"\Abatch\.size"),
        pytest.param(threading.Lock, samerun.InputError, "its result cannot be pickled", marks=lengthy),
        pytest.param(raise_what_cannot_be_rebuilt, RuntimeError, "(?s)Traceback.*Odd: ab", marks=lengthy),
        pytest.param(lambda: sys.exit(3), samerun.TrainingError, "exited with 3", marks=lengthy),
        pytest.param(lambda: sys.exit(), samerun.TrainingError, "exited before the function returned", marks=lengthy),
        pytest.param(lambda: psutil.Process().kill(), samerun.TrainingError, "killed by SIGKILL", marks=lengthy),
    ],
)
def test_each_way_to_fail_is_an_exception(function, kind, message):
    with pytest.raises(kind, match=message):
        samerun.launch(function, 2)


def test_bad_arguments_are_refused_before_any_process_starts():
    lock = threading.Lock()

    def inner():
        return lock

    for function, processes, message in [
        (None, 2, "got a NoneType. Give it uncalled"),
        (lambda fold: fold, 2, "missing a required argument: 'fold'"),
        (lambda: inner(), 2, "`lock` that it uses cannot be pickled"),
        *[(list, bad, "from 1 to 256 processes") for bad in (0, 257, 2.0, "2", True)],
    ]:
        with pytest.raises(samerun.InputError, match=message):
            samerun.launch(function, processes)


def test_views_of_one_tensor_are_sent_once():
    rows = [*(whole := torch.rand(100, 1000))]
    pickling.dump_function(lambda: rows, file := io.BytesIO())
    assert file.tell() < 2 * whole.nbytes
    assert torch.equal(torch.stack(pickling.load_function(file.getvalue())[0]()), whole)
