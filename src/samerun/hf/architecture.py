"""Which class of Transformers a checkpoint is trained as, and which of its parts text never reaches."""

from collections.abc import Collection
from typing import Any

from torch import nn

from samerun.errors import InputError


def check_causal(config: Any, name: str) -> None:
    """By its config alone. Whether a model looks ahead shows only once it runs."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    kind = config.model_type
    is_candidate = _auto_classes(config) and not config.is_encoder_decoder
    if not is_candidate or (kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)):
        raise InputError(
            f"{name} is no causal language model (its type is {kind}). Choose one, or write a task of your own.",
            "task_args.model",
        )


def auto_class(config: Any, class_name: str | None = None) -> Any:
    """The one that gives the class of this name, or else the checkpoint's own class, or else the fullest."""
    classes = _auto_classes(config)
    named = [classes[name] for name in (class_name, *(config.architectures or ())) if name in classes]
    return [*named, *classes.values()][0]


def is_causal_class(model: Any) -> bool:
    """Whether `AutoModelForCausalLM` gives this class. For some checkpoints with a tower it gives one without."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) == type(model).__name__


def freeze_towers(model: Any) -> None:
    """Freezes the vision and audio towers of a multimodal model, with their projectors."""
    from transformers import PreTrainedModel

    if not _multimodal_classes(model.config):
        return
    parts = decoder, embedding, _ = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text: set[nn.Parameter] = {p for part in parts if part is not None for p in part.parameters()}
    of_text = type(model.config), type(model.config.get_text_config())
    for module in decoder.modules():  # a few, such as Phi-4's, keep their towers inside the decoder
        is_other = isinstance(module, PreTrainedModel) and not isinstance(module.config, of_text)
        if is_other and embedding not in module.modules():
            text -= set(module.parameters())
    for parameter in set(model.parameters()) - text:
        parameter.requires_grad_(False)


def has_text_class(model: Any, without: Collection[str]) -> bool:
    """Whether `AutoModelForCausalLM` gives another class for the model, which does without these tensors."""
    text = {*model.get_decoder().parameters(), *(model.get_output_embeddings() or nn.Module()).parameters()}
    needed = {name for name, parameter in model.named_parameters() if parameter in text}
    return len(_auto_classes(model.config)) > 1 and needed.isdisjoint(without)


def _auto_classes(config: Any) -> dict[str, Any]:
    """By the name of the class that each gives for this config. Those with towers come first."""
    from transformers import AutoModelForCausalLM
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return _multimodal_classes(config) | ({causal: AutoModelForCausalLM} if causal else {})


def _multimodal_classes(config: Any) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto as auto

    mappings = {
        auto.AutoModelForMultimodalLM: auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        # Some decoders with an audio tower are listed only here.
        auto.AutoModelForSeq2SeqLM: auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    kind = config.model_type if config.sub_configs else ""
    return {names[kind]: auto_model for auto_model, names in mappings.items() if kind in names}
