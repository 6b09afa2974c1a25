"""State outside `state_dict`, and state that a forward updates on several data ranks."""

import json
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from samerun.distributed.world import World
from tests import toys
from tests.methods.test_buffers import SGD, plain
from tests.ranks import on_ranks
from tests.runs import assert_same_run, assert_weights, make_trainer, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning:samerun")
EVEN = SGD | {"batch": {"size": 8, "micro": 4}}
PARTED = "on each data rank for its own micro-batches"


class Remembering(nn.Module):
    """Each kind of state, and all of it bears on the output."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.calls, self.is_scaled, self.trend, self.recent = 0, False, torch.zeros(5), deque(maxlen=3)
        self.register_buffer("centre", torch.zeros(5), persistent=False)

    def forward(self, x):
        if not self.is_scaled:
            self.is_scaled, self.scale = True, 1 / x.std().item()
        out = self.linear(x * self.scale - self.centre - self.trend) + self.calls / 50 + sum(self.recent) / 9
        self.calls += 1
        self.centre.data.lerp_(x.detach().mean(0).to(self.centre), 0.5)
        self.trend = 0.9 * self.trend + 0.1 * out.detach().mean(0)
        self.recent.append(x.mean().item())
        return torch.tanh(out)


class CentringLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, output, target):
        loss = functional.cross_entropy(output - self.centre, target)
        self.centre = 0.5 * self.centre + 0.5 * output.detach().mean(0)
        return loss


def task_of(block, **fields):
    return toys.batchnorm_task(model=lambda: nn.Sequential(block(), block()), **fields)


def resumed(task, run_dir, first="single", then=None, stop_after="2 steps", **settings):
    train(task, first, run_dir=run_dir, stop_after=stop_after, **settings)
    return train(task, then or first, run_dir=run_dir, **settings)


def saved_names(run_dir):
    manifest = json.loads(max(run_dir.glob("checkpoints/step-*/manifest.json")).read_text())
    return {name.split("/")[2] for name in manifest["tensors"] if name.startswith("attributes/")}


@pytest.mark.parametrize("recomputes", [False, True])
def test_resumed_run_is_the_plain_loops_whatever_is_evaluated_or_recomputed(recomputes, tmp_path):
    task = task_of(Remembering, criterion=CentringLoss())
    settings = SGD | {"eval": {"every": "1 step"}, "parallel": {"activation_checkpointing": recomputes}}
    train(task, run_dir=tmp_path, stop_after="1 step", **settings)
    run = resumed(task, tmp_path, stop_after="3 steps", **settings)
    assert_same_run(run, train(task, **settings))
    assert_weights(run.weights, plain(task_of(Remembering, criterion=CentringLoss().double())), 1e-12)


def test_state_goes_to_a_pipeline_and_back(tmp_path):
    task, settings = task_of(Remembering, criterion=CentringLoss()), SGD | {"parallel": {"pipeline_schedule": "gpipe"}}
    train(task, run_dir=tmp_path, stop_after="1 step", **settings)
    run = resumed(task, tmp_path, "pp=2", "single", stop_after="3 steps", **settings)
    assert_same_run(run, train(task, **settings), 1e-12)


def test_each_rank_gets_its_own_state_back_under_fsdp_in_bf16(tmp_path):
    task = task_of(Remembering, criterion=CentringLoss())
    settings = SGD | {"buffers": "first-rank", "precision": "bf16"}
    assert_same_run(resumed(task, tmp_path, "fsdp=2", **settings), train(task, "fsdp=2", **settings))


def test_step_that_fails_half_way_leaves_no_state_in_the_checkpoint(tmp_path):
    class Failing(samerun.Hook):
        def after_backward(self, event):
            if (event.step, event.micro_batch) == (3, 1):
                raise ZeroDivisionError

    task = task_of(Remembering)
    with pytest.raises(ZeroDivisionError):
        train(task, hooks=[Failing()], run_dir=tmp_path, **SGD)
    assert make_trainer(task, run_dir=tmp_path, **SGD).step == 2
    assert_same_run(train(task, run_dir=tmp_path, **SGD), train(task, **SGD))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.register_buffer("has_run", torch.tensor(False))
        self.length, self.mask, self.last_sum, self.handle = 0, None, torch.zeros(()), None
        self.register_buffer("waves", torch.zeros(0), persistent=False)
        self.register_buffer("constant", torch.ones(99, 99), persistent=False)
        self.warmth = 0

    def forward(self, x):
        if self.length < 200:
            self.length, self.mask = 200, torch.ones(200, 200).tril()
            self.waves = torch.arange(40_000.0).view(200, 200).cos()
        self.has_run.fill_(True)
        self.warmth = min(self.warmth + 1, 5)
        out = self.linear(x @ self.mask[:5, :5].to(x) + self.waves[0, :5]) * self.warmth / 5
        self.last_output, self.last_sum, self.last_wide = out, out.detach().sum(), out.detach().repeat(1, 999)
        return out


class Attaching(samerun.Hook):
    def on_start(self, event):
        event.model[0].handle = event.model[0].register_forward_hook(lambda *_: None)
        event.model[0].owner = self


@pytest.mark.parametrize(
    ("layout", "buffers"), [("single", "sequential"), ("fsdp=2", "sequential"), ("ddp=2", "averaged")]
)
def test_caches_and_what_is_kept_of_the_last_forward_are_neither_saved_nor_refused(layout, buffers, tmp_path):
    task, settings = task_of(Caching), EVEN | {"hooks": [Attaching()], "buffers": buffers}
    assert_same_run(resumed(task, tmp_path, layout, **settings), train(task, layout, **settings))
    assert not saved_names(tmp_path)


def test_large_state_is_saved_and_what_only_looked_like_a_cache_is_refused(tmp_path):
    class Bank(nn.Linear):
        def __init__(self, rate):
            super().__init__(5, 5)
            self.bank, self.rate = None, rate

        def forward(self, x):
            if self.bank is None:
                self.bank = torch.randn(9000, 5).to(x)
            self.bank = self.bank + self.rate * x.detach().mean(0)
            return super().forward(x + self.bank.mean(0))

    task = task_of(lambda: Bank(0.1))
    assert_same_run(resumed(task, tmp_path / "updated", **SGD), train(task, **SGD))
    with pytest.raises(samerun.InputError, match=r"model\.\d\.bank was made once"):
        resumed(task_of(lambda: Bank(0.0)), tmp_path / "constant", **SGD)


def test_transformers_hooks_and_growing_rotary_tables_survive_a_resume(tmp_path):
    from transformers import LlamaConfig, LlamaModel

    def model():
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
        return LlamaModel(LlamaConfig(vocab_size=9, max_position_embeddings=4, rope_parameters=rope, **sizes))

    def loss(model, tokens):
        length = 9 if samerun.current().step < 3 else 6
        _, first, _ = model(tokens[:, :length], output_hidden_states=True).hidden_states  # more if hooked twice
        return first.square().mean()

    tokens = torch.randint(9, (24, 9), generator=torch.Generator().manual_seed(0))
    task = samerun.Task(model=model, train_data=tokens, val_data=tokens[:4], loss=loss)
    assert_same_run(resumed(task, tmp_path, **SGD), train(task, **SGD))
    assert "model.rotary_emb.inv_freq" in saved_names(tmp_path)


def test_first_step_that_is_run_again_does_not_hook_transformers_layers_twice():
    from transformers import LlamaConfig, LlamaModel

    def loss(model, tokens):
        _, states = model(tokens, output_hidden_states=True).hidden_states
        calls.append(samerun.current().step)
        targets = tokens, tokens.where(tokens > 2, -100)  # whose counts are known only after a first try
        return sum(functional.cross_entropy(states.mT, target) for target in targets)

    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    tokens, calls = torch.arange(8).repeat(9, 1).T, []
    train(samerun.Task(model=lambda: LlamaModel(config), train_data=tokens, loss=loss), **EVEN)
    assert calls.count(1) >= 4


class Centring(nn.Linear):
    def __init__(self, kind="buffer", start=1):
        super().__init__(5, 5)
        self.start, self.centre = start, torch.zeros(5)
        if kind != "attribute":
            self.register_buffer("centre", vars(self).pop("centre"), persistent=kind == "buffer")

    def forward(self, x):
        out = super().forward(x - self.centre)
        if samerun.current().step >= self.start:
            self.centre.data.lerp_(x.detach().mean(0).to(self.centre), 0.5)
        return out


class Counting(nn.Linear):
    def __init__(self, persistent=True):
        super().__init__(5, 5)
        self.register_buffer("calls", torch.tensor(0), persistent)

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls.item())


@pytest.mark.parametrize(
    ("task", "name", "saved"),
    [
        (task_of(Centring), r"0\.centre", []),
        (task_of(lambda: Centring(start=3)), r"0\.centre", [1, 2]),
        (task_of(lambda: Centring("unsaved", start=3)), r"model\.0\.centre", [1, 2]),
        (task_of(lambda: Centring("attribute")), r"(?s)model\.0\.centre(?=.*must be a buffer)", []),
        (task_of(lambda: nn.Linear(5, 5), criterion=CentringLoss()), r"criterion\.centre", []),
        (task_of(Counting), r"0\.calls", [1]),
        (task_of(lambda: Counting(persistent=False)), r"model\.0\.calls", [1]),
    ],
    ids=["buffer", "late buffer", "late unsaved buffer", "attribute", "criterion", "count", "unsaved count"],
)
def test_state_that_data_ranks_cannot_merge_is_refused_before_it_is_saved(task, name, saved, tmp_path):
    with pytest.raises(samerun.InputError, match=f"{name}.* {PARTED}"):
        train(task, "ddp=2", run_dir=tmp_path, checkpoint={"every": "1 step", "keep": 9}, **EVEN)
    assert [int(path.name[5:]) for path in sorted(tmp_path.glob("checkpoints/step-*"))] == saved


def test_averaged_also_merges_unsaved_buffers_and_the_criterions(tmp_path):
    task = task_of(lambda: Centring("unsaved"), criterion=CentringLoss())
    run = resumed(task, tmp_path, "ddp=2", "single", buffers="averaged", **SGD)

    def saved():
        return nn.ModuleList([task_of(Centring).model(), CentringLoss()])

    twin = toys.batchnorm_task(model=saved, loss=lambda model, batch: model[1](model[0](batch[0]), batch[1]))
    expected = train(twin, buffers="averaged", **SGD).weights
    assert_weights(run.weights, {name: expected[f"0.{name}"] for name in run.weights}, 1e-12)


class Moco(nn.Linear):
    def __init__(self, persistent=True):
        super().__init__(5, 3)
        self.register_buffer("queue", torch.zeros(16, 3), persistent)
        self.register_buffer("place", torch.tensor(0), persistent)

    def loss(self, keys):
        loss = (keys @ self.queue.clone().T).logsumexp(1).mean() + keys.square().mean()
        self.queue[self.place : self.place + len(keys)] = keys.detach()
        self.place = (self.place + len(keys)) % 16
        return loss


def plain_moco(task, model, called, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for inputs, _ in toys.whole_batches(task.train_data, 8, 4):
        list(model.modules())[-1].loss(called(inputs.chunk(ranks)[rank])).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_first_rank_gives_what_pytorchs_ddp_does_and_a_stored_run_keeps_its_queue():
    def build():
        return nn.Sequential(nn.BatchNorm1d(5), Moco())

    def under_ddp():
        rank, model = World.join(60).rank, toys.seeded(build)
        return plain_moco(task, model, nn.parallel.DistributedDataParallel(model), rank, 2)

    task = toys.batchnorm_task(model=build, loss=lambda model, batch: model[1].loss(model(batch[0])), val_data=None)
    expected = on_ranks(2, under_ddp)[0]
    assert_weights(train(task, "ddp=2", buffers="first-rank", **EVEN).weights, expected, 1e-12)
    stored = train(task, "ddp=2", defaults="v0.1", **EVEN).weights
    assert_weights({"queue": stored["1.queue"]}, {"queue": expected["1.queue"]}, 1e-12)
    assert stored["0.num_batches_tracked"] == 8


@pytest.mark.parametrize("persistent", [True, False])
def test_queue_in_batch_loss_is_that_of_one_process(persistent, tmp_path):
    method = {"embed": lambda model, batch: model(batch[0]), "batch_loss": Moco.loss}
    task = samerun.Task(model=lambda: Moco(persistent), train_data=toys.batchnorm_task().train_data, **method)
    run = resumed(task, tmp_path, "ddp=2", **EVEN | {"batch": {"size": 8, "micro": 2}})
    expected = plain_moco(task, model := toys.seeded(Moco), model)
    assert_weights(run.weights, {name: expected[name] for name in run.weights}, 1e-12)
    assert ("queue" in run.weights) == persistent


@pytest.mark.parametrize(
    ("layout", "options"),
    [("ddp=2", {}), ("fsdp=2", {"parallel": {"activation_checkpointing": True}}), ("single", {"exact": True})],
)
def test_instancenorm_statistics_are_those_of_one_process(layout, options):
    def block():
        norm = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
        layers = nn.Linear(5, 8), nn.Unflatten(1, (2, 4)), norm, norm, nn.Flatten(), nn.Linear(8, 5), nn.BatchNorm1d(5)
        return nn.Sequential(*layers)

    assert_weights(train(task_of(block), layout, **SGD | options).weights, plain(task_of(block)), 1e-12)


def test_whole_model_in_eval_mode_trains_with_dropout_in_its_frozen_parts():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertModel

    def modes(build, **settings):
        model = build()
        make_trainer(toys.batchnorm_task(model=model), **settings)
        return {module.training for module in model.modules() if isinstance(module, nn.Dropout)}

    def loaded():
        blocks = (nn.Sequential(nn.Linear(5, 5), nn.Dropout()) for _ in "ab")
        return nn.Sequential(*blocks, nn.Linear(5, 3)).eval()

    def bert():
        return BertModel(BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=4)).eval()

    def wished():
        model = loaded().train()
        model[0].eval()
        return model

    frozen = {"optimizer": {"freeze": ["0.*"]}}
    assert modes(loaded, **frozen) == {True}
    assert modes(lambda: get_peft_model(loaded(), LoraConfig(target_modules=["2"]))) == {True}
    assert modes(lambda: nn.Sequential(loaded(), nn.Linear(3, 3)), optimizer={"freeze": ["0.0.*"]}) == {True, False}
    assert modes(lambda: nn.Sequential(bert(), nn.Linear(3, 3)), optimizer={"freeze": ["0.encoder.*"]}) == {True}
    assert modes(wished, **frozen) == modes(loaded, defaults="v0.1", **frozen) == {True, False}
