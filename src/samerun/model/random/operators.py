"""Intercepts PyTorch's random operators below autograd, so the model needs no change, compiled or not.

Only those operators pass through Python. `rand`, `randn_like` and the like make an empty tensor and fill it with one of
them, and so does compiled code. Fused kernels that make their own dropout masks are replaced by unfused ones.

Each call takes one number from the CPU's global generator, which all micro-batches of a step seed alike. So whatever
restores that generator, such as activation checkpointing or the next pipeline stage, gets the same random numbers.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from samerun.internals.core import is_backward
from samerun.internals.dispatcher import PRIVATE_SAMPLERS, random_integer, register_interceptors
from samerun.model.forwards import Forward, Forwards
from samerun.model.random.streams import Samples, Streams

Arguments = dict[str, Any]
Method = Callable[["PerSampleRng", Any, Arguments], Any]


class PerSampleRng:
    def __init__(self, model: nn.Module) -> None:
        self.samples = Samples(0, 1)
        self.whole_batch_seed: int | None = None
        """While the generator has this seed, the running code sees the whole batch, and is not intercepted."""
        self.has_random_rows = False
        """Whether a call has made several values for each sample. Those would change with the amount of padding."""
        self.has_uneven_calls = False
        self._weight_shapes = {tuple(weight.shape) for weight in model.parameters()}
        self._prefers_second = any(map(_has_batch_second, model.modules()))
        self._thread, self._is_busy = 0, False
        _register_kernels()

    @contextmanager
    def of(self, samples: Samples) -> Iterator[None]:
        """Inside it, this thread and its backward passes get the random numbers of these samples."""
        global _active
        outer, _active, self.samples, self._thread = _active, self, samples, threading.get_ident()
        try:
            yield
        finally:
            _active = outer

    @staticmethod
    def intercept(method: Method, operator: Any, arguments: Arguments) -> Any:
        rng = _active
        if rng is None or rng._is_busy or not (threading.get_ident() == rng._thread or is_backward()):
            return NotImplemented
        seed, own = torch.default_generator.initial_seed(), arguments.get("generator")
        if seed == rng.whole_batch_seed or (own is not None and own.initial_seed() != seed):
            return NotImplemented
        first = arguments["self"] if "self" in arguments else next(filter(torch.is_tensor, arguments.values()))
        if first.is_meta or not (first.numel() or "n" in arguments) or torch.compiler.is_compiling():
            return NotImplemented
        rng._is_busy = True  # the methods call these operators too
        try:
            return method(rng, operator, arguments)
        finally:
            rng._is_busy = False

    def _streams(self, shape: Sequence[int]) -> Streams:
        streams = Streams.of(random_integer(2**62), shape, self.samples, self._prefers_second)
        self.has_random_rows = self.has_random_rows or sum(size > 1 for size in shape) > (self.samples.size > 1)
        return streams

    def _iid(self, func: Any, arguments: Arguments) -> Tensor:
        """For i.i.d. values: the operator itself generates them, in a flat tensor."""
        target = arguments["self"]
        streams = self._streams(target.shape)
        return target.copy_(streams.values(lambda n: func(**arguments | {"self": target.new_empty(n)}), target.device))

    def _normal(self, func: Any, arguments: Arguments) -> Tensor:
        """Decomposed as the compiler does it, so that both give the same values."""
        mean, std = arguments.get("mean", 0.0), arguments.get("std", 1.0)
        tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
        like, streams = tensors[0], self._streams(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
        values = streams.values(lambda size: like.new_empty(size).normal_(), like.device) * std + mean
        return _delivered(arguments, values.to(like.dtype))

    def _bernoulli(self, func: Any, arguments: Arguments) -> Tensor:
        target, probability = arguments["self"], arguments.get("p", 0.5)
        if "out" in arguments:
            target, probability = arguments["out"].resize_(target.shape), target
        if isinstance(probability, Tensor):
            device = target.device
            uniform = self._streams(target.shape).values(lambda size: torch.rand(size, device=device), device)
            return target.copy_(uniform < probability.to(device))
        return target.copy_(self._mask(target, probability))

    def _dropout(self, func: Any, arguments: Arguments) -> tuple[Tensor, Tensor]:
        like, probability = arguments["input"], 1 - arguments["p"]
        if arguments["train"] is False or probability in (0, 1):
            return func(**arguments)
        mask = torch.empty_like(like, dtype=torch.bool).copy_(self._mask(like, probability))
        return (like * mask).mul_(1 / probability), mask

    def _mask(self, like: Tensor, probability: float) -> Tensor:
        streams = self._streams(like.shape)
        if streams.is_shared and sum(size > 1 for size in like.shape) > 1 and like.shape not in self._weight_shapes:
            streams = streams.unshared(self.samples)  # activations in rows of another kind, such as an expert's tokens
        return streams.mask(probability, like.device)

    def _by_parameters(self, func: Any, arguments: Arguments) -> Tensor:
        names = [name for name, value in arguments.items() if isinstance(value, Tensor)]
        tensors = dict(zip(names, torch.broadcast_tensors(*(arguments[name] for name in names)), strict=True))
        like = tensors[names[0]]
        streams = self._streams(like.shape[:-1] if "dirichlet" in func.__name__ else like.shape)

        def make(number: int) -> Tensor:
            return func(**arguments | {name: streams.part(tensor, number) for name, tensor in tensors.items()})

        return streams.one_by_one(make, like.device)

    def _multinomial(self, func: Any, arguments: Arguments) -> Tensor:
        weights, count, replaces = arguments["self"], arguments["num_samples"], arguments.get("replacement", False)
        streams = self._streams((*weights.shape[:-1], count))
        splits_count = streams.dim == weights.ndim - 1
        if splits_count and not (replaces or streams.is_shared or count == 1):
            streams = streams.unshared(self.samples)  # each value depends on the others

        def make(number: int) -> Tensor:
            if splits_count:
                return torch.multinomial(weights, count // len(streams.places), replaces)
            return torch.multinomial(streams.part(weights, number), count, replaces)

        return _delivered(arguments, streams.one_by_one(make, weights.device))

    def _at_once(self, func: Any, arguments: Arguments) -> Tensor:
        """For operators that cannot run per sample. All micro-batches share a permutation, unless it is of samples."""
        streams = self._streams(())
        if arguments.get("n", self.samples.size) == self.samples.size:
            streams = streams.unshared(self.samples)
        return streams.one_by_one(
            lambda _: func(**arguments), arguments["out" if "out" in arguments else "self"].device
        )


_METHODS: dict[Method, str] = {
    PerSampleRng._iid: "cauchy_ exponential_ geometric_ log_normal_ normal_ random_ random_.from random_.to uniform_",
    PerSampleRng._normal: "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor "
    "normal.Tensor_Tensor_out normal.Tensor_float_out normal.float_Tensor_out",
    PerSampleRng._bernoulli: "bernoulli.out bernoulli_.Tensor bernoulli_.float",
    PerSampleRng._dropout: "native_dropout",
    PerSampleRng._by_parameters: f"binomial poisson {PRIVATE_SAMPLERS}",
    PerSampleRng._multinomial: "multinomial multinomial.out",
    PerSampleRng._at_once: "randperm.generator_out rrelu_with_noise rrelu_with_noise_",
}
_active: PerSampleRng | None = None
"""Not a `ContextVar`, since autograd recomputes blocks on its own threads."""


def row_seed() -> int | None:
    """For code that takes a micro-batch apart, to give to `one_row`. None unless random numbers are per sample."""
    return random_integer(2**32) if _active else None


@contextmanager
def one_row(seed: int | None, row: int, part: int) -> Iterator[None]:
    """Around a call on one part of one sample. Its random numbers do not depend on the other calls."""
    if seed is None or _active is None:
        yield
        return
    rng, outer = _active, _active.samples
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed + part)
        rng.samples = Samples(outer.first + row, 1)
        try:
            yield
        finally:
            rng.samples = outer


def note_uneven_calls() -> None:
    """For a loss that calls the model's blocks once for each part of a micro-batch. Each call has its own seed."""
    if _active:
        _active.has_uneven_calls = True


