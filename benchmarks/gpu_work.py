"""What `benchmarks.gpu` trains: each for the other loops, and as a user would give it to samerun."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import samerun
from benchmarks.loops import device
from samerun.hf.lora import Lora
from samerun.hf.loss import causal_loss
from samerun.hf.probing import probe
from samerun.tasks.language_model import GPT, next_token_loss

Sample = dict[str, Tensor]

_LORA_RANK = 16


class Repeated(Dataset[Sample]):
    """Long enough that no loader starts its workers again."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return 2**20

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index % len(self._samples)]


def counting(length: int, vocabulary: int, generator: torch.Generator) -> Tensor:
    """Noisy counting, so that the loss falls."""
    return torch.randint(1, 4, (length,), generator=generator).cumsum(0) % vocabulary


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@dataclass(frozen=True)
class Pretraining:
    width: int = 768
    depth: int = 12
    vocabulary: int = 50_304
    batch: int = 24
    length: int = 1024
    in_bf16, workers, unit, fits_beside_others = True, 0, "tokens", True

    class Scored(nn.Module):
        def __init__(self, gpt: GPT) -> None:
            super().__init__()
            self.gpt = gpt

        def forward(self, tokens: Tensor, targets: Tensor) -> Sample:
            return {"loss": token_loss(self.gpt(tokens), targets)}

    def __str__(self) -> str:
        return f"A GPT of {self._weights / 1e6:.3g}M parameters, batch {self.batch} x {self.length}"

    @property
    def units_a_step(self) -> int:
        return self.batch * self.length

    @property
    def flops_a_step(self) -> float:
        return self.units_a_step * (6 * self._weights + 12 * self.depth * self.width * self.length)

    def model(self) -> nn.Module:
        return self.Scored(self._gpt())

    def tune(self, model: nn.Module) -> None:
        model.compile()

    def data(self) -> Repeated:
        generator = torch.Generator().manual_seed(0)
        rows = [counting(self.length + 1, self.vocabulary, generator) for _ in range(1024)]
        return Repeated([{"tokens": row[:-1], "targets": row[1:]} for row in rows])

    def for_samerun(self) -> tuple[samerun.Task, dict[str, Any]]:
        return samerun.Task(model=self._gpt, train_data=self.data(), loss=next_token_loss), {}

    @property
    def _weights(self) -> int:
        return 12 * self.depth * self.width**2 + self.vocabulary * self.width

    def _gpt(self) -> GPT:
        torch.manual_seed(0)
        return GPT(vocabulary=self.vocabulary, width=self.width, depth=self.depth, heads=max(1, self.width // 64))


@dataclass(frozen=True)
class Adapting:
    """Llama 3's shape by default. Documents have from 1/32 to 1/2 of a row's length."""

    width: int = 4096
    depth: int = 32
    vocabulary: int = 128_256
    batch: int = 1
    length: int = 4096
    in_bf16, workers, unit, fits_beside_others = True, 0, "tokens", False

    class Scored(nn.Module):
        def __init__(self, llama: nn.Module) -> None:
            super().__init__()
            self.llama, self.score = llama, token_loss

        def forward(self, tokens: Tensor, targets: Tensor, positions: Tensor) -> Sample:
            logits = self.llama(input_ids=tokens, position_ids=positions, use_cache=False).logits
            return {"loss": self.score(logits, targets)}

    def __str__(self) -> str:
        size = self._weights + self.vocabulary * self.width
        return f"LoRA of rank {_LORA_RANK} on a Llama of {size / 1e9:.2g}B parameters, packed rows of {self.length}"

    @property
    def units_a_step(self) -> int:
        return self.batch * self.length

    @property
    def flops_a_step(self) -> float:
        """Of the frozen weights, which get no gradient, and of attention. The adapters add under 1%."""
        seen = float(torch.stack([row["positions"] for row in self._rows()]).double().mean()) * 2 + 1
        return self.units_a_step * (4 * self._weights + 12 * self.depth * self.width * seen)

    def model(self) -> nn.Module:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules="all-linear")
        return self.Scored(get_peft_model(self._llama(), config))

    def tune(self, model: Any) -> None:
        llama = model.llama.get_base_model()
        if device().type == "cuda":
            llama.set_attn_implementation("flex_attention")
        for block in llama.model.layers:
            block.compile()
        model.score = torch.compile(token_loss)

    def data(self) -> Repeated:
        return Repeated(self._rows())

    def for_samerun(self) -> tuple[samerun.Task, dict[str, Any]]:
        """What the task `language-model` makes, but for the model being drawn on the device, which saves minutes."""

        def build() -> nn.Module:
            probe(llama := self._llama(), "llama").install(llama)
            Lora.parse({"rank": _LORA_RANK}).add_to(llama, set())
            return llama.train()

        return samerun.Task(model=build, train_data=self.data(), loss=causal_loss), {}

    @property
    def _weights(self) -> int:
        return 13 * self.depth * self.width**2 + self.vocabulary * self.width

    def _rows(self) -> list[Sample]:
        generator = torch.Generator().manual_seed(0)
        lengths = torch.randint(self.length // 32, self.length // 2, (256,), generator=generator).tolist()
        return list(samerun.Packer(self.length).pack([counting(n, self.vocabulary, generator) for n in lengths]))

    def _llama(self) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        heads = max(4, self.width // 128)
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_hidden_layers=self.depth,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            max_position_embeddings=self.length,
        )
        torch.manual_seed(0)
        with device():
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Classifying:
    """ResNet-50 by default. Images come as bytes, so that loading them is not what is measured."""

    layers: tuple[int, ...] = (3, 4, 6, 3)
    channels: tuple[int, ...] = (64, 128, 256, 512)
    batch: int = 256
    side: int = 224
    workers: int = 4
    in_bf16, unit, fits_beside_others = True, "images", True

    class Scored(nn.Module):
        def __init__(self, resnet: nn.Module) -> None:
            super().__init__()
            self.resnet = resnet

        def forward(self, images: Tensor, labels: Tensor) -> Sample:
            return {"loss": functional.cross_entropy(self.resnet(images / 127.5 - 1), labels)}

    def __str__(self) -> str:
        return f"ResNet-{3 * sum(self.layers) + 2}, batch {self.batch} of {self.side} x {self.side}"

    @property
    def units_a_step(self) -> int:
        return self.batch

    @property
    def flops_a_step(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            self.model().resnet(torch.empty(self.batch, 3, self.side, self.side)).sum().backward()
        return counter.get_total_flops()

    def model(self) -> Any:
        from timm.models.resnet import Bottleneck, ResNet

        torch.manual_seed(0)
        resnet = ResNet(Bottleneck, self.layers, channels=self.channels)
        for stage in range(len(self.layers), 4):
            resnet.add_module(f"layer{stage + 1}", nn.Identity())
        return self.Scored(resnet)

    def tune(self, model: Any) -> None:
        model.to(memory_format=torch.channels_last).compile()

    def data(self) -> Repeated:
        generator = torch.Generator().manual_seed(0)
        images = torch.randint(256, (1024, 3, self.side, self.side), generator=generator, dtype=torch.uint8)
        return Repeated([{"images": image, "labels": torch.tensor(n % 10)} for n, image in enumerate(images)])

    def for_samerun(self) -> tuple[samerun.Task, dict[str, Any]]:
        task = samerun.Task(model=self.model, train_data=self.data(), loss=lambda model, batch: model(**batch))
        return task, {"channels_last": True, "data": {"shuffle": False, "workers": self.workers}}
