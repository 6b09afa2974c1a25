"""An exported language model's greedy answer to a prompt."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun.errors import InputError
from samerun.hf.source import ModelSource, without_progress_bars
from samerun.hf.tokenizer import ModelTokenizer
from samerun.internals import compat

logger = logging.getLogger("samerun")


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    tokenizer: Any
    config: Any
    room: int | None
    """How many more tokens the model has positions for."""

    @classmethod
    def of(cls, text: str, system: str | None, source: ModelSource) -> "Prompt":
        tokenizer, config = source.tokenizer(), source.config.get_text_config(decoder=True)
        tokens = ModelTokenizer(tokenizer, config.vocab_size).prompt(text, system)
        longest = getattr(config, "max_position_embeddings", None) or 0
        if 0 < longest <= len(tokens):
            raise InputError(
                f"The prompt takes {len(tokens):,} tokens, but the model has {longest:,} positions, which must hold "
                "the answer too. Shorten it."
            )
        return cls(tokens, tokenizer, source.config, longest - len(tokens) if longest > 0 else None)

    def answer(self, folder: Path, most_tokens: int) -> str:
        """Without the token that ends it. The export's generation settings say which those are."""
        model, most = self._load(folder), min(most_tokens, self.room or most_tokens)
        given = torch.tensor([self.tokens], device=model.device)
        greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        output = model.generate(input_ids=given, attention_mask=torch.ones_like(given), max_new_tokens=most, **greedy)
        new, stops = output[0, len(self.tokens) :].tolist(), model.generation_config.eos_token_id
        if new[-1] in (stops if isinstance(stops, list) else [stops]):
            new.pop()
        elif len(new) == most:
            cause = "--max-new-tokens" if most == most_tokens else "the model's last position"
            logger.warning("The answer is cut off by %s, after %d tokens.", cause, most)
        text: str = self.tokenizer.decode(new, skip_special_tokens=True)
        return text

    def _load(self, folder: Path) -> Any:
        import transformers

        stored = json.loads((folder / "config.json").read_bytes())
        options = {"attn_implementation": "eager"} if compat.needs_eager_attention(self.config) else {}
        if stored.get("dtype") == "float64":  # which grouped_mm refuses
            options["experts_implementation"] = "eager"
        with without_progress_bars():
            model = getattr(transformers, stored["architectures"][0]).from_pretrained(
                folder, dtype="auto", use_kernels=False, **options
            )
        return model.to("cuda" if torch.cuda.is_available() else "cpu")
