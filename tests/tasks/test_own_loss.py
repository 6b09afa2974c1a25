"""A task without a loss of its own, on Transformers' models. The oracle is a plain loop on the whole batch."""

from dataclasses import replace

import pytest
import torch
import transformers as hf
from torch import nn

import samerun
from samerun import InputError
from samerun.checkpoint.record import Record
from samerun.model.blocks import find_blocks
from tests.runs import assert_same_run, logged, make_trainer, on_layout, tensor_scalars, train
from tests.tasks.own_models import RUN, SIZE, STEPS, distilbert, plain_loop, task_of, tokenizer

KINDS = ["classes", "regression", "several labels", "tags", "answers", "seq2seq", "speech", "ctc sum", "ctc mean"]
KINDS += ["boxes", "focal boxes"]
CHECKPOINTED = {"parallel": {"activation_checkpointing": True}}


def lengthy(*values):
    return pytest.param(*values, marks=pytest.mark.lengthy)


def assert_plain_loop(result, task, tolerance=2e-4):
    first, weights, losses, val_loss = plain_loop(task)
    assert [line["loss"] for line in result.lines if "loss" in line] == pytest.approx(losses, rel=tolerance)
    assert result.lines[-1]["val/loss"] == pytest.approx(val_loss, rel=tolerance)
    ours, theirs = (torch.cat([(w[name] - first[name]).flatten() for name in first]) for w in (result.weights, weights))
    assert (ours - theirs).norm() < 5 * tolerance * theirs.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_micro_batches_give_the_loss_of_the_whole_batch(kind):
    assert_plain_loop(train(task := task_of(kind), **RUN), task)


@pytest.mark.parametrize("kind", [lengthy(kind) for kind in ("ctc sum", "boxes", "focal boxes")])
def test_so_they_do_with_counts_on_the_device(kind):
    with tensor_scalars():
        assert_plain_loop(train(task := task_of(kind), **RUN), task)


@pytest.mark.parametrize("layout", ["fsdp=2", lengthy("ddp=2")])
@pytest.mark.parametrize("kind", [kind if kind in ("seq2seq", "boxes") else lengthy(kind) for kind in KINDS])
@pytest.mark.slow
def test_so_do_ranks_with_activation_checkpointing(kind, layout):
    settings = RUN | CHECKPOINTED | {"batch": {"size": SIZE, "micro": 1}}
    assert_plain_loop(train(task := task_of(kind), layout, **settings), task)


@pytest.mark.parametrize("kind", [lengthy("tags"), lengthy("seq2seq"), lengthy("boxes")])
def test_bf16_on_fsdp_is_the_run_of_one_process(kind):
    task, settings = task_of(kind), RUN | {"precision": "bf16"}
    sharded = train(task, "fsdp=2", **settings | CHECKPOINTED)
    assert_same_run(sharded, train(task, **settings), 1e-2)
    assert sharded.lines[0]["loss"] == pytest.approx(plain_loop(task)[2][0], rel=2e-2)


@pytest.mark.lengthy
def test_a_detection_loss_does_not_average_its_boxes_over_ranks():
    def model():
        backbone = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
        backbone |= {"patch_size": 4, "num_windows": 4, "window_block_indices": [0], "out_indices": [1, 2]}
        sizes = {"d_model": 32, "decoder_ffn_dim": 16, "decoder_layers": 2, "num_queries": 6, "group_detr": 2}
        sizes |= {
            "decoder_self_attention_heads": 2,
            "decoder_cross_attention_heads": 2,
            "projector_scale_factors": [1.0],
        }
        config = hf.LwDetrConfig(backbone_config=hf.LwDetrViTConfig(**backbone), num_labels=3, dropout=0.0, **sizes)
        model = hf.LwDetrForObjectDetection(config).train()
        for norm in model.modules():  # whose statistics would be those of a micro-batch
            if isinstance(norm, nn.BatchNorm2d):
                norm.forward = lambda hidden: hidden
        return model

    task = task_of("boxes", model=model)
    assert_plain_loop(train(task, "ddp=2", **RUN), task)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("speech", {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4, "dropout": 0.1}),
        lengthy("ctc mean", {"layerdrop": 0.4, "hidden_dropout": 0.1, "mask_time_prob": 0.2, "mask_time_length": 2}),
        lengthy("seq2seq", {"dropout_rate": 0.1, "num_layers": 1}),
    ],
)
@pytest.mark.slow
def test_dropped_layers_and_dropout_are_the_same_when_sharded_and_recomputed(kind, changes):
    task = task_of(kind, changes)
    assert_same_run(train(task, "fsdp=2", **RUN | CHECKPOINTED), train(task, **RUN), 1e-4)


def hybrid():
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    return hf.JambaForSequenceClassification(hf.JambaConfig(**sizes, num_labels=3, use_mamba_kernels=False))


