"""DPO in `language-model`. TRL's trainer is the oracle."""

import math

import pytest
import torch

from samerun import InputError, Packer
from samerun.cli.export import export
from samerun.cli.train import train
from samerun.tasks.language_model import make_task
from tests.commands import verified
from tests.runs import assert_same_run, logged, make_trainer
from tests.runs import train as train_on
from tests.tasks.test_hugging_face import RUN, load, save_model, sentences, write_records
from tests.tasks.test_large_models import write_config

PAIRS = [
    {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}
    for prompt, chosen, rejected in zip(*(sentences(16, seed) for seed in range(3)), strict=True)
]


@pytest.fixture(scope="module")
def task_args(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    data = write_records(folder / "pairs.jsonl", PAIRS)
    return {"model": save_model(folder / "model"), "data": data, "context": 64, "val_share": 0, "dpo": {"beta": 0.2}}


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
@pytest.mark.slow
def test_20_steps_have_the_losses_of_trls_trainer(tmp_path, task_args, lora):
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from trl import DPOConfig, DPOTrainer

    recipe = {"optimizer": {"lr": 2e-3, "weight_decay": 0.0}, "data": {"shuffle": False}, "precision": "fp32"}
    batch = {"size": 4, "micro": 2}
    trainer = make_trainer(make_task(**task_args, lora=lora), duration="20 steps", batch=batch, **recipe)
    start = trainer.weights()
    losses = [step.metrics["loss"].item() for step in trainer.steps()]

    model, tokenizer = load(task_args["model"])
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"))
        model.base_model.model.load_state_dict({name: start[name] for name in start if ".reference." not in name})
    settings = DPOConfig(
        tmp_path,
        **{"beta": 0.2, "learning_rate": 2e-3, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 20},
        **{"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential", "use_cpu": True, "bf16": False},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "gradient_checkpointing": False},
    )
    reference = None if lora else load(task_args["model"])[0]
    theirs = DPOTrainer(model, reference, settings, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer)
    theirs.train()
    assert losses == pytest.approx([line["loss"] for line in theirs.state.log_history if "loss" in line], abs=1e-4)
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.lengthy
def test_it_passes_verify_in_bf16(tmp_path, task_args):
    config = write_config(tmp_path, task_args | {"val_share": 0.2}, precision="bf16")
    verified(config, "--layout=fsdp=2", "--steps=2")


def test_the_reference_is_the_start_that_init_gives_and_is_not_exported(tmp_path, task_args):
    tuned = load(task_args["model"])[0]
    tuned.lm_head.weight.data *= 2
    tuned.save_pretrained(tmp_path / "tuned")
    train(write_config(tmp_path, task_args, init={"path": tmp_path / "tuned"}))
    assert logged(tmp_path / "run")[0]["loss"] == pytest.approx(torch.tensor(2).log().item(), abs=1e-6)
    export(tmp_path / "run", tmp_path / "out")
    assert not torch.equal(load(tmp_path / "out")[0].lm_head.weight, tuned.lm_head.weight)


def plain_loss(policy, reference, pairs):
    """DPO's loss by its formula, from the models' own forwards."""

    def log_likelihood(model, row):
        logits = model(row["tokens"][None]).logits[0]
        return -torch.nn.functional.cross_entropy(logits, row["targets"], reduction="sum")

    gains = torch.tensor(
        [[(log_likelihood(policy, row) - log_likelihood(reference, row)).item() for row in pair] for pair in pairs]
    )
    return -torch.nn.functional.logsigmoid(0.2 * (gains[:, 0] - gains[:, 1])).mean().item()


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.5}], ids=["whole", "lora"])
def test_dropout_is_off_but_under_the_old_defaults(tmp_path, task_args, lora):
    def run(**changes):
        return train_on(make_task(**task_args | changes), defaults=changes.get("defaults", "v0.2"), **RUN)

    dropping = {"model_config": {"attention_dropout": 0.5}, "lora": lora}
    result = run(**dropping)
    assert result.lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-12)
    assert_same_run(result, run(lora=lora and {"rank": 2}))
    old = run(**dropping, defaults="v0.1")
    assert abs(old.lines[0]["loss"] - math.log(2)) > 0.01
    assert not any(".reference." in name for name in old.weights)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "alpha": 8}], ids=["whole", "lora"])
