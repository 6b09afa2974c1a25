"""The parts of hf/ take a model whose class or head a user has changed."""

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

from samerun import Packer
from samerun.hf.loss import causal_loss, row_losses
from samerun.hf.probing import probe

# Large enough a vocabulary for the chunked loss, which reads the head's weight and does not call the head.
SHAPE = {"vocab_size": 2100, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
DOCUMENTS = [[5, 9, 2000, 7], [3, 1, 4], [8, 8, 6]]


class Sharpened(LlamaForCausalLM):
    def forward(self, labels=None, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits = 3 * outputs.logits
        return outputs


def llama(kind=LlamaForCausalLM):
    torch.manual_seed(0)
    return kind(LlamaConfig(**SHAPE, num_hidden_layers=2, initializer_range=0.3)).double()


def with_lora(*targets):
    config = peft.LoraConfig(r=2, target_modules=[*targets], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.inject_adapter_in_model(config, llama())


def plain_total(model, documents):
    rows = [torch.tensor([document]) for document in documents]
    logits = [model(input_ids=row[:, :-1]).logits[0, 1 - row.shape[1] :] for row in rows]
    return F.cross_entropy(torch.cat(logits), torch.cat([row[0, 1:] for row in rows]), reduction="sum")


def packed():
    return {name: row[None] for name, row in Packer(8).pack(DOCUMENTS)[0].items()}


@pytest.mark.parametrize(
    "build",
    [lambda: with_lora("q_proj"), lambda: with_lora("q_proj", "lm_head"), lambda: llama(Sharpened)],
    ids=["lora", "lora on the head", "own forward"],
)
def test_packed_rows_give_the_loss_and_gradients_of_the_models_own_forward(build):
    model, plain = build(), build()
    probe(model, "llama").install(model)
    total, expected = causal_loss(model, packed()).total, plain_total(plain, DOCUMENTS)
    torch.autograd.backward([total, expected])
    torch.testing.assert_close(row_losses(model, packed()), expected[None])
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*([p.grad for p in m.parameters() if p.requires_grad] for m in (model, plain)))
