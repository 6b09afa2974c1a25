"""Puts the first difference between two runs in words, with its likely cause."""

from samerun.config.layout import ParallelDims
from samerun.errors import listing
from samerun.tools.verify.trace import Difference, Kind, Trace

_SUBJECTS = {
    Kind.SAMPLES: "the data of {}",
    Kind.MICRO_LOSS: "the loss total of {}",
    Kind.LOSS: "the loss",
    Kind.METRIC: "the metric {}",
    Kind.GRADIENT: "the gradient of {}",
    Kind.GRADIENT_NORM: "the gradient norm",
    Kind.EMA: "the EMA of {}",
}
_TENSORS = Kind.GRADIENT, Kind.WEIGHT, Kind.BUFFER, Kind.EMA
_SAME_FACTOR = 0.05
_USE_GLOBAL = "Use the global generators of torch, numpy.random or random, which samerun seeds."
_ON_RANKS = "reads the rank or the number of processes"

HASH_ORDER = (
    "the task depends on the order of a set of strings, or on hash(), which differ in each Python process. "
    "Sort the set."
)
ORDER = (
    "a micro-batch depends on those before it in its process: one process that runs them in opposite order "
    "gets another result too. Look for a counter, cache, generator or buffer that the forward updates and reads. "
    "For a buffer, set buffers: averaged."
)


def describe(faults: list[Difference]) -> list[str]:
    """The first value that differs, and the first tensor."""
    first = faults[0]
    tensors = [fault for fault in faults if fault.key.kind in _TENSORS]
    when = f"at step {first.key.step}" if first.key.step else "before step 1"
    lines = [f"First difference: {when}, {_describe(first)}."]
    if tensors and tensors[0] is not first:
        lines.append(f"First tensor: {_describe(tensors[0])}.")
    if others := list(dict.fromkeys(t.key.name for t in tensors if t.key.name != tensors[0].key.name)):
        lines.append(f"Also in that step: {listing(others, 3)}.")
    return lines


def of_repeat(faults: list[Difference]) -> str:
    """Two runs with all the same settings differ."""
    key = faults[0].key
    if key.step == 0:
        place = "the code that builds the model"
    elif key.kind is Kind.SAMPLES:
        place = "the dataset, its sampler or collate"
    elif key.kind is Kind.EVALUATION:
        place = "val_data, or the model in eval mode"
    else:
        place = "the model, the loss or a hook" if key.kind <= Kind.GRADIENT_NORM else "the optimizer or a hook"
    return (
        f"an unseeded generator, such as numpy.random.default_rng() or random.Random(), in {place}; "
        f"or it reads the clock, or a file that an earlier run changed. {_USE_GLOBAL}"
    )


def of_layout(faults: list[Difference], trace: Trace, dims: ParallelDims, depends_on_order: bool) -> str:
    """A task that repeats in one process gives another run on a layout."""
    key = faults[0].key
    if key.step == 0:
        return f"the code that builds the model, or a hook's on_start, {_ON_RANKS}."
    if key.kind is Kind.SAMPLES:
        return (
            f"the dataset or collate {_ON_RANKS}, or carries a generator or counter from sample to sample."
            f"{_blame_ranks(faults, trace)} Let samerun divide the samples between the ranks. {_USE_GLOBAL}"
        )
    if depends_on_order:
        return ORDER
    if key.kind <= Kind.METRIC:
        return (
            f"the model, the loss or a hook {_ON_RANKS}, or calls a collective.{_blame_ranks(faults, trace)} "
            f"Return this micro-batch's own loss: samerun sums over ranks.{_partial_views(dims)}"
        )
    if key.kind <= Kind.GRADIENT_NORM:
        return (
            f"the loss is the same but its gradient is not{_factor(faults)}. Look for a gradient hook or backward "
            f"that calls all_reduce, or that {_ON_RANKS}: samerun sums gradients itself. "
            f"Adam and clipping hide such a fault in the weights.{_partial_views(dims)}"
        )
    if faults[0].has_not_moved and key.kind is Kind.WEIGHT:
        return (
            "a hook or the forward replaces this parameter or its .data, which does not reach sharded weights. "
            "Change it in place, with copy_, lerp_ or add_."
        )
    if key.kind is Kind.BUFFER:
        return "each data rank updates this buffer only for its own micro-batches. Set buffers: averaged."
    if key.kind is Kind.EVALUATION:
        return f"training is the same, so val_data, or the model or loss in eval mode, {_ON_RANKS} or carries state."
    return (
        f"the gradients are the same but the update differs. The optimizer, scheduler, clipping or a hook "
        f"{_ON_RANKS}, or needs tensors that this layout splits."
    )