@cache
def _register_kernels() -> object:
    """Once for the process. Outside `PerSampleRng.of` they pass each call on."""
    interceptors = {}
    for method, names in _METHODS.items():
        for name, _, overload in (name.partition(".") for name in names.split()):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            interceptors[operator] = partial(PerSampleRng.intercept, method)
    return register_interceptors(interceptors)


def _has_batch_second(module: nn.Module) -> bool:
    """Between its layers, an RNN has the batch in dimension 1 whatever `batch_first` says."""
    return has_recurrent_dropout(module) or getattr(module, "batch_first", None) is False


def _delivered(arguments: Arguments, values: Tensor) -> Tensor:
    return arguments["out"].resize_(values.shape).copy_(values) if "out" in arguments else values.contiguous()


_DROPOUT_PLACE = 4


@contextmanager
def unfused_attention_dropout(device: torch.device) -> Iterator[None]:
    """On all threads, and also where PyTorch's own code calls attention."""
    attention, key = torch.ops.aten.scaled_dot_product_attention.default, f"Autograd{device.type.upper()}"
    original = torch.library.get_kernel(attention, key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        has_dropout = len(args) > _DROPOUT_PLACE and args[_DROPOUT_PLACE]
        with sdpa_kernel(SDPBackend.MATH) if has_dropout else nullcontext():
            return original.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl(attention, kernel, key, with_keyset=True)
        yield
    finally:
        del library  # which puts the original back


def has_recurrent_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def unfuse_recurrent_dropout(model: nn.Module, forwards: Forwards) -> None:
    for module in filter(has_recurrent_dropout, model.modules()):
        forwards.wrap(module, partial(_without_cudnn, module))


def _without_cudnn(module: nn.Module, forward: Forward) -> Forward:
    def unfused_forward(*args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = was_enabled and not module.training
        try:
            return forward(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = was_enabled

    return unfused_forward
