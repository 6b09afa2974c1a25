"""Rule 6: each idiom gives the plain loop's result on each layout, or the layout says why not."""

import os
import re
import warnings
from functools import cache

import pytest
import torch

import samerun
from tests.methods.idioms import ALL, IDIOMS
from tests.runs import make_trainer, on_layout

SAMPLES = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
TOLERANCES = {"fp32": 1e-4, "bf16": 0.03}
"""As a share of each tensor's change."""
CHOSEN = [name for name in IDIOMS if re.search(os.environ.get("IDIOMS", ""), name)]


@cache
def plain(name, precision):
    idiom = IDIOMS[name]
    torch.manual_seed(0)
    model = idiom.model()
    start, optimizer = {n: p.detach().clone() for n, p in model.named_parameters()}, idiom.optimizer(model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for batch in SAMPLES.view(3, 4, 2, 6):
        for micro in batch:
            with torch.autocast("cpu", enabled=precision == "bf16", cache_enabled=False):
                loss = idiom.loss(model, micro)
            (loss / 4).backward()
        optimizer.step()
        optimizer.zero_grad()
        idiom.after_step(model, optimizer)
    getattr(optimizer, "eval", lambda: None)()
    return start, dict(model.named_parameters())


def trained(idiom, layout, **settings):
    """The weights, or None after an error of ours, and all that was said."""
    optimizers = []

    def optimizer(groups):
        optimizers.append(idiom.optimizer(groups))
        return optimizers[-1]

    class AfterStep(samerun.Hook):
        def after_step(self, event):
            idiom.after_step(event.model, optimizers[-1])

    def as_mean(model, batch):
        return samerun.Mean(idiom.loss(model, batch) * len(batch), len(batch))

    loss = as_mean if idiom.couples_samples else idiom.loss
    task = samerun.Task(model=idiom.model, train_data=SAMPLES, loss=loss, optimizer=optimizer)
    settings |= {"duration": "3 steps", "batch": {"size": 8, "micro": 2}, "data": {"shuffle": False}, "optimizer": {}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer = make_trainer(task, [AfterStep()], layout=layout, **settings)
            trainer.fit()
        except samerun.InputError as error:
            return None, str(error)
    return trainer.weights(), "\n".join(str(warning.message) for warning in caught if "samerun" in warning.filename)


@cache
def outcomes(kind):
    """One job runs all idioms, as DeepSpeed is slow to start."""
    factor, _, stage = kind.partition(" ")
    layout, parallel = factor if factor == "single" else f"{factor}=2", {"deepspeed_stage": int(stage or 2)}

    def run():
        found = {}
        for name in CHOSEN:
            for precision in TOLERANCES:
                try:
                    found[name, precision] = trained(IDIOMS[name], layout, precision=precision, parallel=parallel)
                except Exception as error:
                    error.add_note(f"In the idiom {name!r}, in {precision}.")
                    raise
        return found

    try:
        return on_layout(layout, run)[0]
    except Exception as error:
        return error  # so that it is not run again for each idiom


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "single")) for kind in ALL])
def test_idiom_gives_the_plain_loops_result_or_a_message(kind, name, precision):
    if isinstance(found := outcomes(kind), Exception):
        raise found
    weights, said = found[name, precision]
    if pattern := IDIOMS[name].says.get(kind):
        assert weights is None, said
        assert re.search(pattern, said, re.DOTALL), said
        return
    assert weights is not None, said
    assert "depends on" not in said
    start, expected = plain(name, precision)
    for key, tensor in expected.items():
        change = (tensor - start[key]).norm().clamp(min=1e-3)
        assert (weights[key] - tensor).norm() <= TOLERANCES[precision] * change, key


@pytest.mark.slow
def test_fsdp_says_what_it_keeps_whole_and_keeps_no_more():
    said = {name: outcomes("fsdp")[name, "fp32"][1] for name in CHOSEN}
    assert re.search(r"differentiates.*keeps blocks.1, blocks.0 whole.* 220 more weights", said["gradient penalty"])
    assert re.search(r"outside its calls.*keeps blocks.1 whole.* 110 more weights", said["weights before the forward"])
    for name in ("side loss", "hooked features", "disabled adapter", "reads the dtype", "frozen for one forward"):
        assert not said[name]


def test_fsdps_warning_of_views_is_hidden_only_during_the_run():
    idiom = IDIOMS["in place on a block's view"]

    def run():
        task = samerun.Task(model=idiom.model, train_data=SAMPLES, loss=idiom.loss)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(task, layout="fsdp=2", duration="1 step", precision="fp32").fit()
            warnings.warn("FSDP2-wrapped module (Mine) returned a view tensor", stacklevel=1)
        return [str(warning.message) for warning in caught if "view tensor" in str(warning.message)]

    assert on_layout("fsdp=2", run) == [["FSDP2-wrapped module (Mine) returned a view tensor"]] * 2
