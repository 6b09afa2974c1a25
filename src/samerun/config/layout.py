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
        """Read "single", "auto" or "ddp=2,fsdp=4". A ValueError completes the sentence "layout ..."."""
        word = text.strip().lower()
        if word in ("single", "auto"):
            return cls(ddp=processes if word == "auto" and processes > 1 else 0)
        names = [field.name for field in fields(cls)]
        sizes: dict[str, int] = {}
        for part in word.split(","):
            match = re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9]\d*)\s*", part)
            if not match:
                hint = translate("layout", part) or " Give single, or factors with a size from 1, as in ddp=2."
                raise ValueError(f"is {text!r}.{hint}")
            name, size = match.groups()
            if name not in names:
                hint = translate("layout", name) or f" The factors are {', '.join(names)}."
                raise ValueError(f"is {text!r}, but {name} is no factor.{hint}")
            if name in sizes:
                raise ValueError(f"is {text!r}, which names {name} twice. Give each factor once.")
            sizes[name] = int(size)
        if "deepspeed" in sizes and len(sizes) > 1:
            raise ValueError(f"is {text!r}, but deepspeed combines with no other factor. Give it alone.")
        return cls(**sizes)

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
