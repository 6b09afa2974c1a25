"""`verify` blames random numbers for another run at another `batch.micro` only if the model or loss uses any."""

import numpy as np
import pytest
import torch
from torch import nn

import samerun
from samerun.cli import main
from tests.ranks import CONTEXT


class Jittered(torch.utils.data.Dataset):
    """The data's random numbers do not depend on `batch.micro`, and must not be blamed."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.randn(5) + np.random.normal(), index % 3


class Centres(nn.Module):
    """It couples the samples of a micro-batch."""

    def __init__(self, dropout, numpy_noise):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Dropout(p)) for p in (dropout, 0.0))
        self.numpy_noise = numpy_noise

    def forward(self, inputs):
        hidden = inputs + np.random.normal() if self.numpy_noise else inputs
        for block in self.blocks:
            hidden = block(hidden)
        return hidden - hidden.mean(0)


def task(dropout: float = 0.0, numpy_noise: bool = False):
    return samerun.Task(
        model=lambda: Centres(dropout, numpy_noise), train_data=Jittered(), criterion=nn.CrossEntropyLoss()
    )


def command(folder, arguments):
    with pytest.MonkeyPatch.context() as patch, (folder / "out").open("w") as out:
        patch.setenv("PYTHONHASHSEED", "0")
        patch.setattr("sys.stdout", out)
        patch.setattr("sys.argv", ["samerun", "verify", str(folder / "run.yaml"), *arguments])
        main()


@pytest.mark.parametrize(
    ("settings", "start", "names_dropout", "names_numpy"),
    [
        ([], "one of these. The model, loss or collate couples samples", False, False),
        (["task_args.dropout=0.1"], "the model or loss uses random numbers", True, False),
        pytest.param(["randomness=sample"], "one of these.", False, False, marks=pytest.mark.slow),
        pytest.param(
            ["randomness=sample", "task_args.numpy_noise=true"], "one of these.", False, True, marks=pytest.mark.slow
        ),
    ],
)
def test_random_numbers_are_named_only_if_there_are_any(tmp_path, settings, start, names_dropout, names_numpy):
    (tmp_path / "run.yaml").write_text(
        f"task: {__file__}:task\nduration: 9 steps\nbatch: {{size: 12, micro: 3}}\nprecision: fp64\n"
    )
    process = CONTEXT.Process(target=command, args=(tmp_path, [*settings, "--micro=4", "--steps=2"]))
    process.start()
    process.join(240)
    process.kill()
    cause = " ".join((tmp_path / "out").read_text().split()).partition("Likely cause: ")[2]
    assert process.exitcode == 1
    assert cause.startswith(start)
    assert ("dropout" in cause, "numpy.random" in cause) == (names_dropout, names_numpy)