def test_layers_that_appear_once_are_blocks():
    model = hybrid()
    assert len(set(map(type, model.model.layers))) == 2
    assert find_blocks(model, None) == list(model.model.layers)
    assert_plain_loop(train(task := task_of("classes", model=hybrid), **RUN | CHECKPOINTED), task)


def test_a_run_that_was_stored_with_other_blocks_keeps_its_dropout(tmp_path, monkeypatch):
    task = task_of("classes", {"n_layers": 1, "dropout": 0.3})
    without_blocks = train(replace(task, blocks=lambda model: []), **RUN)
    with monkeypatch.context() as earlier_release:
        saved = Record.saved
        earlier_release.setattr(Record, "saved", lambda r: {k: v for k, v in saved(r).items() if "marked" not in k})
        train(replace(task, blocks=lambda model: []), **RUN, run_dir=tmp_path, stop_after="1 step")
    train(task, **RUN, run_dir=tmp_path, stop_after="2 steps")
    assert_same_run(train(task, **RUN, run_dir=tmp_path), without_blocks)
    assert train(task, **RUN).lines != logged(tmp_path)


def test_a_tokenizer_pads_a_dataset_that_still_has_its_text():
    from datasets import Dataset

    task = task_of("classes")
    data = Dataset.from_list([sample | {"text": "a film"} for sample in task.train_data])
    own = replace(task, train_data=data, val_data=data.select(range(SIZE)), collate=None, processor=tokenizer())
    assert_plain_loop(train(own, **RUN), task)
    with pytest.raises(InputError, match="input_ids is a list"):
        make_trainer(
            replace(own, train_data=data.select([0] * SIZE * STEPS), val_data=None, processor=None), **RUN
        ).fit()


def without_labels(kind):
    task = task_of(kind)
    return replace(task, collate=lambda samples: {k: v for k, v in task.collate(samples).items() if k != "labels"})


def coupled():
    text = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=text, vision_config=text | {"image_size": 8, "patch_size": 4})
    data = [{"input_ids": torch.randint(16, (4,)), "pixel_values": torch.randn(3, 8, 8)} for _ in range(SIZE * STEPS)]
    collate = lambda samples: torch.utils.data.default_collate(samples) | {"return_loss": True}  # noqa: E731
    return samerun.Task(model=lambda: hf.CLIPModel(config), train_data=data, collate=collate)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: without_labels("classes"), "needs labels, but a batch has only input_ids, attention_mask"),
        (lambda: without_labels("seq2seq"), "needs labels, but a batch has only input_ids, attention_mask"),
        (lambda: task_of("classes", model=lambda: distilbert(hf.DistilBertModel)), "a BaseModelOutput, has no loss"),
        (lambda: task_of("classes", collate=lambda samples: (torch.ones(2), torch.ones(2))), "a batch is a tuple"),
        (lambda: task_of("tags", collate=None, processor=tokenizer()), "DataCollatorForTokenClassification"),
        (lambda: task_of("tags", criterion=nn.CrossEntropyLoss()), "gives a TokenClassifierOutput with logits"),
        (lambda: task_of("classes", criterion=lambda *pair: nn.functional.cross_entropy(*pair)), "takes a tensor"),
        (coupled, "(?s)no mean over samples.*the model's own loss"),
    ],
)
def test_a_loss_that_cannot_be_had_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make(), **RUN).fit()


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [
        ("classes", nn.CrossEntropyLoss()),
        ("regression", nn.MSELoss()),
        ("classes", lambda output, target: nn.functional.cross_entropy(output.logits, target)),
    ],
)
def test_pytorchs_criteria_get_the_logits_and_a_function_gets_the_output(kind, criterion):
    assert_plain_loop(train(task := task_of(kind, criterion=criterion), **RUN), task)


@pytest.mark.slow
def test_a_layout_is_refused_if_it_has_no_cuts_or_its_types_or_padding_do_not_suit_the_loss():
    task = task_of("answers")
    ragged = [one | {"input_ids": one["input_ids"] * (1 + number % 4)} for number, one in enumerate(task.train_data)]

    def run():
        with pytest.raises(InputError, match=r"pp, which needs Task\.layers"):
            make_trainer(task, layout="pp=2", **RUN)
        narrow = {"precision": "bf16", "parallel": {"param_dtype": "bf16"}}
        with pytest.raises(InputError, match="detection losses need fp32"):
            make_trainer(task_of("boxes"), layout="fsdp=2", **RUN | narrow).evaluate()
        with pytest.raises(InputError, match=r"(?s)depends on the padding.*batch\.micro=2"):
            make_trainer(replace(task, train_data=ragged), layout="ddp=2", **RUN | {"batch": {"size": SIZE}}).fit()

    on_layout("ddp=2", run)
