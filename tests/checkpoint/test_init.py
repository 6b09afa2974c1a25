import argparse
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from samerun import InputError
from samerun.cli.export import export
from tests import toys
from tests.runs import assert_same_run, assert_weights, make_trainer, train

EMA = {"decay": 0.5}


def state(build=toys.TiedModel, seed=7):
    return {name: tensor.clone() for name, tensor in toys.seeded(build, seed).state_dict().items()}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def without(weights, *names):
    return {name: tensor for name, tensor in weights.items() if name not in names}


def start(path, task=None, **init):
    """The weights at step 0."""
    return make_trainer(task or toys.tied_task(), init={"path": path, **init}).weights()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="weights.pt", **options):
        (save_file if name.endswith(".safetensors") else torch.save)(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("source")
    settings = {"duration": "4 steps", "checkpoint": {"every": "2 steps"}, "optimizer": {"freeze": "0.*"}}
    return run_dir, train(toys.batchnorm_task(), run_dir=run_dir, ema=EMA, seed=3, **settings)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.PTH", "a.bin", "a.ckpt"])
def test_each_kind_of_file_is_loaded(saved, name):
    assert_weights(start(saved(state(), name)), state())


def test_an_old_style_half_precision_file_is_loaded_and_cast(saved):
    halves = {name: tensor.half() for name, tensor in state().items()}
    path = saved(halves, _use_new_zipfile_serialization=False)
    assert_weights(start(path), {name: tensor.double() for name, tensor in halves.items()})


@pytest.mark.parametrize("ema", [False, True])
def test_a_run_its_checkpoint_and_its_export_give_its_weights_and_buffers(source, tmp_path, ema):
    run_dir, result = source
    expected = result.ema if ema else result.weights
    export(run_dir, tmp_path / "out.safetensors", ema=ema)
    assert_weights(start(run_dir, toys.batchnorm_task(), ema=ema), expected)
    assert_weights(start(run_dir / "checkpoints/step-00000004", toys.batchnorm_task(), ema=ema), expected)
    assert_weights(start(tmp_path / "out.safetensors", toys.batchnorm_task()), expected)


def test_only_weights_are_taken_from_a_run(source):
    run_dir, result = source
    task, batch = toys.batchnorm_task(), {"size": 12}
    tuned = train(task, init={"path": run_dir}, duration="3 steps", batch=batch, data={"shuffle": False})
    model = toys.seeded(toys.batchnorm_model)
    model.load_state_dict(result.weights)
    optimizer = torch.optim.AdamW(toys.decay_groups(model, 0.1), lr=0.01)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 3), optimizer)
    assert tuned.step == 3
    assert_weights(tuned.weights, model.state_dict(), 1e-12)


def test_the_ema_starts_as_the_loaded_weights(saved):
    assert_weights(make_trainer(toys.tied_task(), ema=EMA, init={"path": saved(state())}).weights(ema=True), state())


@pytest.mark.parametrize(
    ("key", "ema_key"), [("state_dict", "state_dict_ema"), ("model", "model_ema"), ("net", "ema_state_dict")]
)
def test_other_trainers_checkpoints_give_their_weights_or_their_ema(saved, key, ema_key):
    rest = {"args": argparse.Namespace(lr=1), "model": {"width": 10}, "rng": torch.get_rng_state()}
    path = saved(rest | {key: state(), ema_key: prefixed("module.", state(seed=8))})
    assert_weights(start(path), state())
    assert_weights(start(path, ema=True), state(seed=8))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model.", "_orig_mod.module.model."])
def test_wrapper_prefixes_are_removed(saved, prefix):
    weights = {name.replace(".up.", "._checkpoint_wrapped_module.up."): t for name, t in state().items()}
    assert_weights(start(saved(prefixed(prefix, weights))), state())


def test_a_wrapper_may_have_tensors_of_its_own(saved):
    path = saved(torch.optim.swa_utils.AveragedModel(toys.seeded(toys.TiedModel, 7)).state_dict())
    with pytest.raises(InputError, match=r"fit the model.\nNot in the model: n_averaged.\n"):
        start(path)
    assert_weights(start(path, exclude="n_averaged"), state())


@pytest.mark.parametrize("prefix", ["", "module.", "model."])
@pytest.mark.parametrize("own", ["model", "module"])
def test_a_models_own_name_is_not_taken_for_a_wrapper(saved, own, prefix):
    def build():
        return nn.Sequential(OrderedDict({own: toys.TiedModel()}))

    task = toys.tied_task(model=build)
    assert_weights(start(saved(prefixed(prefix, state(build))), task), state(build))
    assert_weights(start(saved(prefixed(prefix, state())), task, rename={"": own}), state(build))


def test_excluded_tensors_keep_their_fresh_values(saved):
    path = saved(without(state(), "norm.bias") | {"blocks.1.up.weight": torch.ones(2), "aux.weight": torch.ones(2)})
    fresh = {name: t for name, t in state(seed=0).items() if name.startswith("blocks.1.") or name == "norm.bias"}
    assert_weights(start(path, exclude=["blocks.1.*", "aux.*", "norm.bias"]), state() | fresh)


