"""The `layout` setting: how many ways each factor splits the run."""

import math
import re
from dataclasses import asdict, dataclass, fields, replace

from samerun.config.words import translate


@dataclass(frozen=True)
class ParallelDims:
    """A factor of 0 is not in use. A factor of 1 splits nothing, but still runs through its machinery."""

    ddp: int = 0
    zero: int = 0
    fsdp: int = 0
    tp: int = 0
    cp: int = 0
    ep: int = 0
    pp: int = 0
    deepspeed: int = 0

    @classmethod
    def parse(cls, text: str, processes: int = 1) -> "ParallelDims":
        """Read "single", "auto" or "ddp=auto,fsdp=4". A ValueError completes the sentence "layout ...".

        A factor that is auto takes as many of the `processes` as the others leave, and at least 1, or as
        many as ep needs. ep=auto takes all data ranks.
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
        dims, ep = cls(**sizes), sizes.get("ep", 1)
        if auto == "ep":
            return replace(dims, ep=dims.data_ranks)
        if auto:
            least = ep // math.gcd(ep, dims.data_ranks) if auto in ("ddp", "zero", "fsdp") else 1
            count = least * max(1, processes // (dims.processes * least))
            # One replica needs nothing of ddp. Any other factor stays, so that its settings always act.
            dims = replace(dims, **{auto: 0 if auto == "ddp" and count == 1 else count})
        if dims.data_ranks % ep:
            raise ValueError(
                f"is {text!r}, but ep={ep} must divide the number of data ranks, which is {dims.data_ranks}. Those "
                f"are the ranks of ddp, zero and fsdp, and not of cp, tp or pp. It adds none: write fsdp={ep},ep={ep}."
            )
        return dims

    @staticmethod
    def is_elastic(text: str) -> bool:
        """Whether this layout follows the number of processes."""
        return "auto" in text.lower()

    @property
    def processes(self) -> int:
        return math.prod(size for name, size in asdict(self).items() if size and name != "ep")

    @property
    def data_ranks(self) -> int:
        """How many ways the batch is split. Ranks that differ only in tp, cp or pp read the same samples."""
        return self.processes // (self.tp or 1) // (self.cp or 1) // (self.pp or 1)

    @property
    def in_lockstep(self) -> bool:
        """Whether the data ranks need each other in every pass, and so must run equally many."""
        return bool(self.fsdp or self.ep)

    @property
    def shares_passes(self) -> bool:
        """Whether a rank needs others in the middle of a layer."""
        return bool(self.shards_weights or self.tp or self.cp or self.ep)

    @property
    def has_dtensors(self) -> bool:
        return bool(self.fsdp or self.tp or self.ep)

    @property
    def shards_weights(self) -> bool:
        return bool(self.fsdp or self.deepspeed)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in asdict(self).items() if size) or "single"
