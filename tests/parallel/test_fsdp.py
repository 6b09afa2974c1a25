"""What is particular to `fsdp`."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import samerun
from tests import toys
from tests.runs import allocated_peak, assert_same_run, make_trainer, on_layout, train

SHORT = {"duration": "4 steps", "batch": {"size": 12, "micro": 4}}
SGD = {"name": "momentum", "lr": 0.05}


def test_a_rank_holds_only_its_share_and_the_ranks_build_one_after_another(tmp_path):
    def build():
        (tmp_path / "building").touch(exist_ok=False)
        model = toys.TiedModel()
        torch.ones(500, 500).matrix_power(64)  # long enough for another rank to come by
        (tmp_path / "building").unlink()
        return model

    def run():
        trainer = make_trainer(toys.tied_task(model=build), layout="fsdp=3", ema={}, **SHORT)
        trainer.fit()
        state = trainer._placed
        moments = [entry["exp_avg"] for entry in trainer._run.phases[0].updater.optimizer.state.values()]
        tensors = [p.to_local() for p in state.model.module.parameters()], [s.local for s in state.ema.shards.values()]
        return [sum(tensor.numel() for tensor in kind) for kind in (*tensors, moments)]

    shares, whole = on_layout("fsdp=3", run), sum(p.numel() for p in toys.TiedModel().parameters())
    assert [sum(kind) for kind in zip(*shares, strict=True)] == [whole] * 3
    assert max(map(max, shares)) < 0.4 * whole


def test_tasks_own_clipping_sees_the_whole_model():
    task = toys.tied_task(clip=lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1))
    expected = train(toys.tied_task(), optimizer=SGD, clip={"value": 0.1}, **SHORT)
    assert_same_run(train(task, "fsdp=2", optimizer=SGD, **SHORT), expected, 1e-12)


def test_weight_that_two_blocks_share_stays_tied():
    def build():
        model = toys.TiedModel(0.2)
        model.blocks[2].up.weight = model.blocks[0].up.weight
        return model

    task = toys.tied_task(model=build)
    assert_same_run(train(task, "fsdp=2", optimizer=SGD, **SHORT), train(task, optimizer=SGD, **SHORT), 1e-12)


@pytest.mark.parametrize("dtypes", [{"param_dtype": "bf16"}, {"param_dtype": "fp16"}, {"reduce_dtype": "bf16"}])
@pytest.mark.slow
def test_own_mixed_precision_is_near_fp32_and_keeps_fp32_weights(dtypes):
    task, settings = toys.batchnorm_task(), SHORT | {"optimizer": SGD, "precision": "fp32"}
    run, full = (train(task, "fsdp=2", parallel=parallel, **settings) for parallel in (dtypes, {}))
    gap = max((run.weights[name] - weight).abs().max() for name, weight in full.weights.items())
    assert 1e-7 < gap < 2e-2
    assert run.weights["0.weight"].dtype == torch.float32


def test_function_that_builds_another_model_on_each_rank_is_refused():
    def build():
        torch.seed()
        return toys.TiedModel()

    with pytest.raises(samerun.InputError, match="other values of embedding"):
        train(toys.tied_task(model=build), "fsdp=2", **SHORT)


def test_bad_setting_found_while_building_reaches_every_rank():
    def run():
        with pytest.raises(samerun.InputError) as error:
            make_trainer(toys.tied_task(), layout="fsdp=2", optimizer={"freeze": ["nothing"]})
        return error.value.setting

    assert on_layout("fsdp=2", run) == ["optimizer.freeze"] * 2


def test_own_precision_does_nothing_on_other_layouts():
    settings = SHORT | {"precision": "fp32"}
    run = train(toys.tied_task(), parallel={"param_dtype": "fp16"}, **settings)
    assert_same_run(run, train(toys.tied_task(), **settings))


@pytest.mark.slow
def test_forward_with_recomputation_keeps_no_more_in_bf16_than_in_fp32():
    def model():
        return nn.Sequential(nn.Linear(5, 256), *(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))

    def forward_peak(precision):
        peaks = []

        def loss(model, batch):
            peaks.append(allocated_peak(lambda: outputs.append(model(batch[0]))))
            return outputs.pop().float().square().mean()

        outputs, parallel = [], {"activation_checkpointing": True}
        task = toys.batchnorm_task(model=model, loss=loss, val_data=None)
        make_trainer(task, layout="fsdp=2", precision=precision, parallel=parallel, **SHORT).fit()
        return peaks[-1]

    bf16, fp32 = on_layout("fsdp=2", lambda: (forward_peak("bf16"), forward_peak("fp32")))[0]
    assert bf16 <= fp32 + 256 * 256 * 2  # one block's cast weight, of twelve


def test_with_tp_each_block_is_split_only_once_the_one_before_is_sharded():
    from torch.distributed.tensor.parallel import ColwiseParallel

    def run():
        sharded = []

        def plan(model):
            class Watched(ColwiseParallel):
                def _apply(self, *arguments):
                    sharded.append(sum(hasattr(block.norm.weight, "placements") for block in model.blocks))
                    return super()._apply(*arguments)

            return toys.tensor_plan(model) | {"blocks.*.up": Watched()}

        make_trainer(toys.tied_task(tensor_plan=plan), layout="fsdp=1,tp=2")
        return sharded

    assert on_layout("fsdp=1,tp=2", run)[0] == [0, 1, 2]


def test_resume_on_a_layout_where_param_dtype_stops_or_starts_applying_says_so(tmp_path):
    class Summary(samerun.Hook):
        def on_start(self, event):
            (tmp_path / "summary").write_text(event.summary)

    settings = SHORT | {"precision": "fp32", "parallel": {"param_dtype": "bf16"}, "run_dir": tmp_path / "run"}
    for step, layout, note in [(1, "fsdp=2", None), (2, "ddp=2", "stops applying"), (3, "fsdp=1", "starts applying")]:
        train(toys.tied_task(), layout, [Summary()], stop_after=f"{step} steps", **settings)
        notes = [line for line in (tmp_path / "summary").read_text().splitlines() if "param_dtype" in line]
        assert [note in line for line in notes] == [True] * bool(note)


def test_a_forward_under_autocast_leaves_no_16_bit_copy_of_a_linear_weight():
    def build():
        blocks = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(nn.Linear(5, 256), *blocks, nn.Linear(256, 512))

    def left_by_forward(precision):
        left = []

        def loss(model, batch):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
                result = nn.functional.cross_entropy(model(batch[0]), batch[1])
            left.append(sum(e.nbytes() for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"))
            return result

        task = samerun.Task(model=build, train_data=toys.points(24), loss=loss)
        make_trainer(task, layout="fsdp=2", precision=precision, **SHORT).fit()
        return left[-1]

    full, mixed = on_layout("fsdp=2", lambda: [left_by_forward(precision) for precision in ("fp32", "bf16")])[0]
    assert 0 < mixed < full + 2 * 256 * 256  # the bytes of one block's copy


def test_a_gradient_penalty_under_autocast_is_that_of_single():
    def build():
        blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in "ab"]
        return nn.Sequential(nn.Linear(5, 8, bias=False), *blocks, nn.Linear(8, 1, bias=False))

    def penalty(model, batch):
        inputs = batch[0].requires_grad_()
        (gradient,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return gradient.float().square().mean() * 100

    task = samerun.Task(model=build, train_data=toys.points(24), loss=penalty)
    start = toys.seeded(build).state_dict()
    sharded, single = (train(task, layout, precision="bf16", optimizer=SGD, **SHORT) for layout in ("fsdp=2", "single"))
    for name, expected in single.weights.items():
        assert (sharded.weights[name] - expected).norm() < 0.03 * (expected - start[name]).norm(), name
