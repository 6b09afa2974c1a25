"""A recipe that cannot work, or a setting that would do nothing, is refused before training."""

import re

import pytest
import torch
from timm.optim import Adahessian
from torch import nn
from torch.optim import SGD, lr_scheduler

import samerun
from tests.optim.probes import net_task
from tests.runs import make_trainer


def flat(groups):
    return [tensor for group in groups for tensor in group["params"]]


def optimizer(**settings):
    return {"optimizer": settings}


def schedule(**settings):
    return {"schedule": settings}


REFUSALS = {
    "Did you mean adamw?": (optimizer(name="adamww"), {}),
    "lookahead_adahessian, which needs second derivatives": (optimizer(name="lookahead_adahessian"), {}),
    "fusedadam, which cannot be loaded": (optimizer(name="fusedadam"), {}),
    "optimizer.momentum is not an argument of adamw": (optimizer(momentum=0.9), {}),
    "optimizer.args.amsgard is not an argument": (optimizer(args={"amsgard": True}), {}),
    "must have 3 values for adan": (optimizer(name="adan", betas=[0.9, 0.9]), {}),
    "must have 2 values for adafactor": (optimizer(name="adafactor", betas=[0.9]), {}),
    "without optimizer.lr_batch": (optimizer(lr_scaling="sqrt"), {}),
    "Did you mean head.*?": (optimizer(freeze=["head"]), {}),
    "no parameter left to train": (optimizer(freeze=["*"]), {}),
    "without lr_scale, weight_decay_scale, start or args": (optimizer(groups=[{"match": "head.*"}]), {}),
    "matches only frozen": (optimizer(freeze=["head.*"], groups=[{"match": "head.*", "lr_scale": 2}]), {}),
    "layer_decay needs layers": (optimizer(layer_decay=0.5), {"model": lambda: nn.Linear(5, 3)}),
    "optimizer.name has no effect": (optimizer(name="lion"), {"optimizer": SGD}),
    "LBFGS, which needs a closure": (optimizer(), {"optimizer": lambda groups: torch.optim.LBFGS(flat(groups))}),
    "Adahessian, which needs second derivatives": (optimizer(), {"optimizer": Adahessian}),
    "Task.optimizer left out": (optimizer(), {"optimizer": lambda groups: SGD(groups[:1])}),
    "optimizer.lr has no effect": (optimizer(lr=0.5), {"optimizer": lambda groups: SGD(flat(groups))}),
    "Rprop has no weight decay": (optimizer(weight_decay=0.1), {"optimizer": torch.optim.Rprop}),
    "has no effect on the schedule constant": (schedule(hold=0.5), {}),
    "an exponential never reaches": (schedule(name="exponential", end=0), {}),
    "the whole run has 20": (schedule(warmup="21 steps"), {}),
    "SGD has no beta2": (optimizer(name="sgd") | schedule(beta2_power=0.8), {}),
    "a function of the step": (schedule(name="timm/plateau"), {}),
    "Did you mean timm/cosine?": (schedule(name="timm/cosin"), {}),
    "follows from duration": (schedule(name="timm/cosine", args={"warmup_epochs": 1}), {}),
    "a value is out of range": (schedule(name="timm/cosine", args={"min_lr": -1.0}), {}),
    "negative": (schedule(name="timm/step", args={"decay_epochs": 5, "decay_rate": -1.0}), {}),
    "schedule.name has no effect": (schedule(name="cosine"), {"scheduler": lr_scheduler.LinearLR}),
    "To follow a metric, set schedule.plateau": ({}, {"scheduler": lr_scheduler.ReduceLROnPlateau}),
    "without clip.value": ({"clip": {"mode": "agc"}}, {}),
    "Task.clip does the clipping": ({"clip": {"value": 1.0}}, {"clip": print}),
    "no other trains": (optimizer(train_only=["head.*"]) | {"clip": {"mode": "agc", "value": 0.1}}, {}),
    "no device of this machine": ({"ema": {"device": "meta"}}, {}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused_before_training(message):
    settings, fields = REFUSALS[message]
    with pytest.raises(samerun.InputError, match=re.escape(message)):
        make_trainer(net_task(**fields), **settings)
