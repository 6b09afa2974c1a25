"""The ways in which a run is known to depend on its layout. They are said, and not held against the task."""

from samerun.config.layout import ParallelDims
from samerun.device.caveats import CaveatKind
from samerun.tools.verify.comparison import Difference
from samerun.tools.verify.trace import Kind, Trace


def split_off(
    differences: list[Difference], dims: ParallelDims, trace: Trace
) -> tuple[list[Difference], list[Difference], str]:
    """The values to check, those that a known exception covers, and that exception in words."""
    is_split = dims.data_ranks > 1
    covered, reason = [], ""
    # These change every value of a step, so little is left to hold to one process.
    sweeping = [caveat.text for caveat in trace.caveats if is_split and caveat.kind is CaveatKind.SYNC_BATCHNORM]
    if sweeping and any(difference.is_fault for difference in differences):
        covered = [d for d in differences if d.key.step and d.key.kind is not Kind.SAMPLES]
        reason = (
            f"{' '.join(sweeping)} Only the initial weights, the samples and the resume are checked. "
            "Turn it off to check the rest."
        )
    keys = {difference.key for difference in covered}
    return [difference for difference in differences if difference.key not in keys], covered, reason
