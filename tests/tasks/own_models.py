"""Tiny Transformers models of each kind of task, with samples and collators, and a plain loop to compare with."""

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import samerun

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a", "very", "the", "is", "plot"]
LABELS = {0: "negative", 1: "neutral", 2: "positive"}
SIZE, STEPS, LR = 4, 3, 0.05
RUN = {
    "duration": f"{STEPS} steps",
    "batch": {"size": SIZE, "micro": 2},
    "optimizer": {"name": "sgd", "lr": LR, "momentum": 0.0, "weight_decay": 0.0},
    "data": {"shuffle": False},
    "precision": "fp32",
}


def tokenizer():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def distilbert(kind=hf.DistilBertForSequenceClassification, **changes):
    sizes = {"vocab_size": len(WORDS), "dim": 16, "hidden_dim": 16, "n_layers": 2, "n_heads": 2}
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"), 0.0)
    return kind(hf.DistilBertConfig(**sizes | dropouts | {"id2label": LABELS, "initializer_range": 0.2} | changes))


def t5(**changes):
    sizes = {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(**sizes | {"dropout_rate": 0.0, "decoder_start_token_id": 0} | changes)
    )


def _stacks(width):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": width}
    return {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()}


def whisper(**changes):
    sizes = {"vocab_size": len(WORDS), "d_model": 16, "num_mel_bins": 8, "max_source_positions": 10} | _stacks(16)
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes | tokens | changes))


def wav2vec2(**changes):
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    sizes |= {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 4)}
    dropouts = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
    return hf.Wav2Vec2ForCTC(
        hf.Wav2Vec2Config(**sizes | dropouts | {"layerdrop": 0.0, "mask_time_prob": 0.0} | changes)
    )


def detr(kind=hf.DetrForObjectDetection, **changes):
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"backbone_config": backbone, "d_model": 32, "num_queries": 6, "id2label": LABELS} | _stacks(16)
    return kind(kind.config_class(**sizes | {"dropout": 0.0, "auxiliary_loss": True} | changes))


def _words(count):
    return torch.randint(5, len(WORDS), (count,)).tolist()


def _texts(labels_of, length=None):
    lengths = [length or 3 + number * 5 % 7 for number in range(SIZE * STEPS)]
    return [{"input_ids": _words(length)} | labels_of(number, length) for number, length in enumerate(lengths)]


def _images(boxes):
    def labels(count):
        centres, sides = 0.3 + 0.4 * torch.rand(count, 2), 0.1 + 0.2 * torch.rand(count, 2)
        return hf.BatchFeature({"class_labels": torch.randint(3, (count,)), "boxes": torch.cat([centres, sides], 1)})

    return [{"pixel_values": torch.randn(3, 32, 32), "labels": labels(count)} for count in boxes]


def _sounds(key, *shape):
    return [{key: torch.randn(*shape), "labels": _words(1 + number * 3 % 5)} for number in range(SIZE * STEPS)]


def _collate_sounds(samples):
    labels = pad_sequence([torch.tensor(one["labels"]) for one in samples], batch_first=True, padding_value=-100)
    key = next(iter(samples[0]))
    return hf.BatchFeature({key: torch.stack([one[key] for one in samples]), "labels": labels})


def _collate_images(samples):
    pixels = torch.stack([one["pixel_values"] for one in samples])
    return {"pixel_values": pixels, "labels": [one["labels"] for one in samples]}


def _answer(number, length):
    """Some lie outside the text, and are not counted."""
    return {"start_positions": number % 4 * 3, "end_positions": number % 3 * 4}


BOXES = [3, 1, 0, 0, 0, 0, 0, 0, 4, 2, 1, 0]
"""The first batch has a micro-batch without any, and the second has none at all."""


def task_of(name, changes=None, **fields):
    torch.manual_seed(1)
    changes, padding = changes or {}, hf.DataCollatorWithPadding(tokenizer())
    focal = {"num_feature_levels": 1, "encoder_n_points": 2, "decoder_n_points": 2}
    model, samples, collate = {
        "classes": (distilbert, lambda: _texts(lambda n, _: {"label": n % 3}), padding),
        "regression": (
            lambda **changes: distilbert(id2label={0: "score"}, **changes),
            lambda: _texts(lambda n, _: {"label": n / 5}),
            padding,
        ),
        "several labels": (distilbert, lambda: _texts(lambda n, _: {"labels": [n % 2 * 1.0, 0.0, 1.0]}), padding),
        "tags": (
            lambda **changes: distilbert(hf.DistilBertForTokenClassification, **changes),
            lambda: _texts(lambda n, length: {"labels": [-100, *((n + i) % 3 for i in range(1, length))]}),
            hf.DataCollatorForTokenClassification(tokenizer()),
        ),
        "answers": (
            lambda **changes: distilbert(hf.DistilBertForQuestionAnswering, id2label={0: "a", 1: "b"}, **changes),
            lambda: _texts(_answer, length=7),
            padding,
        ),
        "seq2seq": (
            t5,
            lambda: _texts(lambda n, _: {"labels": _words(1 + n * 3 % 5)}),
            hf.DataCollatorForSeq2Seq(tokenizer()),
        ),
        "speech": (whisper, lambda: _sounds("input_features", 8, 20), _collate_sounds),
        "ctc sum": (wav2vec2, lambda: _sounds("input_values", 80), _collate_sounds),
        "ctc mean": (
            lambda **changes: wav2vec2(ctc_loss_reduction="mean", **changes),
            lambda: _sounds("input_values", 80),
            _collate_sounds,
        ),
        "boxes": (detr, lambda: _images(BOXES), _collate_images),
        "focal boxes": (
            lambda **changes: detr(hf.DeformableDetrForObjectDetection, **focal, **changes),
            lambda: _images(BOXES),
            _collate_images,
        ),
    }[name]
    data = samples()
    given = {"model": lambda: model(**changes), "train_data": data, "val_data": data[:SIZE], "collate": collate}
    return samerun.Task(**given | fields)


def plain_loop(task):
    """SGD on whole batches. Gives the weights before and after, each step's loss, and the validation loss."""
    torch.manual_seed(0)
    model = task.model().train()
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer, losses = torch.optim.SGD(model.parameters(), LR), []
    for step in range(STEPS):
        loss = model(**task.collate(task.train_data[step * SIZE : (step + 1) * SIZE])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return first, model.state_dict(), losses, model.eval()(**task.collate(task.val_data)).loss.item()
