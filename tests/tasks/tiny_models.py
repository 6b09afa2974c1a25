"""A tiny model of any causal type of the installed Transformers, from that type's default config."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from samerun.hf.describing import public_settings
from samerun.hf.miniature import enliven, narrowed

KINDS = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 300
LAYERS = 4

HYBRID = ["linear_attention", "full_attention"] * 2
WINDOWS = ["sliding_attention", "full_attention"] * 2
WIDE = {"head_dim": 32}
INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 16, "compress_ratio": 4}
WHOLE_HEADS = "dots3_note_text", "xlstm"
# Their default configs do not build, or hold sizes that cannot be narrowed one by one.
TOO_PECULIAR = [
    "blt",
    "dots3_note",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
    "reformer",
]
# What a default config leaves open, or would lose with so few layers.
PECULIAR = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "num_key_value_heads": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    # With its two loops, a change of 1e-15 in these random weights moves a gradient by 3e-7.
    "dory": {
        "n_recurrent_loops": 1,
        "layer_types": WINDOWS,
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": WINDOWS},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": WINDOWS, "per_layer_config": {"1": WIDE, "3": WIDE}},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in INDEXER.items()},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def tiny_config(kind, vocabulary=VOCABULARY, **changes):
    """`changes` are to the config of the text model."""
    config = AutoConfig.for_model(kind)
    text = config.get_text_config(decoder=True)
    settings = public_settings(config.to_dict())
    own = next((settings[key] for key in config.sub_configs if getattr(config, key) is text), settings)
    _cut_layers(settings)
    own |= PECULIAR.get(text.model_type, {}) | ({"is_decoder": True} if "is_decoder" in own else {})
    settings = narrowed(settings, keeps_heads=text.model_type in WHOLE_HEADS)
    own = next((settings[key] for key in config.sub_configs if getattr(config, key) is text), settings)
    own |= {key: vocabulary for key in own if key.endswith(("vocab_size", "vocab_size_per_layer_input")) and own[key]}
    own |= changes
    return type(config).from_dict(settings)


def _cut_layers(settings):
    """Of a list with an entry for each layer, it keeps both ends, where most models have their odd layers."""
    counts = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks", "depth")
    for value in settings.values():
        if isinstance(value, dict):
            _cut_layers(value)
    for count, depth in [(key, settings[key]) for key in counts if type(settings.get(key)) is int]:
        for key, value in settings.items():
            if isinstance(value, list) and len(value) == depth > LAYERS:
                settings[key] = value[: LAYERS - 1] + value[-1:]
        if depth > LAYERS and (own := settings.get("per_layer_config")):
            kept = {**{layer: layer for layer in range(LAYERS - 1)}, depth - 1: LAYERS - 1}
            settings["per_layer_config"] = {
                str(kept[int(key)]): value for key, value in own.items() if int(key) in kept
            }
        settings[count] = min(depth, LAYERS)


def tiny_model(kind, dtype=torch.float32, **changes):
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(tiny_config(kind, **changes), dtype=torch.float32)
    return enliven(model).to(dtype)


def save_tiny(folder, kind, dtype=torch.float32, **changes):
    """With a tokenizer."""
    from tests.tasks.test_hugging_face import save_tokenizer

    tiny_model(kind, dtype, **changes).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def can_be_tiny(kind):
    return kind in KINDS and kind not in TOO_PECULIAR
