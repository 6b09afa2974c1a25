"""What is known of each architecture, by `model_type`. tests/tasks/test_hugging_face.py proves every entry.

Any other causal language model trains too, through its own forward, unpacked and on data-parallel layouts.
"""

PLAIN_HEAD = (
    *(
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gpt2",
        "gpt_neox",
        "olmo2",
        "phi",
        "phi3",
        "smollm3",
        "starcoder2",
    ),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe"),
)
"""The logits are the head's output on the base model's, with no scale or cap."""

CAPPED_HEAD = ("gemma2", "gemma3_text")
"""That output goes through a tanh that is `final_logit_softcapping` high, if the config sets it."""

SCALED_HEAD = ("granite",)
"""That output, of a head without a bias, is divided by `logits_scaling`."""

KNOWN_HEAD = (*PLAIN_HEAD, *CAPPED_HEAD, *SCALED_HEAD)

PACKABLE = KNOWN_HEAD
"""Tokens meet only in attention, whose mask starts anew wherever `position_ids` do."""
