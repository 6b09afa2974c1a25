"""How a run computes where its settings do not say it, so that a resume can tell when that has changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samerun.config.changes import with_defaults
from samerun.config.layout import ParallelDims
from samerun.config.parallel import Parallel
from samerun.device.caveats import Caveat, CaveatKind


@dataclass(frozen=True)
class Arithmetic:
    dims: ParallelDims
    parallel: Parallel
    device: str
    """cpu, or the GPU's name."""
    onednn_linear: bool

    def saved(self) -> dict[str, Any]:
        return {"device": self.device, "onednn_linear": self.onednn_linear}

    def caveats(self, manifest: Mapping[str, Any] | None) -> list[Caveat]:
        """On going on from this checkpoint, if any. None is a reason to refuse, as moving is the point."""
        texts, is_sharded, before = [], bool(self.dims.fsdp), self.saved() | (manifest or {}).get("machine", {})
        was_sharded = (
            bool(ParallelDims.parse(with_defaults(manifest["settings"])["layout"]).fsdp) if manifest else is_sharded
        )
        for key in "param_dtype", "reduce_dtype":
            if (dtype := getattr(self.parallel, key)) and was_sharded != is_sharded:
                texts.append(
                    f"parallel.{key}: {dtype} acts only under fsdp, so it {_starts_or_stops(is_sharded)} with this "
                    f"resume on {self.dims}, and the run rounds differently from here on."
                )
            elif dtype and not is_sharded:
                texts.append(f"parallel.{key} acts only under fsdp, so precision alone sets this run's types.")
        if before["device"] != self.device:
            texts.append(f"The run moves from {before['device']} to {self.device}, where dropout may draw other masks.")
        elif before["onednn_linear"] != self.onednn_linear:
            texts.append(
                f"Running linear layers as convolutions (SAMERUN_ONEDNN, on AMD CPUs) "
                f"{_starts_or_stops(self.onednn_linear)} with this resume, so the run rounds differently from here on."
            )
        return [Caveat(CaveatKind.ROUNDING, text) for text in texts]


def _starts_or_stops(applies: bool) -> str:
    return "starts applying" if applies else "stops applying"
