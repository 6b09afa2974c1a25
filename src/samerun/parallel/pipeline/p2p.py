"""Messages between stages. Each says what it holds, so any micro-batch may have any shape."""

import io
import pickle
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samerun.distributed.world import World
from samerun.errors import InputError
from samerun.internals.pipelining import settled

_SENDS_UNDER_WAY = 4
"""Each keeps its tensors alive. Without a limit, a first stage could run a whole evaluation ahead."""


@dataclass(frozen=True)
class Message:
    """Any nest of values, with its tensors taken out."""

    frame: bytes
    tensors: list[Tensor]

    @classmethod
    def of(cls, value: Any) -> "Message":
        places: dict[Tensor, int] = {}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                return places.setdefault(item, len(places)) if isinstance(item, Tensor) else None

        frame = io.BytesIO()
        try:
            Packer(frame).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"A layer returned something that pp cannot send to the next stage: {error}\n"
                "Return tensors and plain values, alone or in tuples, lists or dicts."
            ) from error
        tensors = list(places)
        places.clear()  # the class above lives until a collection, and would keep them alive
        if any(isinstance(tensor, DTensor) or tensor.layout != torch.strided for tensor in tensors):
            raise InputError(
                "A layer returned a DTensor or a sparse tensor, which pp cannot send to the next stage.\n"
                "Return plain tensors: in Task.tensor_plan, leave use_local_output on at the end of a block."
            )
        return cls(frame.getvalue(), tensors)

    def open(self) -> Any:
        return _Unpacker(self).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: Message) -> None:
        super().__init__(io.BytesIO(message.frame))
        self._tensors = message.tensors

    def persistent_load(self, place: int) -> Tensor:
        return self._tensors[place]


class _Label(NamedTuple):
    shape: tuple[int, ...]
    order: list[int]
    """Of the dimensions in memory. Dropout fills its mask in that order, so it must survive the trip."""
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Label":
        strides = torch.empty_like(tensor, device="meta").stride() if 0 in tensor.stride() else tensor.stride()
        order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
        return cls(tuple(tensor.shape), order, tensor.dtype, tensor.is_cpu, tensor.requires_grad)

    def bytes_of(self, tensor: Tensor) -> Tensor:
        flat = settled(tensor.detach()).permute(self.order).contiguous()
        return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


class P2PChannel:
    """Sends messages along a rank's pipeline. Labels go from host to host, so reading one waits for no device."""

    def __init__(self, world: World, group: dist.ProcessGroup) -> None:
        self._world, self._group = world, group
        self._peers = dist.get_process_group_ranks(group)
        self._under_way: deque[list[tuple[Any, Tensor]]] = deque()
        self._to_self: deque[Message] = deque()

    def send(self, message: Message, rank: int) -> None:
        peer = self._peers[rank]
        if peer == self._world.rank:
            copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in message.tensors]
            self._to_self.append(Message(message.frame, copies))
            return
        labels = [_Label.of(tensor) for tensor in message.tensors]
        header = torch.frombuffer(bytearray(pickle.dumps((message.frame, labels))), dtype=torch.uint8)
        parts = [torch.tensor([len(header)]), header, *map(_Label.bytes_of, labels, message.tensors)]
        self._under_way.append([(dist.isend(part, peer, self._group_for(part)), part) for part in parts if len(part)])
        self.flush(_SENDS_UNDER_WAY)

    def receive(self, rank: int) -> Message:
        peer = self._peers[rank]
        if peer == self._world.rank:
            return self._to_self.popleft()
        size = self._fill(torch.empty(1, dtype=torch.int64), peer)
        header = self._fill(torch.empty(int(size.numpy()[0]), dtype=torch.uint8), peer)
        frame, labels = pickle.loads(header.numpy().tobytes())
        tensors = []
        for label in labels:
            device = "cpu" if label.is_cpu else self._world.device
            tensor = torch.empty_permuted(label.shape, label.order, dtype=label.dtype, device=device)
            self._fill(label.bytes_of(tensor), peer)
            tensors.append(tensor.requires_grad_(label.requires_grad))
        return Message(frame, tensors)

    def flush(self, keep: int = 0) -> None:
        """Wait for all sends but the newest `keep`."""
        while len(self._under_way) > keep:
            for work, _ in self._under_way.popleft():
                work.wait()

    def _fill(self, part: Tensor, peer: int) -> Tensor:
        if len(part):
            dist.recv(part, peer, self._group_for(part))
        return part

    def _group_for(self, part: Tensor) -> dist.ProcessGroup | None:
        return self._world.cpu_group.group if part.is_cpu else self._group
