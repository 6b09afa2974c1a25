"""What a user's own Transformers or peft model loads and exports. Transformers and peft are the oracles."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from samerun import InputError
from samerun.cli.export import export
from tests.ranks import on_ranks
from tests.runs import assert_same_run, assert_weights, make_trainer, train
from tests.tasks.own_models import LABELS, RUN, WORDS, distilbert, t5, task_of, tokenizer

TEXT = "a very good film"
CLASSIFIER = hf.AutoModelForSequenceClassification


@pytest.fixture
def base(tmp_path):
    """An encoder without a head."""
    distilbert(hf.DistilBertModel).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def trained(task, tmp_path, layout="single"):
    """The model with the run's weights. The run is in tmp_path/run."""
    weights = train(task, layout, **RUN | {"optimizer": {"lr": 0.03}}, run_dir=tmp_path / "run").weights
    (model := task.model()).load_state_dict(weights)
    return model.eval()


def assert_classifies_as(model, folder):
    scores = {one["label"]: one["score"] for one in hf.pipeline("text-classification", folder)(TEXT, top_k=None)}
    expected = model(torch.tensor([tokenizer()(TEXT).input_ids])).logits[0].softmax(0).tolist()
    assert [scores[label] for label in LABELS.values()] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("given", [True, False])
def test_pipeline_loads_an_export_with_the_tasks_tokenizer_or_that_of_the_models_folder(base, tmp_path, given):
    task = task_of("classes", model=lambda: CLASSIFIER.from_pretrained(base, id2label=LABELS))
    if given:
        hf.BertTokenizer().save_pretrained(base)
    model = trained(replace(task, processor=tokenizer() if given else None), tmp_path)
    shutil.rmtree(base)
    export(tmp_path / "run", tmp_path / "out")
    assert_classifies_as(model, tmp_path / "out")


@pytest.mark.parametrize("kind", ["classes", "seq2seq", "another vocabulary"])
def test_an_export_without_a_tokenizer_gives_none_that_knows_no_words(base, tmp_path, kind, caplog):
    def resized():
        return CLASSIFIER.from_config(hf.AutoConfig.from_pretrained(base, vocab_size=20))

    trained(task_of("classes", model=resized) if kind == "another vocabulary" else task_of(kind), tmp_path)
    export(tmp_path / "run", tmp_path / "out")
    assert "Task.processor" in caplog.text
    with pytest.raises(ValueError, match="tokenizer"):
        hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokenizer().save_pretrained(tmp_path / "out")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").tokenize(TEXT) == TEXT.split()


def test_generation_settings_survive(tmp_path):
    def model():
        (model := t5()).generation_config.update(num_beams=3, max_new_tokens=7)
        return model

    trained(task_of("seq2seq", model=model, processor=tokenizer()), tmp_path)
    export(tmp_path / "run", tmp_path / "out")
    settings = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out").generation_config
    assert (settings.num_beams, settings.max_new_tokens, settings.decoder_start_token_id) == (3, 7, 0)


@pytest.mark.slow
def test_pipeline_finds_objects_with_an_export(tmp_path):
    from PIL import Image

    processor = hf.DetrImageProcessor(size={"height": 32, "width": 32})
    model, image = (
        trained(task_of("boxes", processor=processor), tmp_path),
        Image.effect_noise((40, 40), 60).convert("RGB"),
    )
    export(tmp_path / "run", tmp_path / "out")
    found = hf.pipeline("object-detection", tmp_path / "out")(image, threshold=0.0)
    scores, classes = model(**processor(image, return_tensors="pt")).logits[0].softmax(-1)[:, :-1].max(-1)
    assert [one["label"] for one in found] == [LABELS[number] for number in classes.tolist()]
    assert [one["score"] for one in found] == pytest.approx(scores.tolist(), abs=1e-5)


def lora(**changes):
    return peft.LoraConfig(**{"task_type": "SEQ_CLS", "r": 2, "target_modules": ["q_lin", "v_lin"]} | changes)


def peft_task(base, make_config):
    def model():
        return peft.get_peft_model(CLASSIFIER.from_pretrained(base, id2label=LABELS), make_config())

    return task_of("classes", model=model)


def assert_adapter_gives(model, base, folder):
    loaded = peft.PeftModel.from_pretrained(CLASSIFIER.from_pretrained(base, id2label=LABELS), folder)
    inputs = hf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt", return_token_type_ids=False)
    assert_close(loaded(**inputs).logits, model(**inputs).logits)


