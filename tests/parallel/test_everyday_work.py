"""A batch sampler, a metric function, step 0, a cool-down and the best weights, under cp, tp and ep."""

from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from samerun.tasks.language_model import make_task
from tests.parallel.language_models import MIXTURE, SGD, arguments_of
from tests.runs import assert_lines, make_trainer, on_layout, without_timing
from tests.tasks.test_hugging_face import OnlyFloat64


@pytest.mark.parametrize(("layout", "kind"), [("cp=2", None), ("tp=2", None), ("ddp=2,ep=2", "qwen3_moe")])
@pytest.mark.slow
@pytest.mark.lengthy
def test_they_are_those_of_one_process(layout, kind, tmp_path):
    arguments = arguments_of(tmp_path, kind, MIXTURE | {"output_router_logits": False}, copies=3)

    def run(layout):
        task = make_task(**arguments)
        batches = [[0], [1, 2], [3, 0, 2], [1]]
        loader = DataLoader(task.train_data, batch_sampler=batches, collate_fn=task.collate)

        def loss(model, batch):
            return {"loss": task.loss(model, batch), "rows": (len, batch["tokens"])}

        trainer = make_trainer(
            replace(task, train_data=loader, val_data=loader, loss=loss),
            layout=layout,
            run_dir=tmp_path / layout,
            duration="2 epochs",
            batch={"size": 2},
            optimizer=SGD,
            schedule={"name": "constant", "cooldown": "2 steps"},
            eval={"at_start": True, "every": "1 step"},
            checkpoint={"best": {"metric": "val/loss", "mode": "max"}},
        )
        with OnlyFloat64():
            trainer.fit()
            return [*map(without_timing, trainer.history())], trainer.evaluate(best=True)

    (expected, _), (lines, best) = run("single"), on_layout(layout, lambda: run(layout))[0]
    assert_lines(lines, expected, 1e-10)
    assert (lines[0]["step"], lines[0]["val/rows"], lines[-2]["samples"], lines[-2]["lr"]) == (0, 7, 14, 0)
    assert best["val/loss"] == max(line["val/loss"] for line in lines[1:] if "val/loss" in line)
