"""A dropped Trainer frees its model at once, with no help from the garbage collector."""

import gc
import weakref
from functools import partial

import pytest

import samerun
from tests import toys
from tests.runs import make_trainer, on_layout


class Everywhere(samerun.Hook):
    def after_loss(self, event):
        pass

    def after_step(self, event):
        event.log("one", 1.0)


def _fit(trainer):
    trainer.fit()
    trainer.evaluate()


def _break(trainer):
    next(trainer.steps())


def _survivors(layout, use, run_dir):
    def train(folder):
        settings = {"layout": layout, "duration": "3 steps", "ema": {}, "run_dir": run_dir / folder}
        trainer = make_trainer(toys.batchnorm_task(), [Everywhere()], **settings)
        use(trainer)
        with trainer.inference() as model:
            owned = {"trainer": trainer, "model": model, **dict(model.named_parameters())}
        return {name: weakref.ref(value) for name, value in owned.items()}

    train("first")  # a first import leaves frames in cycles
    gc.disable()
    try:
        return [name for name, ref in train("second").items() if ref() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2"])
@pytest.mark.parametrize("use", [lambda trainer: None, _fit, _break], ids=["unused", "fit", "break"])
def test_a_dropped_trainer_frees_its_model_at_once(layout, use, tmp_path):
    assert not any(on_layout(layout, partial(_survivors, layout, use, tmp_path)))


def test_an_open_loop_keeps_its_trainer():
    class Asking(samerun.Hook):
        def after_step(self, event):
            assert event.trainer.step == event.step

    steps = make_trainer(toys.batchnorm_task(), [Asking()], duration="3 steps").steps()
    gc.collect()
    assert [step.number for step in steps] == [1, 2, 3]