CONFIGS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True, use_rslora=True, rank_pattern={"v_lin": 4}),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "biases": lambda: lora(bias="all", target_modules=["q_lin", "word_embeddings"]),
    "tokens": lambda: lora(trainable_token_indices={"word_embeddings": [5, 6]}),
    "ia3": lambda: peft.IA3Config(task_type="SEQ_CLS", target_modules=["v_lin", "lin2"], feedforward_modules=["lin2"]),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("lora", "single"),
        pytest.param("lora", "fsdp=2", marks=pytest.mark.lengthy),
        *(pytest.param(name, "single", marks=pytest.mark.lengthy) for name in [*CONFIGS][1:]),
    ],
)
def test_a_peft_model_with_a_new_head_exports_merged_and_as_an_adapter(base, tmp_path, name, layout):
    model = trained(peft_task(base, CONFIGS[name]), tmp_path, layout)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert_classifies_as(model, tmp_path / "merged")
    assert_adapter_gives(model, base, tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_an_adapter_that_transformers_has_added_exports_too(base, tmp_path):
    def build():
        model = CLASSIFIER.from_pretrained(base, id2label=LABELS)
        model.add_adapter(lora(modules_to_save=["pre_classifier", "classifier"]))
        return model

    model = trained(task_of("classes", model=build), tmp_path)
    export(tmp_path / "run", tmp_path / "merged")
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert_classifies_as(model, tmp_path / "merged")
    assert_adapter_gives(model, base, tmp_path / "adapter")


@pytest.mark.parametrize(
    "changes",
    [{"modules_to_save": ["lm_head"]}, pytest.param({"target_modules": ["q", "lm_head"]}, marks=pytest.mark.lengthy)],
)
def test_an_adapter_on_one_of_two_tied_weights_leaves_the_other(tmp_path, changes):
    task = task_of(
        "seq2seq", model=lambda: peft.get_peft_model(t5(), peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **changes))
    )
    model, batch = trained(task, tmp_path), task.collate(task.val_data)
    export(tmp_path / "run", tmp_path / "out")
    assert_close(hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")(**batch).logits, model(**batch).logits)
    with pytest.raises(InputError, match="base is not pretrained"):
        export(tmp_path / "run", tmp_path / "adapter", adapter=True)


def test_prompt_tuning_exports_only_as_an_adapter(base, tmp_path):
    sizes = {"num_layers": 2, "token_dim": 16, "num_attention_heads": 2, "encoder_hidden_size": 8}
    config = peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2, **sizes)
    model = trained(peft_task(base, lambda: config), tmp_path)
    with pytest.raises(InputError, match=r"cannot be merged.*--adapter"):
        export(tmp_path / "run", tmp_path / "out")
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    assert_adapter_gives(model, base, tmp_path / "out")


def test_an_adapter_that_lacks_the_new_head_is_refused(base, tmp_path):
    model = trained(peft_task(base, lambda: lora(task_type=None)), tmp_path)
    with pytest.raises(InputError, match=r"pre_classifier\.weight.*it was new"):
        export(tmp_path / "run", tmp_path / "out", adapter=True)
    export(tmp_path / "run", tmp_path / "out")
    assert_classifies_as(model, tmp_path / "out")


@pytest.mark.lengthy
def test_an_adapter_holds_embeddings_that_were_resized(base, tmp_path):
    def resized():
        (model := CLASSIFIER.from_pretrained(base, id2label=LABELS)).resize_token_embeddings(len(WORDS) + 2)
        return model

    model = trained(task_of("classes", model=lambda: peft.get_peft_model(resized(), lora())), tmp_path)
    export(tmp_path / "run", tmp_path / "out", adapter=True)
    tokens = torch.tensor([[5, len(WORDS), len(WORDS) + 1]])
    assert_close(peft.PeftModel.from_pretrained(resized(), tmp_path / "out")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("has_adapter", [False, pytest.param(True, marks=pytest.mark.lengthy)])
@pytest.mark.slow
def test_ranks_that_widen_their_slices_start_from_the_weights_of_one_process(base, tmp_path, has_adapter):
    hf.AutoModel.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(narrow := tmp_path / "narrow")
    task = task_of("classes", model=lambda: CLASSIFIER.from_pretrained(narrow, id2label=LABELS))
    task, settings = peft_task(narrow, lora) if has_adapter else task, RUN | {"ema": {"decay": 0.5}}
    for weights in on_ranks(2, lambda: make_trainer(task, layout="fsdp=2", **settings).weights()):
        assert_weights(weights, make_trainer(task, **settings).weights())
    assert_same_run(train(task, "fsdp=2", **settings), train(task, **settings), 1e-5)


def private_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.lengthy
def test_no_rank_holds_the_whole_model_in_its_own_memory(tmp_path, stored):
    model = distilbert(hf.DistilBertModel, dim=512, hidden_dim=2048, n_layers=16)
    model.to(stored).save_pretrained(tmp_path)
    task = task_of("classes", model=lambda: CLASSIFIER.from_pretrained(tmp_path, id2label=LABELS), val_data=None)

    def peak_of_the_start():
        task.model()  # for its imports
        with ThreadPoolExecutor(1) as pool:
            before, done = private_bytes(), Event()
            peak = pool.submit(lambda: max(private_bytes() for _ in iter(lambda: done.wait(0.002), True)))
            try:
                make_trainer(task, layout="fsdp=4", **RUN | {"batch": {"size": 4, "micro": 1}})
            finally:
                done.set()
        return peak.result() - before

    assert max(on_ranks(4, peak_of_the_start)) < 0.6 * 4 * model.num_parameters()
