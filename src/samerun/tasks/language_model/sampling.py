"""Text from a trained model, one byte at a time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samerun import InputError
from samerun.tasks.language_model.task import gpt_fields
from samerun.tensors.lazy import LazyTensor
from samerun.text.tokenizer import ByteTokenizer


@torch.no_grad()
def generate(
    model: nn.Module, prompt: str, tokens: int, *, context: int = 128, temperature: float = 0.8, seed: int = 0
) -> str:
    """What the model writes after `prompt`: `tokens` bytes, or fewer if it ends the document.

    The model sees the last `context` tokens; give the context that it was trained with. A temperature of 0
    always takes the likeliest byte. The caller's generators and the model's mode are left as they were.
    """
    if tokens < 0 or context < 1 or not temperature >= 0:
        raise InputError(
            f"generate needs tokens from 0, context from 1 and temperature from 0, "
            f"but has {tokens}, {context} and {temperature}."
        )
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(seed)
    text = [ByteTokenizer.boundary, *prompt.encode()]
    start = len(text)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # Compiled blocks would be compiled again for each new length.
        with torch.compiler.set_stance("force_eager"):
            for _ in range(tokens):
                logits = model(torch.tensor([text[-context:]], device=device))[0, -1]
                token = _sample(logits.cpu().double(), temperature, generator)
                if token == ByteTokenizer.boundary:
                    break
                text.append(token)
    finally:
        for module, training in modes:
            module.training = training
    return bytes(text[start:]).decode(errors="replace")


def demo_sample(model: nn.Module, task_args: Mapping[str, Any]) -> str:
    return "def " + generate(model, "def ", 300, context=task_args["context"])


def greedy_answer(task_args: Mapping[str, Any], tensors: Mapping[str, LazyTensor], prompt: str, tokens: int) -> str:
    """From the weights of a run of the small GPT."""
    if (length := len(prompt.encode())) >= (context := task_args["context"]):
        raise InputError(
            f"The prompt has {length:,} bytes, but with task_args.context the model sees {context - 1:,}. Shorten it."
        )
    shape = {key: task_args[key] for key in ("width", "depth", "heads") if task_args.get(key) is not None}
    with torch.device("meta"):
        model = gpt_fields(**shape)["model"]()
    model.load_state_dict({name: tensor.read() for name, tensor in tensors.items()}, assign=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return generate(model.to(device), prompt, tokens, context=context, temperature=0)


def _sample(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator))