def of_micro(faults: list[Difference], reference: Trace, randomness: str | None, order_matters: bool) -> str:
    """Another micro-batch size gives another run. `randomness` is that setting, if the passes use random numbers."""
    if reference.statistics:
        return f"BatchNorm couples the samples of a micro-batch ({min(reference.statistics)}). Keep to one size."
    if order_matters or faults[0].key.kind is Kind.BUFFER:
        return "the forward updates a buffer or other state, once for each micro-batch. Keep to one size."
    others = (
        "The model, loss or collate couples samples, or collate uses random numbers. A shape depends on a "
        "micro-batch's longest row: pad to one length. The loss is a plain mean over tokens: return samerun.Mean."
    )
    if randomness == "micro-batch":
        return (
            "the model or loss uses random numbers, as dropout does: set randomness: sample. "
            f"If the runs still differ, it is one of these. {others}"
        )
    if randomness == "sample":
        others += " A random tensor's first dimension is not the samples, or it comes from numpy.random."
    return f"one of these. {others}"


def of_precision(types: str, has_param_dtype: bool) -> str:
    """A layout that gives the single-process run in a wide type does not in the run's own."""
    if has_param_dtype:
        return (
            "parallel.param_dtype also rounds what autocast keeps in fp32: each block's inputs, its norms and the sums "
            "between blocks. This model is too sensitive to that. Remove it, and set precision alone."
        )
    return (
        f"it is the same run in a wider type, so this is particular to {types}. Look for a 16-bit copy of a weight "
        "that is kept from one call to the next, or for code that depends on the dtype and on the rank."
    )


def of_resume(faults: list[Difference], resumed: Trace, unbroken: Trace) -> str:
    """A run that was the same up to its stop goes on differently."""
    key, step = faults[0].key, resumed.first_step
    if key.step == step:
        return "the weights change as the run resumes. Look for a hook whose on_start writes to the model."
    if key.kind is Kind.SAMPLES:
        return (
            "the dataset or collate keeps state that no checkpoint holds, such as a counter or a generator of its "
            f"own. {_USE_GLOBAL}"
        )
    before, after = unbroken.attributes.get(step, {}), resumed.attributes.get(step, {})
    lost = [name for name, checksum in before.items() if after.get(name) != checksum]
    where = f"Not restored: {listing(lost, 4)}" if lost else "Look for a global, a closure or a generator of its own"
    return (
        f"state which no checkpoint holds. {where}. "
        "Keep it in a module's buffer or number, in get_extra_state, or in a hook's or optimizer's state_dict."
    )


def _describe(fault: Difference) -> str:
    kind, actual, expected = fault.key.kind, fault.actual, fault.expected
    subject = _SUBJECTS.get(kind, "{}").format(fault.key.name)
    if actual is None or expected is None:
        return f"{subject} is in only one of the runs"
    if kind is Kind.SAMPLES:
        return f"{subject} is not the same"
    bound = f"; rounding explains {fault.allowed:.1e}" if fault.allowed else ""
    if kind is Kind.GRADIENT and expected.scale and not actual.scale:
        return f"{subject} is missing"
    if kind is Kind.GRADIENT and expected.scale and fault.gap > _SAME_FACTOR * expected.scale:
        return f"{subject} is off by {fault.gap / expected.scale:.0%} of its size ({fault.gap:.1e}{bound})"
    if fault.has_not_moved:
        return f"{subject} has never changed, but does in one process"
    if actual.size == expected.size == 1:
        pairs = ((f"{actual.number:.{digits}g}", f"{expected.number:.{digits}g}") for digits in range(4, 18))
        found, wanted = next((pair for pair in pairs if pair[0] != pair[1]), (actual.number, expected.number))
        return f"{subject} is {found}, not {wanted} (off by {fault.gap:.1e}{bound})"
    return f"{subject} differs (by {fault.gap:.1e}{bound})"


def _partial_views(dims: ParallelDims) -> str:
    """What code inside the model sees on this layout, and not in one process."""
    rows = " Under cp, a layer or a hook on one sees only a part of each row, and must treat each token by itself."
    experts = " Under ep, code inside a layer of experts sees only this rank's experts, with other ranks' tokens too."
    return rows * bool(dims.cp) + experts * bool(dims.ep)


def _blame_ranks(faults: list[Difference], trace: Trace) -> str:
    names = [fault.key.name for fault in faults if fault.key.kind is faults[0].key.kind]
    ranks = sorted({trace.ranks.get(name, 0) for name in names})
    return "" if 0 in ranks else f" Only the micro-batches of rank {listing(map(str, ranks))} differ."


def _factor(faults: list[Difference]) -> str:
    ratios = [
        fault.actual.scale / fault.expected.scale
        for fault in faults
        if fault.key.kind is Kind.GRADIENT and fault.actual and fault.expected and fault.expected.scale
    ]
    if not ratios:
        return ""
    typical = sorted(ratios)[len(ratios) // 2]
    is_shared = typical and sum(abs(ratio - typical) <= _SAME_FACTOR * typical for ratio in ratios) > len(ratios) / 2
    return f": it is {typical:.3g} times that of one process" if is_shared and abs(typical - 1) > _SAME_FACTOR else ""
