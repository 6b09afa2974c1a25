"""The `layout` setting: how many ways each factor splits the run."""

import math
import re
from dataclasses import asdict, dataclass, fields

from samerun.config.words import translate


@dataclass(frozen=True)
class ParallelDims:
    """A factor of 0 is not in use. A factor of 1 splits nothing, but still runs through its machinery."""

    ddp: int = 0
    zero: int = 0
    fsdp: int = 0
    tp: int = 0
    pp: int = 0
    deepspeed: int = 0

    @classmethod
    def parse(cls, text: str, processes: int = 1) -> "ParallelDims":
        """Read "single", "auto" or "ddp=auto,fsdp=4". A ValueError completes the sentence "layout ...".

        A factor that is auto takes as many of the `processes` as the others leave, and at least 1.
        """
        word = text.strip().lower()
        if word == "single":
            return cls()
        names = [field.name for field in fields(cls)]
        sizes: dict[str, int] = {}
        auto = None
        for part in ("ddp=auto" if word == "auto" else word).split(","):
            match = re.fullmatch(r"\s*(\w+)\s*=\s*(?:0*([1-9]\d*)|auto)\s*", part)
            if not match:
                hint = translate("layout", part) or " Give single, or factors with a size from 1 or auto, as in ddp=2."
                raise ValueError(f"is {text!r}.{hint}")
            name, size = match.groups()
            if name not in names:
                hint = translate("layout", name) or f" The factors are {', '.join(names)}."
                raise ValueError(f"is {text!r}, but {name} is no factor.{hint}")
            if name in sizes:
                raise ValueError(f"is {text!r}, which names {name} twice. Give each factor once.")
            if auto and not size:
                raise ValueError(f"is {text!r}, but only one factor can be auto. Give {auto} or {name} a size.")
            sizes[name], auto = int(size or 1), auto if size else name
        if "deepspeed" in sizes and len(sizes) > 1:
            raise ValueError(f"is {text!r}, but deepspeed combines with no other factor. Give it alone.")
        if auto:
            sizes[auto] = max(1, processes // math.prod(sizes.values()))
        # One replica needs nothing of ddp. Another factor stays, so that its settings act on any number of processes.
        return cls(**sizes | {"ddp": 0} if auto == "ddp" and sizes["ddp"] == 1 else sizes)

    @staticmethod
    def is_elastic(text: str) -> bool:
        """Whether this layout follows the number of processes."""
        return "auto" in text.lower()

    @property
    def processes(self) -> int:
        return math.prod(size for size in asdict(self).values() if size)

    @property
    def data_ranks(self) -> int:
        """How many ways the batch is split. Ranks that differ only in tp or pp read the same samples."""
        return self.processes // (self.tp or 1) // (self.pp or 1)

    @property
    def shards_weights(self) -> bool:
        return bool(self.fsdp or self.deepspeed)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in asdict(self).items() if size) or "single"
