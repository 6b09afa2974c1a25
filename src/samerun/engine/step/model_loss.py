"""For a task without a loss of its own: `model(**batch).loss`, as Transformers' models give it.

Cross-entropies are counted as in any loss, and the rest is a mean over the samples, but for two conventions of
Transformers: detection divides by the number of boxes, and CTC may be a sum. engine/halving.py checks the result.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.engine.step.counting import BOXES, SAMPLES, SUM, Addend
from samerun.engine.step.losses import Terms
from samerun.engine.step.objective import Objective, Setting
from samerun.errors import InputError, listing
from samerun.hf.describing import class_of, without_peft

_NO_LOSS = "The task has neither criterion nor loss, so its loss is model(**batch).loss"
_REMEDY = "give Task.criterion(output, target) or Task.loss(model, batch)."


class ModelLoss(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, None)
        model = without_peft(setting.model.module)
        self._kind = class_of(model)
        self._main_input = getattr(model, "main_input_name", None)
        # Other heads on the same encoder have this key too, and do not read it.
        is_ctc = self._kind is not None and self._kind.__name__.endswith("ForCTC")
        self._is_sum = is_ctc and getattr(model.config, "ctc_loss_reduction", None) == "sum"

    def _through_model(self, model: nn.Module, micro: MicroBatch, batch: Any) -> Terms:
        self._check(batch)
        with nullcontext() if _boxes_of(batch) is None else _as_one_process():
            try:
                output = model(**batch)
            except (TypeError, ValueError):  # an encoder-decoder makes its decoder's input from the labels
                if (labels := self._label_names()) and batch.keys().isdisjoint(labels):
                    raise self._without_loss(batch) from None
                raise
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if loss is None:
            raise self._without_loss(batch, output)
        return self.finish(micro, batch, output, batch.get("labels"), lambda _output, _target: loss)

    def _addends(self, values: Mapping[str, Any], micro: MicroBatch) -> dict[str, list[Addend] | None]:
        if self._kind is None:
            return super()._addends(values, micro)
        # Transformers calls one line for each head or decoder layer, which must not pass for a loop over samples.
        loss, boxes = values["loss"], _boxes_of(micro.data)
        addends = self.counts.addends(loss)
        if boxes is None and not self._is_sum:
            return {"loss": addends}
        # The counts of a sum add up to 1 over a batch. So an evaluation gives the mean of its batches' sums.
        samples = self._batch_sizes.size if micro.step is None else self._batch_sizes.samples
        key, count = (SUM, micro.size / samples) if boxes is None else (BOXES, boxes)
        addends = addends or [Addend(SAMPLES, None, lambda: loss)]
        return {"loss": [Addend(key, count, one.value) if one.key == SAMPLES else one for one in addends]}

    def _check(self, batch: Any) -> None:
        if not isinstance(batch, Mapping):
            raise InputError(f"{_NO_LOSS}, but a batch is a {type(batch).__name__}.\nMake it a dict, or {_REMEDY}")
        if self._precision.param_dtype in (torch.bfloat16, torch.float16) and _boxes_of(batch) is not None:
            raise InputError(
                "parallel.param_dtype computes all in 16 bits, but Transformers' detection losses need fp32.\n"
                "Remove it. precision alone keeps them so.",
                "parallel.param_dtype",
            )
        if self._main_input in batch and isinstance(batch[self._main_input], list):
            raise InputError(
                f"A batch's {self._main_input} is a list, but the model needs a tensor.\nGive a tokenizer as "
                "Task.processor, or a Task.collate that makes tensors, such as Transformers' default_data_collator."
            )

    def _label_names(self) -> list[str]:
        if self._kind is None:
            return []
        from transformers.utils import find_labels

        return list(find_labels(self._kind))

    def _without_loss(self, batch: Mapping[str, Any], output: object = None) -> InputError:
        if (labels := self._label_names()) and not batch.keys() >= set(labels):
            return InputError(
                f"{_NO_LOSS}. For that the model needs {listing(labels)}, but a batch has only "
                f"{listing(map(str, batch))}.\nAdd or rename that column, or {_REMEDY}"
            )
        return InputError(
            f"{_NO_LOSS}, but the model's output, a {type(output).__name__}, has no loss.\n"
            f"Choose a class with a head, such as AutoModelForSequenceClassification, or {_REMEDY}"
        )


def _boxes_of(batch: Mapping[str, Any]) -> int | None:
    """How many objects the labels have, in the format of Transformers' image processors. None for other labels."""
    labels = batch.get("labels", batch.get("class_labels"))
    if not isinstance(labels, list | tuple):
        return None
    classes: list[Any] = [one.get("class_labels") if isinstance(one, Mapping) else one for one in labels]
    return sum(map(len, classes)) if all(isinstance(one, Tensor) and one.ndim for one in classes) else None


@contextmanager
def _as_one_process() -> Iterator[None]:
    """A detection loss averages its number of boxes over the ranks, if it finds any. Here the step sums that."""
    with ExitStack() as undo:
        hidden: list[tuple[Any, str, Any]] = [(dist, "is_initialized", lambda: False)]
        if accelerate := sys.modules.get("accelerate.state"):
            hidden.append((accelerate.PartialState, "_shared_state", {}))
        for owner, name, value in hidden:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
