"""The `batch` section."""

import math
from typing import Annotated, Literal, Self

from pydantic import PrivateAttr, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from samerun.config.section import Conflict, Count, Section, at_most
from samerun.errors import InputError

_MOST_MICRO_BATCHES = 2**17


class Batch(Section):
    size: Annotated[Count, at_most(2**24)]
    """The global batch size: samples per step, over all ranks. With a `batch_sampler`, batches per step."""
    micro: Count | Literal["auto"] | None = None
    """Samples per forward pass. It divides `size`; less means gradient accumulation. By default the batch is whole,
    or split as the layout needs where that cannot change the run. auto takes the largest that fits in memory."""
    _for_layout: int | None = PrivateAttr(None)

    @property
    def is_whole(self) -> bool:
        """Whether the run is defined by one forward pass on the whole batch."""
        return self.micro in (None, self.size)

    @property
    def follows_layout(self) -> bool:
        """Whether the batch is split only because the layout needs it. That must not change the run."""
        return self._for_layout is not None

    def split_for_layout(self, micro: int) -> Self:
        batch = self.model_copy()
        batch._for_layout = micro
        return batch

    @property
    def is_auto(self) -> bool:
        return self.micro == "auto"

    @property
    def micro_size(self) -> int:
        """Under auto, the smallest that it may choose."""
        return self.micro_sizes()[0] if self.micro == "auto" else self._for_layout or self.micro or self.size

    def micro_sizes(self) -> list[int]:
        """All possible values of `micro`, from the smallest."""
        low = [n for n in range(1, math.isqrt(self.size) + 1) if self.size % n == 0]
        return [n for n in sorted({*low, *(self.size // n for n in low)}) if self.size // n <= _MOST_MICRO_BATCHES]

    @property
    def micro_batches(self) -> int:
        return self.size // self.micro_size

    def refusal_to_split(self, cause: str) -> InputError:
        """For a batch that follows the layout, where `cause` would make that another run."""
        return InputError(
            f"This layout needs the batch of {self.size} split into micro-batches, but {cause}, so that would be "
            f"another run than on one process.\nSet batch.micro={self.micro_size}, which every layout then keeps to. "
            "To go on with a run that has begun, add resume.accept_changes=[batch.micro].",
            "batch.micro",
        )

    @field_validator("micro", mode="wrap")
    @classmethod
    def _check_micro(cls, micro: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(micro)
        except ValidationError:
            raise ValueError(f"is {micro!r}, but must be a whole number from 1, or auto.") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size % self.micro_size:
            nearest = next(n for n in range(min(self.micro_size, self.size), 0, -1) if self.size % n == 0)
            raise Conflict(
                "micro",
                f"is {self.micro}, which does not divide batch.size {self.size}. Set it to {nearest}.",
            )
        if self.micro_batches > _MOST_MICRO_BATCHES:
            raise Conflict(
                "micro",
                f"is {self.micro}, which cuts a step into {self.micro_batches:,} micro-batches, but samerun's limit is "
                f"{_MOST_MICRO_BATCHES:,}. Raise it, or lower batch.size.",
            )
        return self