def test_rename_takes_the_longest_prefix_of_whole_parts(saved):
    def theirs(name):
        return "module." + name.replace("blocks.2", "layers.10").replace("blocks", "layers")

    path = saved({theirs(name): tensor for name, tensor in state().items()})
    assert_weights(
        start(path, rename={"layers.": "blocks.", "layers.1": "blocks.1", "layers.10.*": "blocks.2.*"}), state()
    )


@pytest.mark.parametrize("absent", ["head.weight", "embedding.weight"])
def test_either_name_of_a_tied_weight_is_enough(saved, absent):
    assert_weights(start(saved(without(state(), absent), "a.safetensors")), state())


def test_excluding_one_name_of_a_tied_weight_excludes_both(saved):
    fresh = dict.fromkeys(["head.weight", "embedding.weight"], state(seed=0)["head.weight"])
    assert_weights(start(saved(state()), exclude="head.*"), state() | fresh)


def test_extra_state_is_passed_over_in_every_kind_of_source(tmp_path, saved):
    class Noted(toys.TiedModel):
        def get_extra_state(self):
            return torch.ones(1)

        def set_extra_state(self, state):
            pass

    task = toys.tied_task(model=Noted)
    result = train(task, run_dir=tmp_path / "run", duration="1 step")
    export(tmp_path / "run", tmp_path / "out.safetensors")
    for path in (tmp_path / "run", tmp_path / "out.safetensors", saved(result.weights)):
        assert_weights(start(path, task), result.weights)


def test_every_misfit_is_listed(saved):
    odd = {"extra": torch.ones(1), "norm.weight": torch.ones(3), "head.weight": torch.zeros(13, 10)}
    with pytest.raises(InputError) as caught:
        start(saved(without(state(), "norm.bias", "blocks.0.up.bias") | odd))
    assert caught.value.setting == "init.path"
    assert str(caught.value).splitlines()[1:-1] == [
        "Missing: blocks.0.up.bias, norm.bias.",
        "Not in the model: extra.",
        "Of another shape: norm.weight ((3,), but the model has (10,)).",
        "Tied in the model, but different here: head.weight and embedding.weight.",
    ]


@pytest.mark.parametrize(
    ("name", "init", "message"),
    [
        ("a.pt", {"exclude": "haed.*"}, "matches no tensor"),
        ("a.pt", {"exclude": "*"}, "nothing would be loaded"),
        ("a.pt", {"rename": {"block": "layer"}}, "no name starts"),
        ("a.pt", {"rename": {"blocks.0": "blocks.1"}}, "would both be loaded as blocks.1"),
        ("a.pt", {"ema": True}, "holds no EMA"),
        ("a.safetensors", {"ema": True}, "just one set of weights"),
        ("a.npz", {}, "must be a run folder or end in"),
    ],
)
def test_settings_that_cannot_apply_are_refused(saved, name, init, message):
    with pytest.raises(InputError, match=message):
        start(saved(state(), name), **init)


def test_paths_without_weights_are_refused(saved, tmp_path):
    for content in ({"weights": state()}, [torch.ones(1)], {}):
        with pytest.raises(InputError, match="holds no state dict"):
            start(saved(content))
    with pytest.raises(InputError, match=r"no run folder. Name a file: weights.pt"):
        start(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        start(tmp_path / "absent.pt")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_damaged_files_are_named(saved, name):
    path = saved(state(), name)
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], b"version https://git-lfs", b"\x80\x02J\x01", b"hello"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=name):
            start(path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_never_run(saved, tmp_path, is_zip):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(InputError, match="could run any code"):
        start(saved({"state_dict": state(), "more": Touches()}, _use_new_zipfile_serialization=is_zip))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("layout", ["ddp=2", "zero=2"])
def test_several_ranks_give_the_single_process_run(tmp_path, layout):
    train(toys.tied_task(), run_dir=tmp_path, duration="2 steps", ema=EMA, seed=3)
    settings = {"init": {"path": tmp_path, "ema": True, "exclude": "blocks.2.*"}, "ema": EMA, "duration": "4 steps"}
    assert_same_run(train(toys.tied_task(), layout, **settings), train(toys.tied_task(), **settings), 1e-12)


def test_init_applies_until_there_is_a_checkpoint(source, tmp_path):
    path = shutil.copytree(source[0], tmp_path / "source")
    task, settings = toys.batchnorm_task(), {"init": {"path": path}, "ema": EMA, "duration": "6 steps"}
    unbroken = train(task, **settings)
    assert_weights(make_trainer(task, run_dir=tmp_path / "run", **settings).weights(), source[1].weights)
    train(task, run_dir=tmp_path / "run", stop_after="3 steps", **settings)
    assert make_trainer(task, run_dir=tmp_path / "run", **settings).step == 3
    shutil.rmtree(path)
    assert_same_run(train(task, run_dir=tmp_path / "run", **settings), unbroken)