@pytest.mark.slow
def test_each_round_compares_with_its_own_start_also_after_a_resume(tmp_path, task_args, lora):
    from peft import PeftModel

    def run(name, arguments, source=None, **settings):
        (tmp_path / name).mkdir(exist_ok=True)
        settings |= {"init": {"path": tmp_path / source / "run"}} if source else {}
        recipe = {"optimizer": {"lr": 0.01}, "batch": {"size": len(PAIRS)}, "log": {"every": "1 step"}}
        train(write_config(tmp_path / name, arguments | {"lora": lora}, **recipe, **settings))
        return [line["loss"] for line in logged(tmp_path / name / "run")]

    def exported(name, folder, **options):
        export(tmp_path / name / "run", tmp_path / folder, **options)
        return tmp_path / folder

    texts = write_records(tmp_path / "texts.jsonl", [{"text": text} for text in sentences(16)])
    tuning = task_args | {"data": texts, "dpo": None, "packing": False}
    run("tuned", tuning)
    pairs = list(make_task(**task_args).train_data)
    for source, name in ("tuned", "first"), ("first", "second"):
        run(name, task_args, source, stop_after="2 steps")
        start, halfway = (load(exported(run_name, f"{name}-{run_name}"))[0] for run_name in (source, name))
        losses = run(name, task_args, source)
        assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
        assert losses[2] == pytest.approx(plain_loss(halfway, start, pairs), abs=1e-4)
        assert losses[2] < 0.65
    if lora:
        adapted = PeftModel.from_pretrained(load(task_args["model"])[0], exported("second", "adapter", adapter=True))
        assert plain_loss(adapted, load(exported("second", "merged"))[0], pairs) == pytest.approx(math.log(2), abs=1e-4)
    assert len(run("tuned-again", tuning, "second")) == 3


@pytest.mark.parametrize(("layout", "precision"), [("fsdp=2", "bf16"), ("tp=2", "fp64")])
@pytest.mark.slow
def test_trained_adapters_start_level_with_their_reference_when_split(tmp_path, task_args, layout, precision):
    task = make_task(**task_args | {"model": save_model(tmp_path, dtype=torch.bfloat16)}, lora={"rank": 2})
    train_on(task, run_dir=tmp_path / "first", precision=precision, **RUN)
    second = train_on(task, layout, init={"path": tmp_path / "first"}, precision=precision, **RUN)
    assert second.lines[0]["margin"] == 0
    assert second.lines[-1]["margin"] != 0


def test_a_model_that_is_stored_in_bf16_starts_level_with_its_reference(tmp_path, task_args):
    changes = {"model": save_model(tmp_path, dtype=torch.bfloat16), "val_share": 0.5}
    assert make_trainer(make_task(**task_args | changes), precision="bf16", **RUN).evaluate()["val/margin"] == 0


def test_chats_of_each_usual_form_give_the_same_rows(tmp_path, task_args):
    asked, answers = [{"role": "user", "content": "the cat"}], {"chosen": "runs", "rejected": "sleeps"}
    replies = {key: [{"role": "assistant", "content": text}] for key, text in answers.items()}
    records = [
        {"prompt": asked} | replies,
        {"prompt": asked} | answers,
        {"prompt": "the cat"} | {key: asked + reply for key, reply in replies.items()},
    ]
    task = make_task(**task_args | {"data": write_records(tmp_path / "chats.jsonl", records)})
    tokenizer = load(task_args["model"])[1]
    for pair in (task.train_data[index] for index in range(3)):
        learned = [tokenizer.decode(row["targets"][row["targets"] != Packer.IGNORED]) for row in pair]
        assert learned == ["runs<|end|>\n", "sleeps<|end|>\n"]


def test_a_cut_pair_is_kept_only_if_its_answers_still_differ(tmp_path, task_args):
    long = " the dog" * 9
    answers = [(" runs" + long, " sleeps"), (long + " runs", long + " sleeps")]
    records = [{"prompt": "the cat", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    changes = {"data": write_records(tmp_path / "long.jsonl", records), "context": 10, "overlong": "cut"}
    task = make_task(**task_args | changes)
    [(chosen, rejected)] = task.train_data
    assert load(task_args["model"])[1].decode(chosen["tokens"]).startswith("<s>the cat runs the dog")
    assert len(chosen["tokens"]) == 10
    assert task.tokens_per_sample == 10 + len(rejected["tokens"])


def test_pairs_are_held_out_whole_and_with_their_copies(tmp_path, task_args):
    task = make_task(**task_args | {"data": write_records(tmp_path / "twice.jsonl", PAIRS * 2), "val_share": 0.3})
    trained, scored, every = (
        [rows.samerun_show(index) for index in range(len(rows))]
        for rows in (task.train_data, task.val_data, make_task(**task_args).train_data)
    )
    assert scored and set(scored).isdisjoint(trained)
    assert sorted(trained + scored) == sorted(every * 2)


def test_what_does_not_go_with_it_is_refused(tmp_path, task_args):
    (tmp_path / "text.txt").write_text("the cat")
    for changes, message in [
        ({"dpo": None}, "is a preference pair. Set task_args.dpo"),
        ({"dpo": {"beta": 0}}, "dpo.beta is 0"),
        ({"context": 1}, "16 record.s. with a prompt are longer than context"),
        ({"context": 1, "overlong": "cut"}, "no answer is left"),
        ({"packing": True}, "packing does not apply"),
        ({"data": tmp_path / "text.txt"}, "is plain text"),
        (
            {"data": write_records(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b"}])},
            "a.jsonl:1.*no key 'rejected'",
        ),
        ({"lora": {"rank": 1, "modules_to_save": ["lm_head"]}}, "modules_to_save changes that"),
    ]:
        with pytest.raises(InputError, match=message):
            make_trainer(make_task(**task_args | changes), **RUN)
