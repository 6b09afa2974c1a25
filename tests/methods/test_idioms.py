"""Rule 6: each idiom gives the plain loop's result on each layout, or the layout says why not."""

import re
import warnings
from functools import cache, partial

import pytest
import torch

import samerun
from tests.methods.idioms import ALL, IDIOMS, Idiom
from tests.runs import make_trainer, on_layout

SAMPLES = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
TOLERANCES = {"fp64": 1e-10, "fp32": 1e-4, "bf16": 0.03}
"""As a fraction of each tensor's change."""
STRAINING = "gradient penalty", "skipped blocks", "reentrant checkpoint", "gradient hooks"


def recipes(kind):
    """Adam hides a gradient that is off by a factor, and SGD one that is zero where it should be absent."""
    if kind.startswith("deepspeed"):  # which has no float64
        return [("fp32", "sgd"), ("bf16", "sgd")]
    return [("fp64", "sgd"), ("fp64", "adamw"), ("bf16", "sgd")]


@cache
def plain(name, precision, optimizer):
    idiom, dtype = IDIOMS[name], torch.float64 if precision == "fp64" else torch.float32
    torch.manual_seed(0)
    model = idiom.model().to(dtype)
    start = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
    optimizer = idiom.optimizer(optimizer, model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for batch in SAMPLES.to(dtype).view(3, 4, 2, 6):
        for micro in batch:
            with torch.autocast("cpu", enabled=precision == "bf16", cache_enabled=False):
                loss = idiom.loss(model, micro)
            (loss / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
        idiom.after_step(model, optimizer)
    getattr(optimizer, "eval", lambda: None)()
    return start, dict(model.named_parameters())


def layout_of(kind):
    return kind if kind == "single" else f"{kind.partition(' ')[0]}=2"


def trained(name, kind, precision, optimizer_kind, as_scalar=True):
    """On this rank: the weights, or None after an error of ours, and all that was said."""
    idiom, stage = IDIOMS[name], int(kind.partition(" ")[2] or 2)
    optimizers = []

    def optimizer(groups):
        optimizers.append(idiom.optimizer(optimizer_kind, groups))
        return optimizers[-1]

    class AfterStep(samerun.Hook):
        def after_step(self, event):
            idiom.after_step(event.model, optimizers[-1])

    def as_mean(model, batch):
        return samerun.Mean(idiom.loss(model, batch) * len(batch), len(batch))

    loss = idiom.loss if as_scalar and not idiom.couples_samples else as_mean
    task = samerun.Task(model=idiom.model, train_data=SAMPLES, loss=loss, optimizer=optimizer)
    settings = {"layout": layout_of(kind), "parallel": {"deepspeed_stage": stage}, "precision": precision}
    settings |= {"duration": "3 steps", "batch": {"size": 8, "micro": 2}, "data": {"shuffle": False}, "optimizer": {}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer = make_trainer(task, [AfterStep()], **settings)
            trainer.fit()
        except samerun.InputError as error:
            return None, str(error)
    return trainer.weights(), "\n".join(str(warning.message) for warning in caught if "samerun" in warning.filename)


def case(kind, name):
    """zero and stage 2 run their passes as ddp does, and stage 3 gathers as fsdp does. So CI has them only for the
    idioms about the update, for those that they refuse unlike their twin, and for a few that strain the passes."""
    idiom, twin = IDIOMS[name], {"zero": "ddp", "deepspeed 2": "ddp", "deepspeed 3": "fsdp"}.get(kind)
    is_about_update = (idiom.after_step, idiom.optimizer) != (Idiom.after_step, Idiom.optimizer)
    is_covered = twin and not is_about_update and idiom.says.get(kind) == idiom.says.get(twin) and name not in STRAINING
    marks = [pytest.mark.lengthy] if is_covered else [pytest.mark.slow] * (kind != "single")
    return pytest.param(kind, name, marks=marks)


@pytest.mark.parametrize(("kind", "name"), [case(kind, name) for kind in ALL for name in IDIOMS])
def test_idiom_gives_the_plain_loops_result_or_a_message(kind, name):
    pattern = IDIOMS[name].says.get(kind)
    for number, recipe in enumerate(recipes(kind)):
        if pattern and "adamw" in recipe:
            continue
        # A scalar is first checked to be a mean, which takes as long as these steps. So the later runs give a Mean.
        as_scalar = number == 0 or kind == "single"
        weights, said = on_layout(layout_of(kind), partial(trained, name, kind, *recipe, as_scalar))[0]
        if pattern:
            assert weights is None, (recipe, said)
            assert re.search(pattern, said, re.DOTALL), (recipe, said)
            continue
        assert weights is not None, (recipe, said)
        assert "depends on" not in said
        start, expected = plain(name, *recipe)
        for key, tensor in expected.items():
            change = (tensor - start[key]).norm().clamp(min=1e-3)
            assert (weights[key] - tensor).norm() <= TOLERANCES[recipe[0]] * change, (recipe, key)


@pytest.mark.slow
def test_fsdp_says_what_it_keeps_whole_and_keeps_no_more():
    quiet = "side loss", "hooked features", "disabled adapter", "reads the dtype", "frozen for one forward"
    names = "gradient penalty", "weights before the forward", *quiet
    said = on_layout("fsdp=2", lambda: {name: trained(name, "fsdp", "fp32", "sgd")[1] for name in names})[0]
    assert re.search(r"differentiates.*keeps blocks.1, blocks.0 whole.* 220 more weights", said["gradient penalty"])
    assert re.search(r"outside its calls.*keeps blocks.1 whole.* 110 more weights", said["weights before the forward"])
    for name in quiet:
        assert not said[name]
