"""The activations of today's model families beside a Qwen3 of their shape: `python -m benchmarks.families`."""

import itertools
import sys
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import default_collate
from transformers import AutoConfig, AutoModelForCausalLM

import samerun
from benchmarks.race import print_table
from samerun.hf.loss import causal_loss
from samerun.hf.probing import probe

_ROW = 2048
_DOCUMENTS = 256, _ROW
_SHAPE = {
    **{"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "vocab_size": 32768},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0},
}
# A token passes through as many of the experts' weights as of Qwen3's MLP.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 512, "n_group": 1, "topk_group": 1}
_SHARED = _EXPERTS | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 64, "v_head_dim": 64}
_LATENT |= {"qk_rope_head_dim": 32, "head_dim": 32}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 512}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128}
_HYBRID = ["linear_attention"] * 3 + ["full_attention"]
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    "gemma4_text": {"global_head_dim": 128, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 32768},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 512},
    "deepseek_v3": _LATENT | _SHARED,
    "deepseek_v32": _LATENT | _SHARED | _INDEXER,
    "deepseek_v4": _SHARED
    | _INDEXER
    | {"num_key_value_heads": 1, "q_lora_rank": 64, "o_lora_rank": 64, "o_groups": 2, "intermediate_size": 256},
    "glm4_moe": _SHARED,
    "glm_moe_dsa": _LATENT | _SHARED | _INDEXER,
    "olmo3": {},
    "nemotron_h": {
        "mamba_num_heads": 8,
        "n_groups": 1,
        "layers_block_type": [k for t in _HYBRID * 2 for k in (t, "mlp")],
    },
    "granitemoehybrid": _MAMBA | {"layer_types": _HYBRID * 2, "num_local_experts": 0},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 512},
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1, "attn_layer_period": 4, "attn_layer_offset": 3},
}


def activation_bytes(kind: str) -> list[int]:
    """For each length of document, the most that a forward and backward pass holds beside weights and gradients."""
    config = AutoConfig.for_model(kind, **_SHAPE | FAMILIES[kind])
    probe(model := AutoModelForCausalLM.from_config(config), kind).install(model)
    for weight in model.train().parameters():
        weight.grad = torch.zeros_like(weight)
    peaks = []
    # Without its kernel, Jamba's scan takes a step of Python for each token, and minutes on one long document.
    for length in _DOCUMENTS[:1] if kind == "jamba" else _DOCUMENTS:
        documents = torch.randint(1, _SHAPE["vocab_size"], (_ROW // length, length + 1))
        batch = default_collate([samerun.Packer(_ROW).pack(documents)[0]])
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            causal_loss(model, batch).total.backward()
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        peaks.append(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))))
    return peaks


if __name__ == "__main__":
    torch.manual_seed(0)
    peaks = {kind: activation_bytes(kind) for kind in dict.fromkeys(["qwen3", *(sys.argv[1:] or FAMILIES)])}
    print(f"A packed row of {_ROW:,} tokens in fp32. Qwen3 holds {peaks['qwen3'][0] / 1e6:.0f} MB.\n")
    rows = [[kind, *(f"{a / b:.2f}" for a, b in zip(own, peaks["qwen3"], strict=False))] for kind, own in peaks.items()]
    print_table(["Type", *(f"Documents of {length:,}" for length in _DOCUMENTS)], [[*row, ""][:3] for row in rows])
